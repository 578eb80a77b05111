"""How the grammar and each stage of the sampler narrow one token's choices."""

from typing import NamedTuple

import numpy as np

from decodescope.analysis.tokens.candidates import candidates
from decodescope.sampling.penalty import penalised
from decodescope.sampling.reference import Floats, ranking, stage_counts, weights
from decodescope.sampling.samplers import SamplingParams
from decodescope.session.records import HISTOGRAM_BINS, HISTOGRAM_FLOOR, Table
from decodescope.session.session import Session

_LISTED = 20


class FunnelStage(NamedTuple):
    name: str
    tokens: int
    # The model's own probability of the tokens that are left.
    probability: float


class FunnelToken(NamedTuple):
    token_id: int
    probability: float
    final_probability: float
    removed_by: str | None


class Funnel(NamedTuple):
    # False where only the top candidates and a histogram were kept.
    exact: bool
    stages: list[FunnelStage]
    fates: list[FunnelToken]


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
    """A kept row as the sampler got it: masked, penalised, and held to a minimum length."""
    logits = np.where(row["allowed"], row["logit"].astype(float), -np.inf)
    request, spec = session.tokens["request"][index], session.spec_at(index)
    earlier = (own := session.tokens_by_request[request])[own < index]
    history = np.concatenate([session.prompt_ids(request), session.tokens["id"][earlier]])
    seen = np.unique(history[-(spec.sampling.repeat_last_n or 0) :])
    logits[seen] = penalised(logits[seen], spec.sampling.repetition_penalty)
    ends = list(session.info.model.eos_ids)
    if len(earlier) < spec.min_tokens and np.isfinite(np.delete(logits, ends)).any():
        logits[ends] = -np.inf
    return logits


def funnel(session: Session, index: int, params: SamplingParams) -> Funnel | None:
    """Under the sampler's declared rule, as mask-first. None if too little was recorded."""
    if not len(session.probes) or session.probes["allowed_count"][index] < 0:
        return None
    spec = session.spec_at(index)
    if (row := saved_logits(session, index)) is not None:
        model = np.exp(row["logit"].astype(float) - row["logit"].max())
        model /= model.sum()
        ids, logits = np.arange(len(row)), sampler_input(session, index, row)
    elif spec.sampling.repetition_penalty != 1:
        # The penalty depends on a logit's sign, which a probability does not keep.
        return None
    elif _position(session, index) < spec.min_tokens:
        # The suppressed EOS may be anywhere among the nameless tokens.
        return None
    else:
        ids, model, logits = _from_candidates(session, index)

    order, ranked = ranking(logits)
    counts = stage_counts(ranked, params, spec.sampling.rule)
    counts.pop("temperature", None)
    limits = {
        "grammar": spec.grammar,
        "minimum length": _position(session, index) < spec.min_tokens,
    }
    if first := " and ".join(name for name, applies in limits.items() if applies):
        counts = {first: len(order)} | counts
    held = model[order].cumsum()
    stages = [
        FunnelStage(name, count, min(1, float(held[count - 1]))) for name, count in counts.items()
    ]
    left = order[: stages[-1].tokens]
    final = np.zeros(len(ids))
    final[left] = weights(ranked[: len(left)], params.temperature)
    final /= final.sum()
    rank = np.full(len(ids), len(ids))
    rank[order] = np.arange(len(order))
    listed = {*np.argsort(-model, kind="stable")[: _LISTED // 2], *order[:_LISTED]}
    fates = [
        FunnelToken(
            int(ids[token]),
            float(model[token]),
            float(final[token]),
            next((name for name, count in counts.items() if rank[token] >= count), None),
        )
        for token in sorted(listed, key=lambda token: (-model[token], token))
        if ids[token] >= 0
    ]
    return Funnel(
        row is not None, [FunnelStage("model", session.vocabulary_size, 1), *stages], fates
    )


def _position(session: Session, index: int) -> int:
    return int(session.tokens_by_request[session.tokens["request"][index]].searchsorted(index))


def _from_candidates(session: Session, index: int) -> tuple[Table, Floats, Floats]:
    """The listed candidates, then nameless tokens that have the histogram's shape."""
    listed = candidates(session, index)
    allowed = np.array([candidate.grammar_probability is not None for candidate in listed])
    known = np.maximum([candidate.probability for candidate in listed], 1e-300)
    centres = 10 ** (
        (np.arange(HISTOGRAM_BINS) + 0.5) / HISTOGRAM_BINS * -HISTOGRAM_FLOOR + HISTOGRAM_FLOOR
    )
    every = np.repeat(centres, session.distribution(index)["allowed_histogram"])[::-1]
    rest = every[allowed.sum() :]
    if len(rest):
        held = np.exp(float(session.probes["allowed_logprob"][index])) - known[allowed].sum()
        # The ten likeliest allowed tokens are all listed.
        ceiling = np.sort(known[allowed])[::-1][:10].min()
        rest = np.minimum(rest * (held / rest.sum() if held > 1e-6 else 1), ceiling)
    ids = np.concatenate([[candidate.token_id for candidate in listed], np.full(len(rest), -1)])
    model = np.concatenate([known, rest])
    return (
        ids,
        model,
        np.where(np.pad(allowed, (0, len(rest)), constant_values=True), np.log(model), -np.inf),
    )
