"""Follows JSON token by token, and names the path at which each token was chosen."""

import re
from collections.abc import Iterable
from itertools import accumulate
from operator import getitem

from decodescope.formatting import visible

_SCALAR = re.compile(rb"[\w.+-]")
# An output that runs away would otherwise make as many paths as tokens, each longer than the last.
_MAX_DEPTH, _MAX_KEY_BYTES = 128, 256


class _Container:
    """An open object at its current key, or an open array, whose items share the step `*`."""

    def __init__(self, parent: "_Container | None" = None, key: bytes | None = None) -> None:
        self.parent, self.key = parent or self, key
        self.depth: int = parent.depth + 1 if parent else 0
        self.path: str = parent.path if parent else ""
        if 0 < self.depth <= _MAX_DEPTH:
            self.path += "/*" if key is None else "/" + visible(key.decode(errors="replace"))
        self._children: dict[bytes | None, _Container] = {}
        self._cursors: dict[tuple[str, bool], _Cursor] = {}

    def child(self, key: bytes | None) -> "_Container":
        if key not in self._children:
            self._children[key] = _Container(self, key)
        return self._children[key]

    def cursor(self, state: str, is_escaped: bool = False) -> "_Cursor":
        if (state, is_escaped) not in self._cursors:
            self._cursors[state, is_escaped] = _Cursor(self, state, is_escaped)
        return self._cursors[state, is_escaped]


class _Cursor(dict[bytes, "_Cursor"]):
    """A place in JSON. It maps each token to the cursor after it, worked out only once."""

    def __init__(self, container: _Container, state: str, is_escaped: bool) -> None:
        self._container, self._state, self._is_escaped = container, state, is_escaped
        # A value's path, from just before it to its end. All else is its container's structure.
        self.place = container.path or "/"
        if state in ("between", "key"):
            self.place = f"{container.parent.path or '/'} (structure)"

    def __missing__(self, piece: bytes) -> "_Cursor":
        container, state, is_escaped = self._container, self._state, self._is_escaped
        if state == "string" and not is_escaped and b'"' not in piece and b"\\" not in piece:
            self[piece] = self
            return self
        for index in range(len(piece)):
            byte = piece[index : index + 1]
            if state not in ("string", "key"):
                container, state = _after_bare(container, state, byte)
                continue
            if byte == b'"' and not is_escaped:
                state = "between"
            elif state == "key" and len(key := container.key or b"") < _MAX_KEY_BYTES:
                container = container.parent.child(key + byte)
            is_escaped = byte == b"\\" and not is_escaped
        after = self[piece] = container.cursor(state, is_escaped)
        return after


def _after_bare(container: _Container, state: str, byte: bytes) -> tuple[_Container, str]:
    """For a byte outside any quotes."""
    in_object = container.key is not None
    if byte == b"{":
        return container.child(b""), "between"
    if byte == b"[":
        return container.child(None), "value"
    if byte in b"}]":
        return container.parent, "between"
    if byte == b'"' and state == "between" and in_object:
        return container.parent.child(b""), "key"
    if byte == b'"':
        return container, "string"
    if byte in b":,":
        return container, "between" if byte == b"," and in_object else "value"
    if _SCALAR.match(byte):
        return container, "scalar"
    return container, "between" if state == "scalar" else state


class JsonPaths:
    """Outputs of one schema share most of their moves, so read them all with one of these."""

    def __init__(self) -> None:
        self._start = _Container().cursor("value")

    def of(self, pieces: Iterable[bytes]) -> list[str]:
        """A token's mask is computed before it, so its place is the cursor's before it."""
        return [cursor.place for cursor in accumulate(pieces, getitem, initial=self._start)][:-1]
