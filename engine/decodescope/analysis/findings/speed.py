"""Findings about where the time went. docs/metrics.md gives their main thresholds."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.findings.finding import MAX_FINDING_TOKENS, Finding
from decodescope.analysis.findings.grammar_cures import (
    SHOW_THE_FORMAT,
    with_grammar_cures,
    with_misses,
)
from decodescope.analysis.findings.neighbours import with_whose_grammar, with_whose_sampler
from decodescope.analysis.speculation.acceptance import acceptance
from decodescope.analysis.speculation.payoff import payoff
from decodescope.analysis.statistics import Times
from decodescope.analysis.timing.stages import decode_steps, own_time, share, stage_times
from decodescope.formatting import format_duration, format_number, format_percent, format_speed
from decodescope.sampling.samplers import OURS
from decodescope.session.records import GrammarCheck, Origin
from decodescope.session.session import Session
from decodescope.spec.declaration import Changes
from decodescope.stacks.cures import has_setting

_MIN_STEPS, _PLAINLY_SLOW_MS = 8, 1000
# A stage is costly past either share, if it also takes that many milliseconds a step.
_COSTLY = ((0.1, 1.0), (0.4, 0.2))
_NOISY_SHARE, _NOISY_MS = 0.1, 500
_FEW, _FEW_HOLD, _FEW_SHARE, _FEW_MS = 0.05, 0.5, 0.02, 10
_GROWTH, _GROWTH_STEPS, _GROWTH_SHARE, _GROWTH_MS = 2, 64, 0.1, 0.5
_GROWTH_SAMPLE = 20_000
# One pass of each cannot tell a smaller loss from drift.
_LOSING = 0.9
_PENALTY = "sampling.repetition_penalty"
_LARGE_TOP_K = 200
_MIN_WHITESPACE_MISSES = 8
# A shorter stall still counts if it is this much of a short run.
_BRIEF_STALL_MS, _LARGE_STALL_SHARE = 200, 0.25


def speed_findings(session: Session) -> Iterator[Finding]:
    yield from _speculation(session)
    if not session.info.observed.stage_times:
        return
    yield from _noise(session)
    has_enough = len(decode_steps(session)) >= _MIN_STEPS
    if session.info.is_inside_a_server:
        yield from _in_shared_steps(session) if has_enough else ()
        return
    yield from _sampler(session) if has_enough else ()
    for finding in grammar_cost_findings(session):
        yield with_grammar_cures(session, finding)
    yield from _other_growth(session) if has_enough else ()


def _in_shared_steps(session: Session) -> Iterator[Finding]:
    """The requests in a step keep changing, so a stage that grows says nothing of the text."""
    if finding := _costly(session, "sampling", "sampler"):
        yield with_whose_sampler(session, finding)
    if session.info.spec.grammar and (finding := _costly(session, "grammar", "grammar")):
        yield with_grammar_cures(session, with_whose_grammar(session, finding))


def grammar_cost_findings(session: Session) -> Iterator[Finding]:
    """The ways in which a local run's grammar was costly, with no cure yet."""
    grammar = session.info.spec.grammar
    has_enough = len(steps := decode_steps(session)) >= _MIN_STEPS
    # A grammar can be so slow that its user stops after a few tokens.
    if not grammar or not (has_enough or stage_times(steps, "grammar").sum() > _PLAINLY_SLOW_MS):
        return
    if finding := _costly(session, "grammar", "grammar"):
        yield with_misses(session, finding)
    if not has_enough:
        return
    # Under the other strategies a few misses are meant to hold most of the time.
    yield from _few_tokens(session) if grammar.strategy == "mask-first" else _whitespace(session)
    # Misses that gather late in a text are no growth, so like is compared with like.
    needs_mask = np.zeros(len(session.steps), bool)
    needs_mask[session.tokens["step"][session.tokens["check"] != GrammarCheck.HIT]] = True
    needs_mask = needs_mask[session.steps["prefill"] == 0]
    if finding := _growth(session, "grammar", needs_mask) or _growth(
        session, "grammar", ~needs_mask
    ):
        yield finding


