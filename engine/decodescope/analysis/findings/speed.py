"""Findings about where the time went. docs/metrics.md lists their thresholds."""

import math
from collections.abc import Iterator

import numpy as np

from decodescope.analysis.findings.finding import MAX_FINDING_TOKENS, Finding
from decodescope.analysis.speculation.acceptance import acceptance
from decodescope.analysis.speculation.payoff import payoff
from decodescope.analysis.statistics import Times
from decodescope.analysis.timing.stages import decode_steps, own_time, share, stage_times
from decodescope.analysis.tokens.rule_costs import by_rule
from decodescope.formatting import format_duration, format_number, format_percent
from decodescope.sampling.samplers import OURS
from decodescope.session.records import Origin
from decodescope.session.session import Session
from decodescope.spec.declaration import Changes
from decodescope.spec.own_settings import values_of

_MIN_STEPS = 8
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
# To follow more through the grammar would delay the opening of a session.
_MAX_TOKENS_FOR_RULES = 2000
_OPTIMISE = (
    "`decodescope grammar FILE --optimize OUT` looks for a faster grammar that accepts the same "
    "texts."
)
# By engine and format, where a change of engine can change the outputs too.
_OTHER_LANGUAGE = {
    ("llguidance", "gbnf"): "llguidance can reject text that a GBNF allows, so check its outputs.",
    ("xgrammar", "json"): "xgrammar ignores some schema keywords, so check its outputs.",
}


def speed_findings(session: Session) -> Iterator[Finding]:
    yield from _speculation(session)
    if not session.info.observed.stage_times:
        return
    yield from _noise(session)
    if len(decode_steps(session)) < _MIN_STEPS:
        return
    yield from _sampler(session)
    if session.info.spec.grammar:
        yield from _grammar(session)
        yield from _few_tokens(session)
    yield from _growth(session)


