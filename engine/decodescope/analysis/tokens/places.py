"""Names the place in the output at which each token was chosen."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

import numpy as np

from decodescope.analysis.requests.responses import reasoning_lengths
from decodescope.formatting import format_token, visible
from decodescope.grammar.formats import JSON_FORMATS
from decodescope.grammar.structural_tags import StructuralTags, parse_structural_tags
from decodescope.session.session import Session
from decodescope.spec.own_settings import request_spec

_SPAN_TOKENS = 6
_SCALAR = re.compile(rb"[\w.+-]")


class JsonCursor:
    """Follows JSON byte by byte. Array items share the step `*`, and are counted together."""

    def __init__(self) -> None:
        # The open containers: an object's current key, or None for an array.
        self._keys: list[bytearray | None] = []
        self._state = "value"
        self._escaped = False

    @property
    def json_path(self) -> str:
        """A value's path, from just before it to its end. All else is its container's structure."""
        in_value = self._state in ("value", "string", "scalar")
        keys = self._keys if in_value else self._keys[:-1]
        steps = ("*" if key is None else visible(key.decode(errors="replace")) for key in keys)
        return "/" + "/".join(steps) + ("" if in_value else " (structure)")

    def read(self, piece: bytes) -> None:
        for index in range(len(piece)):
            byte = piece[index : index + 1]
            if self._state in ("string", "key"):
                self._read_quoted(byte)
            else:
                self._read_bare(byte)

    def _read_quoted(self, byte: bytes) -> None:
        if byte == b'"' and not self._escaped:
            self._state = "between"
        elif self._state == "key" and (key := self._keys[-1]) is not None:
            key += byte
        self._escaped = byte == b"\\" and not self._escaped

    def _read_bare(self, byte: bytes) -> None:
        in_object = bool(self._keys) and self._keys[-1] is not None
        if byte in b"{[":
            self._keys.append(bytearray() if byte == b"{" else None)
            self._state = "between" if byte == b"{" else "value"
        elif byte in b"}]":
            del self._keys[-1:]
            self._state = "between"
        elif byte == b'"' and self._state == "between" and in_object:
            self._keys[-1], self._state = bytearray(), "key"
        elif byte == b'"':
            self._state = "string"
        elif byte in b":,":
            self._state = "between" if byte == b"," and in_object else "value"
        elif _SCALAR.match(byte):
            self._state = "scalar"
        elif self._state == "scalar":
            self._state = "between"


def json_paths(pieces: Iterable[bytes]) -> Iterator[str]:
    """A token's mask is computed before it, so its place is the cursor's before it."""
    cursor = JsonCursor()
    for piece in pieces:
        yield cursor.json_path
        cursor.read(piece)


def span_places(pieces: list[bytes]) -> Iterator[str]:
    """A few tokens at a time, and never across a line's end."""
    start = 0
    for index, piece in enumerate(pieces):
        if b"\n" in piece or index - start + 1 == _SPAN_TOKENS or index == len(pieces) - 1:
            span = pieces[start : index + 1]
            yield from [format_token(b"".join(span))] * len(span)
            start = index + 1


def tag_places(tags: StructuralTags, pieces: list[bytes]) -> list[str]:
    places, starts = ["(free text)"] * len(pieces), list(accumulate(map(len, pieces), initial=0))
    for call in tags.calls(b"".join(pieces)):
        first, end = (bisect_left(starts, byte, hi=len(pieces)) for byte in (call.start, call.end))
        places[first:end] = ["(tag)"] * (end - first)
        first, end = (
            bisect_left(starts, byte, hi=len(pieces)) for byte in (call.json_start, call.json_end)
        )
        overhang = pieces[first - 1][call.json_start - starts[first - 1] :]
        places[first:end] = list(json_paths([overhang, *pieces[first:end]]))[1:]
    return places


def held_pieces(session: Session, request: int, pieces: list[bytes]) -> tuple[int, list[bytes]]:
    """How many of an output's first tokens were chosen before its grammar held, and the rest.

    The rest begins with one more piece: what the last of those tokens had past that point.
    """
    grammar = request_spec(session.info.spec, request).grammar
    ends = list(accumulate(map(len, pieces)))
    if not grammar or not grammar.after:
        # A server's reasoning ends with the last token that lies wholly within it.
        length = reasoning_lengths(session)[request]
        free = bisect_right(ends, length) if length else 0
        return free, [b"", *pieces[free:]]
    if (start := grammar.start_in(output := b"".join(pieces))) is None:
        return len(pieces), [b""]
    free = bisect_left(ends, start) + 1
    return free, [output[start : ends[free - 1]], *pieces[free:]]


def _output_places(session: Session, request: int, pieces: list[bytes], skipped: int) -> list[str]:
    """Those of the tokens after the first `skipped`, on whose text they may depend."""
    grammar = request_spec(session.info.spec, request).grammar
    free, held = held_pieces(session, request, pieces)
    if grammar and grammar.format == "json":
        places = list(json_paths(held))[1:]
    elif grammar and grammar.format == "structural_tag":
        places = tag_places(parse_structural_tags(grammar.text), held)[1:]
    else:
        free = max(free, skipped) if grammar and grammar.after else skipped
        places = list(span_places(pieces[free:]))
    return (["(reasoning)"] * free + places)[skipped:]


def token_places(session: Session, tokens: slice = slice(None)) -> list[str]:
    """One for each of these rows of the session's tokens."""
    first, end, _ = tokens.indices(len(session.tokens))
    places = np.empty(max(0, end - first), object)
    for request in np.unique(session.tokens["request"][tokens]).tolist():
        own = session.tokens_by_request[request]
        grammar = request_spec(session.info.spec, request).grammar
        if session.info.spec.grammar and not grammar:
            places[own[(first <= own) & (own < end)] - first] = "(no grammar)"
            continue
        # A JSON path depends on all the text before it, and so does where a grammar starts.
        needs_all = bool(grammar and (grammar.format in JSON_FORMATS or grammar.after))
        own = own[(own < end) & (needs_all | (own >= first))]
        pieces = [session.piece(token) for token in session.tokens["id"][own].tolist()]
        inside = own[own >= first]
        places[inside - first] = _output_places(session, request, pieces, len(own) - len(inside))
    return list(places)
