"""Puts a change of a schema into the words of the pydantic classes that it was made from."""

import json
from collections.abc import Iterator
from typing import Any

from decodescope.grammar.patches.parts import Part, properties_of, required_of, types_of

# The argument of `Field` that gives each keyword.
_ARGUMENTS = {
    **dict.fromkeys(("maxLength", "maxItems", "maxProperties"), "max_length"),
    **dict.fromkeys(("minLength", "minItems", "minProperties"), "min_length"),
    "minimum": "ge",
    "maximum": "le",
    "exclusiveMinimum": "gt",
    "exclusiveMaximum": "lt",
    "multipleOf": "multiple_of",
    "pattern": "pattern",
}
_TYPES = {"string": "str", "integer": "int", "number": "float", "array": "list", "object": "dict"}
_CLOSING = 'add `model_config = ConfigDict(extra="forbid")`'


def class_edits(before: str, after: str) -> dict[str, str]:
    """By class or by field. Empty if the schema is not of a class, or no edit gives the change."""
    old_root, new_root = json.loads(before), json.loads(after)
    old_classes, new_classes = _classes(old_root), _classes(new_root)
    # Such as a RootModel or an alias of a type. A list of edits without those would mislead.
    if not old_classes or _other_types(old_root) != _other_types(new_root):
        return {}
    edits: dict[str, list[str]] = {}
    try:
        for name, old in old_classes.items():
            fields, new = properties_of(old), new_classes[name]
            edits[name] = list(_of_a_class(old, new))
            for field, part in fields.items():
                edits[f"{name}.{field}"] = list(_of_a_field(part, new["properties"][field]))
    except (LookupError, ValueError, TypeError, AttributeError):
        return {}
    return {place: "; and ".join(steps) for place, steps in edits.items() if steps}


def _classes(root: Any) -> dict[str, Part]:
    """pydantic titles each class, and each field that is not a reference."""
    if not isinstance(root, dict) or not isinstance(defined := root.get("$defs", {}), dict):
        return {}
    objects = [part for part in (root, *defined.values()) if isinstance(part, dict)]
    objects = [part for part in objects if properties_of(part)]
    fields = (field for part in objects for field in properties_of(part).values())
    is_titled = all("title" in part for part in objects) and all(
        isinstance(field, dict) and ("title" in field or '"$ref"' in json.dumps(field))
        for field in fields
    )
    return {str(part["title"]): part for part in objects} if is_titled else {}


def _other_types(root: Any) -> list[Any]:
    if not isinstance(root, dict):
        return [root]
    parts = (root | {"$defs": None}, *dict(root.get("$defs") or {}).values())
    return [part for part in parts if not (isinstance(part, dict) and properties_of(part))]


def _of_a_class(old: Part, new: Part) -> Iterator[str]:
    is_closed = new.get("additionalProperties") is False
    if _frame_of(old, is_closed) != _frame_of(new, is_closed):
        raise LookupError
    if is_closed and old.get("additionalProperties") is not False:
        yield _CLOSING
    if list(properties_of(old)) != list(properties_of(new)):
        yield f"put its fields in the order {', '.join(properties_of(new))}"


def _frame_of(part: Part, is_closed: bool) -> Part:
    """What no patch changes of a class."""
    frame = part | {"$defs": None, "properties": set(properties_of(part))}
    frame["required"] = set(map(str, required_of(part)))
    return frame | ({"additionalProperties": False} if is_closed else {})


def _of_a_field(old: Part, new: Part, within: str = "") -> Iterator[str]:
    """`within` names the inner type that these parts describe, such as "each item"."""
    changed = [keyword for keyword in old | new if old.get(keyword) != new.get(keyword)]
    given = [keyword for keyword in changed if keyword in _ARGUMENTS and keyword in new]
    if arguments := ", ".join(f"{_ARGUMENTS[keyword]}={new[keyword]!r}" for keyword in given):
        kind = _TYPES.get(str(next(iter(types_of(new)), "")), "…")
        replaced = [f"{old[keyword]!r}" for keyword in given if keyword in old]
        edit = f"set `Field({arguments})`"
        if within:
            edit = f"make {within} `Annotated[{kind}, Field({arguments})]`"
        yield f"{edit}, in place of {', '.join(replaced)}" if replaced else edit
    for keyword in changed:
        if keyword in _ARGUMENTS:
            if keyword not in new:
                yield f"take out `{_ARGUMENTS[keyword]}`" + (f" from {within}" if within else "")
        elif keyword == "enum":
            yield f"make {within or 'it'} `Literal{new[keyword]!r}`"
        else:
            yield from _of_inner_types(keyword, old[keyword], new[keyword], within)


def _of_inner_types(keyword: str, old: Any, new: Any, within: str) -> Iterator[str]:
    of = f" of {within}" if within else ""
    if keyword in ("items", "additionalProperties") and isinstance(new, dict):
        yield from _of_a_field(old, new, f"each {'item' if keyword == 'items' else 'value'}{of}")
    elif keyword in ("anyOf", "prefixItems"):
        # A bound on an Optional reaches the one type that it holds.
        is_optional = keyword == "anyOf" and len(old) == 2 and {"type": "null"} in old
        for number, pair in enumerate(zip(old, new, strict=True), 1):
            which = f"{'alternative' if keyword == 'anyOf' else 'item'} {number}{of}"
            yield from _of_a_field(*pair, within if is_optional else which)
    else:
        raise LookupError(keyword)
