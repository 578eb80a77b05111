"""Names the place in the output at which each token was chosen."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from decodescope.analysis.requests.responses import reasoning_lengths
from decodescope.formatting import format_token, visible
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


def _reasoning_tokens(session: Session, request: int, pieces: list[bytes]) -> int:
    if not (length := reasoning_lengths(session)[request]):
        return 0
    return int(np.cumsum([len(piece) for piece in pieces]).searchsorted(length, "right"))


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
        is_json = bool(grammar and grammar.format == "json")
        # A JSON path depends on all the text before it.
        own = own[(own < end) & (is_json | (own >= first))]
        pieces = [session.piece(token) for token in session.tokens["id"][own].tolist()]
        thought = _reasoning_tokens(session, request, pieces) if is_json else 0
        named = ["(reasoning)"] * thought
        named += json_paths(pieces[thought:]) if is_json else span_places(pieces)
        inside = own[own >= first]
        places[inside - first] = named[len(own) - len(inside) :]
    return list(places)
