"""The tokens that were in the running at one position."""

import math
from typing import NamedTuple

from decodescope.session.records import Table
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
    probe, row = session.probes[index], session.distribution(index)
    chosen = int(session.tokens["id"][index])
    by_model, by_grammar, by_sampler = (_entries(row, number) for number in range(3))
    if not session.info.observed.whole_distributions:
        if math.isnan(probe["logprob"]):
            return []
        # A server's are one long list.
        by_model = [
            candidate
            for candidate in (*by_model, *by_grammar, *by_sampler)
            if candidate.token_id >= 0
        ]
        by_grammar = by_sampler = []
    # A list is padded with arbitrary tokens where its stage left too few.
    by_grammar = [entry for entry in by_grammar if entry.allowed]
    by_sampler = [entry for entry in by_sampler if entry.final_probability > 0]
    own = _Entry(chosen, probe["logprob"], True, probe["final_probability"])
    entries = {entry.token_id: entry for entry in (own, *by_model, *by_grammar, *by_sampler)}
    return [
        Candidate(
            token_id,
            probability=math.exp(logprob),
            grammar_probability=(
                math.exp(min(logprob - probe["allowed_logprob"], 0)) if allowed else None
            ),
            final_probability=float(final),
            chosen=token_id == chosen,
        )
        for token_id, logprob, allowed, final in sorted(
            entries.values(), key=lambda entry: -entry.logprob
        )
    ]


class _Entry(NamedTuple):
    token_id: int
    logprob: float
    allowed: bool
    final_probability: float


def _entries(row: Table, number: int) -> list[_Entry]:
    """One of a distribution's three lists."""
    columns = ("id", "logprob", "allowed", "final_probability")
    return list(map(_Entry, *(row[f"candidate_{name}"][number].tolist() for name in columns)))