def _noise(session: Session) -> Iterator[Finding]:
    steps = decode_steps(session)
    stalled, total = steps["stalled_ms"].sum(), steps["total_ms"].sum()
    if stalled > max(_NOISY_MS, _NOISY_SHARE * total):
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
    if (best := paid.best_draft_length) and best != drafts.draft_length:
        variants[f"draft length {best}"] = {"speculation.max_draft_len": best}
    yield Finding(
        "speculation_loses",
        f"Speculative decoding made this run slower, at {format_number(paid.speedup)}× the normal "
        f"speed. A round took as long as {format_number(paid.round_cost)} ordinary decode steps, "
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
    if values_of(session.info.spec, _PENALTY) != {1}:
        variants["no repetition penalty"] = {_PENALTY: 1.0}
    if not variants:
        advice = (
            "No setting would make it much cheaper: the model is small and fast for the size of "
            "its vocabulary."
        )
        return finding._replace(advice=advice)
    advice = f"Try {' or '.join(variants)}, which changes the outputs."
    return finding._replace(advice=advice, variants=variants)


def _grammar(session: Session) -> Iterator[Finding]:
    if finding := _costly(session, "grammar", "grammar"):
        rules = by_rule(session) if len(session.tokens) <= _MAX_TOKENS_FOR_RULES else []
        if rules and rules[0].share:
            finding = finding._replace(
                evidence=f"{finding.evidence} Its costliest rule is `{rules[0].name}`, at line "
                f"{rules[0].lines[0]}, with {format_percent(rules[0].share)} of the mask time."
            )
        yield _with_grammar_cures(session, finding)


def _few_tokens(session: Session) -> Iterator[Finding]:
    times = np.nan_to_num(session.tokens["mask_ms"])
    count = max(1, int(_FEW * len(times)))
    tokens = _largest(times, count)
    held, whole = float(np.partition(times, -count)[-count:].sum()), float(times.sum())
    cost = held / float(own_time(session.steps).sum())
    # Under the other strategies the few misses are meant to hold it.
    masks_all = session.info.spec.grammar and session.info.spec.grammar.strategy == "mask-first"
    if masks_all and held >= max(_FEW_HOLD * whole, _FEW_MS) and cost >= _FEW_SHARE:
        finding = Finding(
            "slow_masks",
            f"{count:,} of {len(times):,} tokens account for {format_percent(held / whole)} of "
            f"the mask time, and the slowest took {format_duration(float(times.max()))}.",
            "Simplify the grammar rules that apply at those tokens.",
            tokens=tokens,
            cost=cost,
        )
        yield _with_grammar_cures(session, finding)


def _growth(session: Session) -> Iterator[Finding]:
    """Among steps of one batch size, so that a filling batch is not taken for it."""
    steps = decode_steps(session)
    usual = np.flatnonzero(steps["batch"] == np.bincount(steps["batch"]).argmax())
    if len(usual) < _GROWTH_STEPS:
        return
    usual = usual[:: math.ceil(len(usual) / _GROWTH_SAMPLE)]
    quarters = np.array_split(usual[steps["cached_tokens"][usual].argsort(kind="stable")], 4)
    advice = {
        "grammar": (
            "Remove ambiguous rules, which make the parser track more and more alternatives."
        ),
        "sampling": "No setting of the sampler depends on the position. Run again, in case the "
        "machine slowed down; in a sampler of your own, look for work that grows at each call.",
        "forward": "Attention reads the whole text at each step. Shorten the prompt or the output.",
    }
    if not session.info.spec.grammar:
        del advice["grammar"]
    for stage in advice:
        medians = [float(np.median(stage_times(steps, stage)[quarter])) for quarter in quarters]
        gain = medians[-1] - medians[0]
        cost = gain / float(np.median(own_time(steps)[quarters[-1]]))
        steady = medians == sorted(medians) and medians[-1] >= _GROWTH * medians[0]
        if steady and gain >= _GROWTH_MS and cost >= _GROWTH_SHARE:
            late = np.zeros(len(steps))
            late[quarters[-1]] = stage_times(steps, stage)[quarters[-1]]
            finding = Finding(
                "growth",
                f"The {stage} time grows as the text gets longer, from "
                f"{format_duration(medians[0])} per step in the first quarter to "
                f"{format_duration(medians[-1])} in the last.",
                advice[stage],
                tokens=_slowest(session, late),
                cost=cost,
            )
            if stage == "grammar":
                finding = _with_grammar_cures(session, finding)
            elif stage == "sampling" and values_of(session.info.spec, _PENALTY) != {1}:
                finding = finding._replace(
                    advice="Try it without the repetition penalty.",
                    variants={"no repetition penalty": {_PENALTY: 1.0}},
                )
            yield finding


def _costly(session: Session, stage: str, name: str) -> Finding | None:
    steps = decode_steps(session)
    times = stage_times(steps, stage)
    part, mean = share(steps, stage) or 0, float(times.mean())
    if not any(part >= least_share and mean >= least_ms for least_share, least_ms in _COSTLY):
        return None
    evidence = (
        f"The {name} takes {format_percent(part)} of the decode time, {format_duration(mean)} per "
        "step."
    )
    return Finding(f"slow_{name}", evidence, tokens=_slowest(session, times), cost=part)


def _with_grammar_cures(session: Session, finding: Finding) -> Finding:
    grammar = session.info.spec.grammar
    assert grammar
    other = "xgrammar" if grammar.chosen_engine == "llguidance" else "llguidance"
    variants: dict[str, Changes] = {other: {"grammar.engine": other}}
    if grammar.strategy == "mask-first":
        variants["sample-first"] = {"grammar.strategy": "sample-first"}
    can_optimise = grammar.format == "gbnf" and not grammar.per_prompt
    advice = [
        finding.advice,
        _OPTIMISE if can_optimise else "",
        f"{'Or try' if finding.advice or can_optimise else 'Try'} {' or '.join(variants)}.",
        _OTHER_LANGUAGE.get((other, grammar.format), ""),
    ]
    return finding._replace(
        advice=" ".join(filter(None, advice)), variants=variants, can_optimise=can_optimise
    )


def _slowest(session: Session, times: Times) -> list[int]:
    """The first token of each of the slowest twentieth of the decode steps."""
    steps = np.flatnonzero(session.steps["prefill"] == 0)[_largest(times, max(1, len(times) // 20))]
    tokens = np.ascontiguousarray(session.tokens["step"]).searchsorted(steps)
    return [token for token in tokens.tolist() if token < len(session.tokens)]


def _largest(values: Times, count: int) -> list[int]:
    count = min(count, MAX_FINDING_TOKENS)
    largest = np.argpartition(values, -count)[-count:]
    return list(largest[np.argsort(-values[largest], kind="stable")].tolist())