def _noise(session: Session) -> Iterator[Finding]:
    steps = decode_steps(session)
    stalled, total = steps["stalled_ms"].sum(), steps["total_ms"].sum()
    is_dominant = stalled > max(_BRIEF_STALL_MS, _LARGE_STALL_SHARE * total)
    if is_dominant or stalled > max(_NOISY_MS, _NOISY_SHARE * total):
        yield Finding(
            "noise",
            "The machine was busy, so these timings are unreliable: the decode loop was stalled "
            f"for {format_percent(stalled / total)} of the decode time. TPOT and tokens/s include "
            "those stalls.",
            "Close other programs and run again.",
            tokens=_slowest(session, steps["stalled_ms"]),
            cost=float(stalled / total),
        )


def _speculation(session: Session) -> Iterator[Finding]:
    paid, drafts = payoff(session), acceptance(session)
    if not paid or not drafts or paid.speedup >= _LOSING:
        return
    variants: dict[str, Changes] = {"no speculation": {"speculation": None}}
    best = paid.best_draft_length
    length: Changes = {"speculation.max_draft_len": best}
    if best and best != drafts.draft_length and has_setting(session.info.stack, length):
        variants[f"draft length {best}"] = length
    yield Finding(
        "speculation_loses",
        f"Speculative decoding made this run {format_speed(1 / paid.speedup)}. "
        f"A round took as long as {format_number(paid.round_cost)} ordinary decode steps, "
        f"and produced {format_number(paid.speedup * paid.round_cost)} tokens.",
        f"Try a draft length of {best}."
        if len(variants) > 1
        else "Turn it off, or try a cheaper drafter.",
        tokens=np.flatnonzero(session.tokens["origin"] >= Origin.CORRECTED)[
            :MAX_FINDING_TOKENS
        ].tolist(),
        variants=variants,
        cost=1 - paid.speedup,
    )


def _sampler(session: Session) -> Iterator[Finding]:
    spec = session.info.spec
    if not (finding := _costly(session, "sampling", "sampler")):
        return
    if spec.sampling.sampler != OURS:
        ours: Changes = {"sampling.sampler": OURS, "sampling.order": None}
        yield finding._replace(
            advice=f"Try the sampler {OURS}.", variants={f"sampler {OURS}": ours}
        )
    else:
        yield _with_cheaper_stages(session, finding)


def _with_cheaper_stages(session: Session, finding: Finding) -> Finding:
    """Only top-p without top-k, a large top-k and the penalty cost more than a plain draw."""
    sampling, variants = session.info.spec.sampling, dict[str, Changes]()
    sorts_many = sampling.top_k > _LARGE_TOP_K or (sampling.top_p < 1 and not sampling.top_k)
    if sampling.temperature and sorts_many:
        variants["top-k 50"] = {"sampling.top_k": 50}
    if session.values_of(_PENALTY) != {1}:
        variants["no repetition penalty"] = {_PENALTY: 1.0}
    if not variants:
        advice = (
            "No setting would make it much cheaper: the model is small and fast for the size of "
            "its vocabulary."
        )
        return finding._replace(advice=advice)
    advice = f"Try {' or '.join(variants)}, which changes the outputs."
    return finding._replace(advice=advice, variants=variants)


def _few_tokens(session: Session) -> Iterator[Finding]:
    times = np.nan_to_num(session.tokens["mask_ms"])
    count = max(1, int(_FEW * len(times)))
    tokens = _largest(times, count)
    held, whole = float(np.partition(times, -count)[-count:].sum()), float(times.sum())
    cost = held / float(own_time(session.steps).sum())
    if held >= max(_FEW_HOLD * whole, _FEW_MS) and cost >= _FEW_SHARE:
        yield Finding(
            "slow_masks",
            f"{count:,} of {len(times):,} tokens account for {format_percent(held / whole)} of "
            f"the mask time, and the slowest took {format_duration(float(times.max()))}.",
            tokens=tokens,
            cost=cost,
            cost_ms=held,
        )


