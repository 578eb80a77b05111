"""How the grammar and each stage of the sampler narrow one token's choices."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from decodescope.analysis.tokens.candidates import candidates
from decodescope.sampling.filters import softmax
from decodescope.sampling.reference import Floats
from decodescope.sampling.samplers import OURS, SAMPLER_STAGES, SamplingParams
from decodescope.sampling.stages import STAGES, ChainParams, History, active_stages, after_each
from decodescope.session.records import HISTOGRAM_CENTRES, Table
from decodescope.session.session import Session
from decodescope.spec.groups.sampling import Sampling

_LISTED = 20
_EXAMPLES = 5


class FunnelStage(NamedTuple):
    name: str
    tokens: int
    # The model's own probability of the tokens that are left.
    probability: float
    # The tokens that it removed, and the known ones whose logits it changed.
    removed: int = 0
    changed: int = 0
    # The likeliest of those, by the model.
    examples: tuple[int, ...] = ()
    # At this token in the run, where it was timed by itself.
    time_ms: float | None = None


class FunnelToken(NamedTuple):
    token_id: int
    probability: float
    final_probability: float
    removed_by: str | None
    # What each stage added to its logit.
    changes: dict[str, float]


class Funnel(NamedTuple):
    # False where only the top candidates and a histogram were kept.
    exact: bool
    stages: list[FunnelStage]
    fates: list[FunnelToken]


class _Move(NamedTuple):
    """The logits before and after the mask, or one stage."""

    name: str
    before: Floats
    after: Floats

    @property
    def adjusts(self) -> bool:
        return self.name in STAGES and STAGES[self.name].effect == "adjusts"


def tokens_with_logits(session: Session) -> list[int]:
    """The tokens whose full logits the session holds, in the order in which it holds them."""
    return [
        token for token in session.tables["kept"]["token"].tolist() if token < len(session.tokens)
    ]


def saved_logits(session: Session, index: int) -> Table | None:
    if index not in (saved := tokens_with_logits(session)):
        return None
    start = saved.index(index) * session.vocabulary_size
    return session.wide["logits"][start : start + session.vocabulary_size]


def sampler_input(session: Session, index: int, row: Table) -> Floats:
    """A kept row as the four basic stages would get it: masked, biased and penalised."""
    sampling = session.spec_at(index).sampling
    params, history = sampling.chain_params, _history(session, index)
    logits = _masked(session, index, row)
    for stage in map(STAGES.__getitem__, sampling.stage_order):
        if stage.effect == "adjusts" and stage.is_on(params):
            logits = stage.reference(logits, params, history)
    return logits


def funnel(session: Session, index: int, params: SamplingParams) -> Funnel | None:
    """Under the sampler's declared rule, as mask-first. None if too little was recorded."""
    if not len(session.probes) or session.probes["allowed_count"][index] < 0:
        return None
    spec, history = session.spec_at(index), _history(session, index)
    chain = spec.sampling.chain_params._replace(**params._asdict())
    is_short = _position(session, index) < spec.min_tokens
    if (row := saved_logits(session, index)) is not None:
        model, logits = softmax(row["logit"].astype(float)), _masked(session, index, row)
        is_named = np.ones(len(row), bool)
    elif is_short:
        # The suppressed EOS may be anywhere among the nameless tokens.
        return None
    elif chain.repetition_penalty != 1 and _trace(session, index) is None:
        # The penalty depends on a logit's sign, which a probability does not keep.
        return None
    else:
        is_named, model, logits = _estimated_row(session, index, chain, history)

    limits = {"grammar": spec.grammar, "minimum length": is_short}
    first = " and ".join(name for name, applies in limits.items() if applies)
    moves = [_Move(first, np.zeros(len(logits)), logits)] if first else []
    chosen = int(session.tokens["id"][index])
    moves += _stage_moves(logits, spec.sampling, chain, history, chosen)
    if not moves[-1].after.max() > -np.inf:
        return None
    trace, final = _trace(session, index), softmax(moves[-1].after)
    stages = [
        _narrowing(move, model, is_named, trace) for move in moves if move.name != "temperature"
    ]
    listed = _listed_tokens(model, logits, final, moves, chosen)
    return Funnel(
        row is not None,
        [FunnelStage("model", session.vocabulary_size, 1), *stages],
        [_fate(token, model, final, moves) for token in listed if is_named[token]],
    )


def _stage_moves(
    logits: Floats, sampling: Sampling, chain: ChainParams, history: History, chosen: int
) -> Iterator[_Move]:
    for stage in _shown_stages(chain, sampling.stage_order):
        for _, after in after_each(logits, chain, (stage,), history):
            after = after if sampling.sampler == OURS else _with_tie_won(chosen, logits, after)
            is_greedy = stage == "temperature" and not chain.temperature
            yield _Move("greedy" if is_greedy else stage, logits, after)
            logits = after


