"""Patches to one keyword of a schema: to drop it, or to restate it so that engines follow it."""

import json
import math
import re
from typing import NamedTuple

from decodescope.grammar.patches.parts import Part, Schema, types_of
from decodescope.grammar.schema import pointed_at, subschemas
from decodescope.grammar.validity import validate_output

_COMBINERS = ("oneOf", "anyOf", "allOf")
# Dropping one of these only widens a schema. Those that are often costly come first.
KEYWORDS = (
    *("pattern", "maxLength", "format", "minLength", "maxItems", "minItems", "enum"),
    *("patternProperties", "propertyNames", "multipleOf", "minimum", "maximum"),
    *("exclusiveMinimum", "exclusiveMaximum", "uniqueItems", "contains", "minContains"),
    *("maxContains", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
    *("dependencies", "unevaluatedProperties", "unevaluatedItems", "not", "if"),
    *_COMBINERS,
)
# What means nothing without a keyword, or would then forbid more.
_GOES_WITH = {
    "patternProperties": ("additionalProperties", "unevaluatedProperties"),
    "contains": ("minContains", "maxContains"),
    "if": ("then", "else"),
}
_NUMERIC = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_LENGTHS = ("minLength", "maxLength")
_ONE_CLASS = re.compile(r"\^(\[(?:\\.|[^\]\\])+\]|\\[dw])([*+])\$")
_MAX_LISTED, _MAX_RANGE = 200, 2000


class Keyword(NamedTuple):
    name: str
    part: Part


def keywords_of(schema: Schema) -> list[Keyword]:
    conditions = _conditions(schema.root)
    parts = [part for part in subschemas(schema.root) if id(part) not in conditions]
    return [Keyword(name, part) for name in KEYWORDS for part in parts if name in part]


def _conditions(root: Part) -> set[int]:
    """The ids of the parts that a `not` or an `if` tests. To widen one can narrow the schema."""
    waiting = [part.get(name) for part in subschemas(root) for name in ("not", "if")]
    found: set[int] = set()
    while waiting:
        for part in subschemas(waiting.pop()):
            reference = part.get("$ref")
            if id(part) not in found and isinstance(reference, str) and reference[:1] == "#":
                waiting.append(pointed_at(root, reference[1:]))
            found.add(id(part))
    return found


def drop(keyword: Keyword) -> None:
    if _keeps_its_branches(keyword):
        keyword.part["anyOf"] = keyword.part["oneOf"]
    for name in (keyword.name, *_GOES_WITH.get(keyword.name, ())):
        keyword.part.pop(name, None)


def holds_fields(keyword: Keyword) -> bool:
    """Whether to drop it would delete fields, which makes any schema cheap and mends none."""
    name, part = keyword
    if name not in _COMBINERS or _keeps_its_branches(keyword):
        return False
    return any(inner.keys() & {"properties", "$ref"} for inner in subschemas(part[name]))


def _keeps_its_branches(keyword: Keyword) -> bool:
    return keyword.name == "oneOf" and "anyOf" not in keyword.part


def drop_advice(keyword: Keyword) -> str:
    change = "With `anyOf` in its place" if _keeps_its_branches(keyword) else "Without it"
    return f"{change}, the schema accepts more values."


def restate(keyword: Keyword) -> str | None:
    """Replaces it by one that allows the same values, if there is one, and names that."""
    name, part = keyword
    if name in _NUMERIC and (values := _whole_numbers(part)):
        for other in _NUMERIC:
            part.pop(other, None)
        part["enum"] = values
        return "an `enum` of the same numbers"
    if name in _LENGTHS and (repeated := _ONE_CLASS.fullmatch(str(part.get("pattern")))):
        least = max(part.pop("minLength", 0), int(repeated[2] == "+"))
        part["pattern"] = f"^{repeated[1]}{{{least},{part.pop('maxLength', '')}}}$"
        return "a count in its `pattern`"
    return None


def _whole_numbers(part: Part) -> list[int]:
    """All that it allows, if they are few."""
    numbers = {name: bound for name, bound in part.items() if type(bound) in (int, float)}
    lows = [numbers[name] for name in ("minimum", "exclusiveMinimum") if name in numbers]
    highs = [numbers[name] for name in ("maximum", "exclusiveMaximum") if name in numbers]
    if types_of(part) != ["integer"] or not lows or not highs:
        return []
    if min(highs) - max(lows) > _MAX_RANGE:
        return []
    text = json.dumps(part)
    values = [
        number
        for number in range(math.floor(max(lows)), math.ceil(min(highs)) + 1)
        if validate_output(text, b"%d" % number).valid
    ]
    return values if len(values) <= _MAX_LISTED else []
