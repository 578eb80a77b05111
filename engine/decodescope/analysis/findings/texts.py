"""The outputs as text, for the findings that read them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.findings.finding import MAX_FINDING_TOKENS, Finding
from decodescope.analysis.requests.latency import finish_reasons, row_counts
from decodescope.analysis.requests.outputs import flags, output_bytes
from decodescope.analysis.requests.responses import reasoning_lengths
from decodescope.session.records import CUT_OFF
from decodescope.session.session import Session, cached
from decodescope.spec.groups.grammar import Grammar

# No more are parsed as JSON or followed through a grammar, so that a large session opens quickly.
_MAX_TOKENS = 100_000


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
        return self.finish_reason in CUT_OFF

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


def read_output(session: Session, request: int) -> Output:
    """Of a request that has ended."""
    rows, length = session.tokens_by_request[request], _text_lengths(session)[request]
    text = output_bytes(session, request)[:length]
    grammar = session.grammar_of(request)
    start = (
        grammar.start_in(text) if grammar and grammar.after else reasoning_lengths(session)[request]
    )
    return Output(
        request,
        str(finish_reasons(session)[request]),
        text,
        None if start is None else grammar,
        start or 0,
        rows,
        _piece_lengths(session)[session.tokens["id"][rows]].cumsum(),
    )


@cached
def requests_to_parse(session: Session) -> list[int]:
    """All that have ended; or in a long run, samples of the cut-off ones and of the rest."""
    counts, is_cut_off = row_counts(session), flags(session)["cut_off"]
    chosen = (finish_reasons(session) != "") & (counts <= _MAX_TOKENS)
    if counts[chosen].sum() > _MAX_TOKENS:
        for group in (np.flatnonzero(chosen & is_cut_off), np.flatnonzero(chosen & ~is_cut_off)):
            every = max(1, math.ceil(2 * counts[group].sum() / _MAX_TOKENS))
            chosen[group] = np.arange(len(group)) % every == 0
    return list(np.flatnonzero(chosen).tolist())


@cached
def _text_lengths(session: Session) -> dict[int, int]:
    results = session.tables["results"]
    return dict(zip(results["request"].tolist(), results["text_length"].tolist(), strict=True))


@cached
def _piece_lengths(session: Session) -> NDArray[np.intp]:
    """By token id. An end-of-sequence token is no part of the text."""
    lengths = np.diff(session.tables["vocabulary"]["end"], prepend=0)
    lengths[[token for token in session.info.model.eos_ids if 0 <= token < len(lengths)]] = 0
    return lengths


def about(
    session: Session, finding: Finding, requests: Sequence[int], tokens: Sequence[int]
) -> Finding:
    """`finding` tells of the first of these requests."""
    count, requests = len(session.requests), list(dict.fromkeys(requests))
    first = session.label(requests[0])
    which = f"Request {first} of {count:,}: " if count > 1 else ""
    if len(requests) > 1:
        which = f"{len(requests):,} of {count:,} requests, such as request {first}: "
    return finding._replace(
        evidence=which + finding.evidence, requests=requests, tokens=tokens[:MAX_FINDING_TOKENS]
    )


def with_patch(session: Session, finding: Finding, name: str, patched: str) -> Finding:
    """A set whose prompts bring grammars has no one grammar to replace, so it gets no variant."""
    if any("grammar.text" in own for own in session.own_settings):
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
