"""Finds the outputs that ran to their limit on whitespace, on digits, or by repeating."""

import re
import time
from collections.abc import Iterator

import numpy as np

from decodescope.analysis.findings.finding import MAX_FINDING_TOKENS, Finding
from decodescope.analysis.findings.loop_causes import Loop, explain_loop
from decodescope.analysis.findings.texts import Output, about, read_output
from decodescope.analysis.requests.outputs import flags, is_as_long_as_asked
from decodescope.formatting import excerpt, show_spaces
from decodescope.session.session import Session

_MIN_WHITESPACE_TOKENS, _MIN_WHITESPACE = 8, 100
_MIN_DIGITS = 24
_MIN_REPEATS, _MIN_REPEATED_BYTES = 3, 48
_ENDING_BYTES = _MIN_REPEATED_BYTES // _MIN_REPEATS
_TAIL_BYTES = 8000
# The numbers of a list go on counting while its items repeat.
_ITEM_NUMBER = re.compile(rb"(?m)^[ \t]*([0-9]+)[.)] ")
# For following all the outputs through their grammars.
_SECONDS = 3
# After so many of a kind that were all true loops, the rest are taken for loops too.
_ENOUGH_EXPLAINED = 500


def loop_findings(session: Session) -> Iterator[Finding]:
    deadline = time.monotonic() + _SECONDS
    by_kind: dict[str, tuple[Finding, list[Loop]]] = {}
    # The kinds of which the grammar would have ended some, so that each must be looked into.
    doubtful: set[str] = set()
    # An output that was made to go on has nothing else to do but repeat itself.
    for request in np.flatnonzero(
        flags(session)["cut_off"] & ~is_as_long_as_asked(session)
    ).tolist():
        output = read_output(session, request)
        if not (loop := _run(output) or _repetition(output)):
            continue
        alike = by_kind[loop.kind][1] if loop.kind in by_kind else []
        if len(alike) >= _ENOUGH_EXPLAINED and loop.kind not in doubtful:
            alike.append(loop)
        elif finding := explain_loop(session, loop, deadline, with_cure=not alike):
            by_kind.setdefault(loop.kind, (finding, []))[1].append(loop)
        else:
            doubtful.add(loop.kind)
    for finding, loops in by_kind.values():
        tokens = [
            loop.output.tokens(loop.start, loop.start + 1)[0] for loop in loops[:MAX_FINDING_TOKENS]
        ]
        yield about(session, finding, [loop.output.request for loop in loops], tokens)


def _run(output: Output) -> Loop | None:
    text, ran = output.text, "The output hit the token limit after"
    whitespace = len(text) - (start := len(text.rstrip()))
    if whitespace >= _MIN_WHITESPACE or (
        whitespace and len(output.positions(start, len(text))) >= _MIN_WHITESPACE_TOKENS
    ):
        evidence = f"{ran} {whitespace:,} characters of whitespace."
        return Loop("whitespace_loop", output, start, start + 1, text[-1:], evidence)
    digits = len(text) - (start := len(text.rstrip(b"0123456789")))
    if digits >= _MIN_DIGITS:
        evidence = f"{ran} a run of {digits:,} digits."
        return Loop("digit_loop", output, start, start + 1, text[-1:], evidence)
    return None


def _repetition(output: Output) -> Loop | None:
    """The shortest piece of text that the output ends by repeating."""
    if len(output.text) < _MIN_REPEATED_BYTES:
        return None
    first = max(0, len(output.text) - _TAIL_BYTES)
    numbers = list(_ITEM_NUMBER.finditer(tail := output.text[first:]))
    if not numbers and tail[-_ENDING_BYTES:] not in tail[:-1]:
        return None
    is_kept = np.ones(len(tail), bool)
    for number in numbers:
        is_kept[slice(*number.span(1))] = False
    offsets, codes = first + np.flatnonzero(is_kept), np.frombuffer(tail, np.uint8)[is_kept]
    text, best = codes.tobytes(), (0, 0)
    ending, at = text[-_ENDING_BYTES:], len(text) - 1
    while (at := text.rfind(ending, 0, at)) >= 0:
        at += len(ending)
        if (period := len(text) - at) > len(text) // _MIN_REPEATS:
            break
        differing = np.flatnonzero(codes[period:] != codes[:-period])
        length = len(text) - (int(differing[-1]) + 1 if len(differing) else 0)
        if length >= max(_MIN_REPEATED_BYTES, _MIN_REPEATS * period):
            best = period, length
            break
        at -= 1
    period, length = best
    if not period:
        return None
    start, again = offsets[[-length, period - length]].tolist()
    piece = show_spaces(excerpt(output.text[start:again].decode(errors="replace"), 60))
    evidence = (
        f"The output hit the token limit after repeating `{piece}` {length // period:,} times."
    )
    return Loop("repetition_loop", output, start, again, output.text[offsets[-period] :], evidence)