def _listed_tokens(
    model: Floats, masked: Floats, final: Floats, moves: list[_Move], chosen: int
) -> list[int]:
    """The tokens that lead at any point, the model's likeliest first."""
    listed = {*_likeliest(model, _LISTED // 2), *_likeliest(masked, _LISTED, -np.inf)}
    listed |= {*_likeliest(final, _LISTED // 2, 0), chosen}
    # A bias or a penalty can put a token first that a later stage removes.
    listed |= {token for move in moves for token in _likeliest(move.after, _EXAMPLES, -np.inf)}
    return sorted(listed, key=lambda token: (-model[token], token))


def _fate(token: int, model: Floats, final: Floats, moves: list[_Move]) -> FunnelToken:
    removed_by, changes = None, {}
    for move in moves:
        before, after = move.before[token], move.after[token]
        if before > -np.inf and not after > -np.inf:
            removed_by = move.name
        elif move.adjusts and after > -np.inf and after != before:
            changes[move.name] = float(after - before)
    return FunnelToken(token, float(model[token]), float(final[token]), removed_by, changes)


def _narrowing(move: _Move, model: Floats, is_named: Table, trace: np.void | None) -> FunnelStage:
    is_left = move.after > -np.inf
    removed = (move.before > -np.inf) & ~is_left
    changed = is_left & is_named & (move.after != move.before) & move.adjusts
    stage = "temperature" if move.name == "greedy" else move.name
    time_ms = trace[f"{stage}_ms"] if trace is not None and stage in STAGES else np.nan
    touched = np.where((removed | changed) & is_named, model, -1)
    return FunnelStage(
        move.name,
        int(is_left.sum()),
        min(1, float(model[is_left].sum())),
        int(removed.sum()),
        int(changed.sum()),
        tuple(_likeliest(touched, _EXAMPLES, -1)),
        None if np.isnan(time_ms) else float(time_ms),
    )


def _with_tie_won(chosen: int, before: Floats, after: Floats) -> Floats:
    """Other samplers order ties in their own ways, and their token shows which of them stayed."""
    kept_ties = np.flatnonzero((before == before[chosen]) & (after > -np.inf))
    if after[chosen] > -np.inf or not len(kept_ties):
        return after
    swapped = after.copy()
    swapped[chosen], swapped[kept_ties[-1]] = after[kept_ties[-1]], -np.inf
    return swapped


def _shown_stages(params: ChainParams, order: tuple[str, ...]) -> tuple[str, ...]:
    """The basic ones are there even when off, since the user can move their settings."""
    active = active_stages(params, order)
    if not params.temperature:
        return active
    return tuple(stage for stage in order if stage in active or stage in SAMPLER_STAGES)


def _likeliest(values: Floats, count: int, above: float = -1) -> list[int]:
    tokens = np.flatnonzero(values > above)
    if len(tokens) > count:
        tokens = tokens[values[tokens] >= np.partition(values[tokens], -count)[-count]]
    return list(tokens[np.argsort(-values[tokens], kind="stable")[:count]].tolist())


def _trace(session: Session, index: int) -> np.void | None:
    rows = session.tables["sampler_stages"]
    matching = rows[rows["token"] == index]
    return matching[0] if len(matching) else None


def _history(session: Session, index: int) -> History:
    request = session.tokens["request"][index]
    prompt, rows = session.prompt_ids(request), session.tokens_by_request[request]
    tokens = np.concatenate([prompt, session.tokens["id"][rows[rows < index]]])
    history = History(tokens, len(prompt), session.piece)
    if (trace := _trace(session, index)) is None:
        return history
    mu = float(trace["mirostat_mu"])
    return history._replace(
        xtc_draw=float(trace["xtc_draw"]), mirostat_mu=None if np.isnan(mu) else mu
    )


def _masked(session: Session, index: int, row: Table) -> Floats:
    """By the grammar, and by the minimum length."""
    logits = np.where(row["allowed"], row["logit"].astype(float), -np.inf)
    ends = list(session.info.model.eos_ids)
    is_short = _position(session, index) < session.spec_at(index).min_tokens
    if is_short and np.isfinite(np.delete(logits, ends)).any():
        logits[ends] = -np.inf
    return logits


def _position(session: Session, index: int) -> int:
    return int(session.tokens_by_request[session.tokens["request"][index]].searchsorted(index))


def _estimated_row(
    session: Session, index: int, params: ChainParams, history: History
) -> tuple[Table, Floats, Floats]:
    """Which tokens are known, the model's probabilities, and the logits after the mask.

    The listed candidates have their own ids. Nameless tokens with the histogram's shape take other
    ids, and the least likely of them those that a penalty or a bias could change.
    """
    listed = candidates(session, index)
    allowed = np.array([candidate.grammar_probability is not None for candidate in listed])
    known = np.maximum([candidate.probability for candidate in listed], 1e-300)
    every = np.repeat(HISTOGRAM_CENTRES, session.distribution(index)["allowed_histogram"])[::-1]
    rest = every[allowed.sum() :]
    if len(rest):
        held = np.exp(float(session.probes["allowed_logprob"][index])) - known[allowed].sum()
        # The ten likeliest allowed tokens are all listed, and no nameless one may win a tie.
        ceiling = np.sort(known[allowed])[::-1][:10].min() * (1 - 1e-9)
        rest = np.minimum(rest * (held / rest.sum() if held > 1e-6 else 1), ceiling)
    ids = np.array([candidate.token_id for candidate in listed])
    is_named, is_adjusted = np.zeros((2, session.vocabulary_size), bool)
    is_named[ids] = True
    is_adjusted[[*history.tokens, *(token for token, _ in params.logit_bias)]] = True
    free = [np.flatnonzero(~is_named & which) for which in (~is_adjusted, is_adjusted)]
    others = np.concatenate(free)[: len(rest)]
    model, logits = np.zeros(len(is_named)), np.full(len(is_named), -np.inf)
    model[ids], model[others] = known, rest[: len(others)]
    left = np.concatenate([ids[allowed], others])
    logits[left] = np.log(model[left])
    if (trace := _trace(session, index)) is not None:
        # Not so for a forced token that the minimum length had ruled out.
        offset = float(trace["logit"]) - float(session.probes["logprob"][index])
        logits += offset if np.isfinite(offset) else 0
    return is_named, model, logits
