"""How far two models agree on the same tokens."""

from collections.abc import Callable, Iterator
from itertools import islice
from threading import Event
from typing import NamedTuple

import numpy as np

from decodescope.backends.local.engine import Engine
from decodescope.formatting import common_prefix_length
from decodescope.session.info import Progress
from decodescope.session.records import Table
from decodescope.session.session import Session
from decodescope.spec.run_spec import RunSpec
from decodescope.studies.answers.result import Agreement, TokenAgreement

_MOST_TOKENS = 4096
# The base's logits wait in a temporary file while the other models run.
_MOST_LOGIT_BYTES = 2**30
# More than float32 can lose of the probability that is left outside the likeliest tokens.
_ROUNDING = 1e-5


class Text(NamedTuple):
    request: int
    prompt_ids: list[int]
    output_ids: list[int]


class TokenScore(NamedTuple):
    """What the engine process finds at one token."""

    kl: float
    base_top_id: int
    base_top_probability: float
    top_id: int
    top_probability: float


def measure_agreement(
    engine: Engine,
    session: Session,
    base: RunSpec,
    variants: dict[str, RunSpec],
    stop: Event | None,
    on_update: Callable[[Progress], None],
) -> dict[str, Agreement]:
    """Each model, which must have the session's vocabulary, reads its tokens. Empty if stopped."""
    if not (texts := _first_texts(session)):
        return {}
    specs = [spec.model_dump(mode="json") for spec in (base, *variants.values())]
    scored = engine.ask(
        "agreement", {"specs": specs, "texts": texts}, stop=stop, on_update=on_update
    )
    if scored is None:
        return {}
    positions = [(text.request, at) for text in texts for at in range(len(text.output_ids))]
    agreements = {}
    for name, scores in zip(variants, scored, strict=True):
        tokens = [
            _token(session, request, position, TokenScore(*score), is_exact=True)
            for (request, position), score in zip(positions, scores, strict=True)
        ]
        agreements[name] = _summarise(session, tokens, len(tokens) < len(session.tokens))
    return agreements


def recorded_agreement(base: Session, other: Session) -> Agreement | None:
    """Of two sessions with the same prompts and vocabulary, until their outputs part."""
    observed = base.info.observed, other.info.observed
    if not all(side.token_ids and side.whole_distributions for side in observed):
        return None
    tokens = list(islice(_shared_tokens(base, other), _MOST_TOKENS + 1))
    if not tokens:
        return None
    return _summarise(base, tokens[:_MOST_TOKENS], len(tokens) > _MOST_TOKENS)


def _first_texts(session: Session) -> list[Text]:
    room = min(_MOST_TOKENS, _MOST_LOGIT_BYTES // (4 * session.vocabulary_size))
    texts = []
    for request in range(len(session.requests)):
        if room and (output_ids := session.output_ids(request)[:room].tolist()):
            texts.append(Text(request, session.prompt_ids(request).tolist(), output_ids))
            room -= len(output_ids)
    return texts


def _shared_tokens(base: Session, other: Session) -> Iterator[TokenAgreement]:
    for request in range(len(base.requests)):
        outputs = (session.output_ids(request).tolist() for session in (base, other))
        # The first token that differs was still chosen after the same ones.
        shared = common_prefix_length(*outputs) + 1
        rows = zip(
            base.tokens_by_request[request][:shared].tolist(),
            other.tokens_by_request[request][:shared].tolist(),
            strict=False,
        )
        for position, (base_row, row) in enumerate(rows):
            first, second = (
                _likeliest(base.distribution(base_row)),
                _likeliest(other.distribution(row)),
            )
            if not first or not second:
                break
            base_top, top = next(iter(first)), next(iter(second))
            score = TokenScore(
                _kl_bound(first, second), base_top, first[base_top], top, second[top]
            )
            yield _token(base, request, position, score, is_exact=False)


def _likeliest(distribution: Table) -> dict[int, float]:
    """The model's own candidates, in order. A run that recorded timing only has none."""
    ids, logprobs = distribution["candidate_id"][0], distribution["candidate_logprob"][0]
    known = (ids >= 0) & np.isfinite(logprobs)
    probabilities = np.exp(logprobs[known].astype(float))
    return dict(zip(ids[known].tolist(), probabilities.tolist(), strict=True))


def _kl_bound(first: dict[int, float], second: dict[int, float]) -> float:
    """Lumping together all tokens but those that both list can only lower the divergence."""
    listed = [token for token in first if first[token] and second.get(token)]
    p, q = (np.array([side[token] for token in listed]) for side in (first, second))
    bound = float(p @ np.log(p / q))
    if (p_rest := 1 - p.sum()) > 0:
        bound += p_rest * np.log(p_rest / (max(0, 1 - q.sum()) + _ROUNDING))
    return max(0, bound)


def _token(
    session: Session, request: int, position: int, score: TokenScore, is_exact: bool
) -> TokenAgreement:
    def text_of(token_id: int) -> str:
        return session.piece(token_id).decode(errors="backslashreplace")

    return TokenAgreement(
        request=request,
        position=position,
        text=text_of(session.tokens["id"][session.tokens_by_request[request][position]]),
        kl=score.kl if is_exact else None,
        kl_at_least=None if is_exact else score.kl,
        same_top=score.base_top_id == score.top_id,
        base_top=text_of(score.base_top_id),
        base_top_probability=score.base_top_probability,
        top=text_of(score.top_id),
        top_probability=score.top_probability,
    )


def _summarise(session: Session, tokens: list[TokenAgreement], is_partial: bool) -> Agreement:
    mean, is_exact = (
        float(np.mean([token.divergence for token in tokens])),
        tokens[0].kl is not None,
    )
    return Agreement(
        top1=sum(token.same_top for token in tokens) / len(tokens),
        mean_kl=mean if is_exact else None,
        mean_kl_at_least=None if is_exact else mean,
        tokens=len(tokens),
        is_partial=is_partial,
        worst=max(tokens, key=lambda token: token.divergence),
        per_token=tokens,
        session_started=session.info.started,
    )
