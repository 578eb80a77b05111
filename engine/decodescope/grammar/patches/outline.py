"""Where each value is in a JSON text, which may have been cut off."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from decodescope.formatting import visible

_TOKEN = re.compile(rb'"(?:[^"\\]|\\.?)*+(?P<closed>")?|[{}\[\],:]|[^\s"{}\[\],:]+', re.DOTALL)
# Deeper text is left unread, so that whatever walks an outline can recurse.
_MAX_DEPTH = 100
# An escape that was cut off is at most so long.
_LONGEST_ESCAPE = 6

Kind = Literal["object", "array", "string", "number", "boolean", "null"]
_KINDS: dict[int, Kind] = {
    ord("{"): "object",
    ord("["): "array",
    ord('"'): "string",
    ord("t"): "boolean",
    ord("f"): "boolean",
    ord("n"): "null",
}


@dataclass(eq=False)
class Value:
    kind: Kind
    # Its keys and indices from the root.
    steps: tuple[str | int, ...]
    # In bytes. One that was cut off ends where the text does.
    start: int
    end: int
    is_finished: bool
    # A string's characters, or the spelling of a number, a boolean or null.
    text: str = ""
    # An object's last key may still lack its value.
    keys: list["Value"] = field(default_factory=list)
    children: list["Value"] = field(default_factory=list)

    @property
    def json_path(self) -> str:
        """Array items share the step `*`."""
        return visible(
            "/" + "/".join(step if isinstance(step, str) else "*" for step in self.steps)
        )


def outline(text: bytes, start: int = 0) -> Value | None:
    """The first value from `start` on, as far as it is JSON."""
    root, unclosed = None, list[Value]()
    for token in _TOKEN.finditer(text, start):
        if token[0] in b",:":
            continue
        if (root and not unclosed) or len(unclosed) > _MAX_DEPTH:
            break
        parent = unclosed[-1] if unclosed else None
        if token[0] in b"}]":
            if not parent:
                break
            parent.end, parent.is_finished = token.end(), True
            unclosed.pop()
        elif parent and parent.kind == "object" and len(parent.keys) == len(parent.children):
            if not token[0].startswith(b'"'):
                break
            parent.keys.append(_value(token, parent.steps))
        else:
            value = _value(token, _steps_within(parent))
            root = root or value
            if parent:
                parent.children.append(value)
            if value.kind in ("object", "array"):
                unclosed.append(value)
    return root


def _steps_within(parent: Value | None) -> tuple[str | int, ...]:
    if not parent:
        return ()
    return (
        *parent.steps,
        parent.keys[-1].text if parent.kind == "object" else len(parent.children),
    )


def _value(token: re.Match[bytes], steps: tuple[str | int, ...]) -> Value:
    kind, (start, end) = _KINDS.get(token[0][0], "number"), token.span()
    if kind in ("object", "array"):
        return Value(kind, steps, start, len(token.string), False)
    if kind != "string":
        spelling = token[0].decode(errors="replace")
        return Value(kind, steps, start, end, end < len(token.string), spelling)
    is_closed = token["closed"] is not None
    return Value(
        kind, steps, start, end, is_closed, unescaped(token[0][1 : -1 if is_closed else None])
    )


def unescaped(spelling: bytes) -> str:
    """The characters of a string without its quotes, less any that was cut in two at its end."""
    text = spelling.decode(errors="ignore")
    for cut in range(_LONGEST_ESCAPE):
        with suppress(ValueError):
            characters: str = json.loads(f'"{text[: len(text) - cut]}"', strict=False)
            # Half of a surrogate pair could not be printed.
            return characters.encode(errors="replace").decode()
    return text
