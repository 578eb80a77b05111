"""The outputs as text, for the findings that read them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.findings.finding import MAX_FINDING_TOKENS, Finding
from decodescope.analysis.requests.responses import reasoning_lengths
from decodescope.session.session import Session, cached
from decodescope.spec.grammar import Grammar
from decodescope.spec.own_settings import request_spec

# No further output is read past either, so that a large session opens quickly.
_MAX_OUTPUTS, _MAX_TOKENS = 500, 100_000


class Output(NamedTuple):
    request: int
    finish_reason: str
    text: bytes
    # None also where it never took over.
    grammar: Grammar | None
    # The byte at which the grammar takes over.
    start: int
    # Its rows in the table of tokens, and the byte at which each ends.
    rows: NDArray[np.intp]
    ends: NDArray[np.intp]

    @property
    def is_cut_off(self) -> bool:
        return self.finish_reason in ("length", "context")

    @property
    def is_too_long_to_parse(self) -> bool:
        return len(self.rows) > _MAX_TOKENS

    def positions(self, start: int, end: int) -> range:
        """Of the tokens that hold any of these bytes."""
        first, last = self.ends.searchsorted([start, end - 1], "right").tolist()
        return range(first, min(last + 1, len(self.ends)))

    def tokens(self, start: int, end: int) -> list[int]:
        return [int(self.rows[position]) for position in self.positions(start, end)]

    def start_of(self, position: int) -> int:
        return int(self.ends[position - 1]) if position else 0


@cached
def outputs(session: Session) -> dict[int, Output]:
    """By request, for the first that have ended."""
    results, read, token_count = session.tables["results"], {}, 0
    for result in results[np.argsort(results["request"])[:_MAX_OUTPUTS]]:
        if token_count > _MAX_TOKENS:
            break
        rows = session.tokens_by_request[request := int(result["request"])]
        ids = session.tokens["id"][rows].tolist()
        pieces = {token: session.piece(token) for token in set(ids)}
        pieces |= dict.fromkeys(session.info.model.eos_ids, b"")
        own = [pieces[token] for token in ids]
        text = b"".join(own)[: int(result["text_length"])]
        grammar = request_spec(session.info.spec, request).grammar
        start = (
            grammar.start_in(text)
            if grammar and grammar.after
            else reasoning_lengths(session)[request]
        )
        read[request] = Output(
            request,
            bytes(result["finish_reason"]).decode(),
            text,
            None if start is None else grammar,
            start or 0,
            rows,
            np.cumsum(list(map(len, own)), dtype=np.intp),
        )
        token_count += len(rows)
    return read


def about(
    session: Session, finding: Finding, requests: Sequence[int], tokens: Sequence[int]
) -> Finding:
    """`finding` tells of the first of these requests."""
    count, requests = len(session.requests), list(dict.fromkeys(requests))
    more = f" and {len(requests) - 1:,} more" if len(requests) > 1 else ""
    which = f"Request {requests[0]}{more} of {count:,}: " if count > 1 else ""
    return finding._replace(
        evidence=which + finding.evidence, requests=requests, tokens=tokens[:MAX_FINDING_TOKENS]
    )


def with_patch(session: Session, finding: Finding, name: str, patched: str) -> Finding:
    """A set whose prompts bring grammars has no one grammar to replace, so it gets no variant."""
    if any("grammar.text" in prompt.settings for prompt in session.info.spec.prompts):
        return finding._replace(patched=patched)
    variants = {name: {"grammar.text": patched}} | (finding.variants or {})
    return finding._replace(patched=patched, variants=variants, changes_text=True)


def with_bound(session: Session, finding: Finding, name: str, patched: str) -> Finding:
    """For a patch that bounds a length or a number, which outlines cannot be trusted with."""
    finding = with_patch(session, finding, name, patched)
    if session.info.grammar_engine != "outlines":
        return finding
    advice = "outlines ignores some bounds and takes minutes to compile others, so use llguidance."
    switch = {name: {"grammar.engine": "llguidance", "grammar.text": patched}}
    variants = finding.variants
    return finding._replace(
        advice=f"{finding.advice} {advice}",
        variants=variants | switch if variants and name in variants else variants,
    )
