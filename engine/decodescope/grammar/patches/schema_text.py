"""Writes changes to a schema in the user's own layout, so that a diff shows only them."""

import json
from collections.abc import Sequence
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


def merged(text: str, patched_texts: Sequence[str]) -> str:
    """Applies several patches of `text` together. Where two change one value, the first counts."""
    original = schema = json.loads(text)
    for patched in reversed(patched_texts):
        schema = _with_change(schema, original, json.loads(patched))
    return rewritten(text, schema)


def _with_change(current: Any, old: Any, new: Any) -> Any:
    # Compared as text, since the order of keys counts.
    if json.dumps(old) == json.dumps(new):
        return current
    sides = current, old, new
    if all(isinstance(side, list) and len(side) == len(old) for side in (old, current, new)):
        return list(map(_with_change, *sides))
    if not all(isinstance(side, dict) for side in sides):
        return new
    is_reordered = [key for key in new if key in old] != [key for key in old if key in new]
    order = new | current if is_reordered else current | new
    return {
        key: _with_change(current.get(key), old[key], new[key])
        if key in old
        else new.get(key, current.get(key))
        for key in order
        # One that either side has removed stays so.
        if key not in old or (key in new and key in current)
    }
