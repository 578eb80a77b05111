"""Writes a changed schema in the layout of the user's own, so that a diff shows only the change."""

import json
from typing import Any

from decodescope.grammar.patches.outline import Value, outline


def rewritten(text: str, schema: Any) -> str:
    """`schema` was parsed from `text`, and has been changed since."""
    source = text.encode()
    if not (root := outline(source)):
        return json.dumps(schema)
    return (source[: root.start] + _write(source, root, schema) + source[root.end :]).decode()


def _write(source: bytes, old: Value, new: Any) -> bytes:
    spelling = source[old.start : old.end]
    # Compared as text, since the order of keys counts.
    if _plain(json.loads(spelling)) == _plain(new):
        return spelling
    if old.children and old.kind == "object" and isinstance(new, dict) and new:
        members = {
            key.text: (key, child) for key, child in zip(old.keys, old.children, strict=True)
        }
        entries = [
            source[members[name][0].start : members[name][1].start]
            + _write(source, members[name][1], value)
            if name in members
            else _plain(name) + b": " + _plain(value)
            for name, value in new.items()
        ]
    elif old.kind == "array" and isinstance(new, list) and len(new) == len(old.children):
        entries = [_write(source, *pair) for pair in zip(old.children, new, strict=True)]
    else:
        return _plain(new)
    return _joined(source, old, entries)


def _joined(source: bytes, old: Value, entries: list[bytes]) -> bytes:
    """With the old container's brackets, commas and whitespace."""
    starts = [value.start for value in old.keys or old.children]
    opening, closing = source[old.start : starts[0]], source[old.children[-1].end : old.end]
    gaps = [
        source[child.end : start] for child, start in zip(old.children, starts[1:], strict=False)
    ]
    gaps += [gaps[-1] if gaps else b"," + (opening[1:] or b" ")] * len(entries)
    rest = (gap + entry for gap, entry in zip(gaps, entries[1:], strict=False))
    return b"".join([opening, entries[0], *rest, closing])


def _plain(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