def _whitespace(session: Session) -> Iterator[Finding]:
    """A model that may not write what it wants takes whitespace, and misses again after it."""
    order = session.tokens_by_request.order
    ids, of_token = np.unique(session.tokens["id"][order], return_inverse=True)
    is_blank = np.array([piece.isspace() for piece in session.pieces(ids)])[of_token]
    is_miss = session.tokens["check"][order] == GrammarCheck.MISS
    tokens = order[1:][is_miss[1:] & is_blank[1:] & is_blank[:-1]]
    held = float(session.tokens["mask_ms"][tokens].sum())
    cost = held / float(own_time(session.steps).sum())
    if len(tokens) >= _MIN_WHITESPACE_MISSES and held >= _FEW_MS and cost >= _FEW_SHARE:
        has_breaks = sum(b"\n" in piece for piece in session.pieces(session.tokens["id"][tokens]))
        yield Finding(
            "slow_masks",
            f"At {len(tokens):,} tokens the grammar blocked the model's choice, and it only added "
            f"to a run of {'line breaks' if 2 * has_breaks > len(tokens) else 'whitespace'}. Each "
            f"needed a full mask, and together they took {format_duration(held)}.",
            SHOW_THE_FORMAT,
            tokens=tokens[:MAX_FINDING_TOKENS].tolist(),
            cost=cost,
            cost_ms=held,
        )


def _other_growth(session: Session) -> Iterator[Finding]:
    every_step = np.ones(len(decode_steps(session)), bool)
    if finding := _growth(session, "sampling", every_step):
        if session.values_of(_PENALTY) != {1}:
            yield finding._replace(
                advice="Try it without the repetition penalty.",
                variants={"no repetition penalty": {_PENALTY: 1.0}},
            )
        else:
            yield finding._replace(
                advice="No setting of the sampler depends on the position. Run again, in case the "
                "machine slowed down; in a sampler of your own, look for work that grows at each "
                "call."
            )
    if finding := _growth(session, "forward", every_step):
        yield finding._replace(
            advice="Attention reads the whole text at each step. Shorten the prompt or the output."
        )


def _growth(session: Session, stage: str, among: NDArray[np.bool_]) -> Finding | None:
    """Among decode steps of one batch size, so that a filling batch is not taken for it."""
    steps = decode_steps(session)
    usual = np.flatnonzero(among & (steps["batch"] == np.bincount(steps["batch"]).argmax()))
    if len(usual) < _GROWTH_STEPS:
        return None
    usual = usual[:: math.ceil(len(usual) / _GROWTH_SAMPLE)]
    quarters = np.array_split(usual[steps["cached_tokens"][usual].argsort(kind="stable")], 4)
    times = stage_times(steps, stage)
    medians = [float(np.median(times[quarter])) for quarter in quarters]
    gain = medians[-1] - medians[0]
    cost = gain / float(np.median(own_time(steps)[quarters[-1]]))
    steady = medians == sorted(medians) and medians[-1] >= _GROWTH * medians[0]
    if not (steady and gain >= _GROWTH_MS and cost >= _GROWTH_SHARE):
        return None
    late = np.zeros(len(steps))
    late[quarters[-1]] = times[quarters[-1]]
    return Finding(
        "growth",
        f"The {stage} time grows as the text gets longer, from {format_duration(medians[0])} per "
        f"step in the first quarter to {format_duration(medians[-1])} in the last.",
        tokens=_slowest(session, late),
        cost=cost,
    )


def _costly(session: Session, stage: str, name: str) -> Finding | None:
    steps = decode_steps(session)
    times = stage_times(steps, stage)
    if (part := share(steps, stage)) is None:
        return None
    mean = float(np.nanmean(times))
    if not any(part >= least_share and mean >= least_ms for least_share, least_ms in _COSTLY):
        return None
    evidence = (
        f"The {name} takes {format_percent(part)} of the decode time, {format_duration(mean)} per "
        "step."
    )
    return Finding(f"slow_{name}", evidence, tokens=_slowest(session, times), cost=part)


def _slowest(session: Session, times: Times) -> list[int]:
    """The first token of each of the slowest twentieth of the decode steps."""
    steps = np.flatnonzero(session.steps["prefill"] == 0)[_largest(times, max(1, len(times) // 20))]
    tokens = np.ascontiguousarray(session.tokens["step"]).searchsorted(steps)
    return [token for token in tokens.tolist() if token < len(session.tokens)]


def _largest(values: Times, count: int) -> list[int]:
    count = min(count, MAX_FINDING_TOKENS)
    largest = np.argpartition(values, -count)[-count:]
    return list(largest[np.argsort(-values[largest], kind="stable")].tolist())
