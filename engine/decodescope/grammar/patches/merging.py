"""Applies several patches of one schema together."""

import json
from collections.abc import Sequence
from typing import Any

from decodescope.grammar.patches.schema_text import rewritten


def merged(text: str, patched_texts: Sequence[str]) -> str:
    """Each is `text` with a change of its own. Where two change one value, the first counts."""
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
