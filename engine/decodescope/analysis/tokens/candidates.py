"""The tokens that were in the running at one position."""

import math
from typing import NamedTuple

from decodescope.session.session import Session


class Candidate(NamedTuple):
    token_id: int
    probability: float
    # Renormalised over the allowed tokens; None for a token that the grammar masked.
    # It and the next are NaN while the full mask is not known.
    grammar_probability: float | None
    final_probability: float
    chosen: bool


def candidates(session: Session, index: int) -> list[Candidate]:
    """The likeliest by the model, after the grammar and after the sampler, in the model's order."""
    token, row = session.probes[index], session.distribution(index)
    chosen = int(session.tokens["id"][index])
    found = {chosen: (token["logprob"], True, token["final_probability"])}
    columns = ("id", "logprob", "allowed", "final_probability")
    for stage, lists in enumerate(zip(*(row[f"candidate_{it}"] for it in columns), strict=True)):
        for token_id, logprob, allowed, final in zip(*lists, strict=True):
            # A list is padded with arbitrary tokens where its stage left too few.
            if (True, allowed, final > 0)[stage]:
                found[int(token_id)] = (logprob, allowed, final)
    return [
        Candidate(
            token_id,
            probability=math.exp(logprob),
            grammar_probability=(
                math.exp(min(logprob - token["allowed_logprob"], 0)) if allowed else None
            ),
            final_probability=float(final),
            chosen=token_id == chosen,
        )
        for token_id, (logprob, allowed, final) in sorted(found.items(), key=lambda it: -it[1][0])
    ]
