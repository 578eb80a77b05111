"""Which parts of a schema apply to each value of an output."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice, product
from typing import Any, TypeAlias

from decodescope.formatting import visible
from decodescope.grammar.patches.outline import Value
from decodescope.grammar.patches.schema_text import rewritten
from decodescope.grammar.schema import json_pointer, pointed_at

Part: TypeAlias = dict[str, Any]
_MAX_ALTERNATIVES = 64


class Schema:
    """A parsed schema. A patch changes its parts in place, and then takes `patched_text`."""

    def __init__(self, text: str) -> None:
        self._text, self.root = text, json.loads(text)
        self._alternatives: dict[int, list[list[Part]]] = {}

    def patched_text(self) -> str:
        return rewritten(self._text, self.root)

    def pointer(self, part: Part) -> str:
        """Where it is written in the schema."""
        return visible(json_pointer(self._steps[id(part)]))

    @cached_property
    def _steps(self) -> dict[int, list[str | int]]:
        steps_to, unread = {}, [(list[str | int](), self.root)]
        while unread:
            steps, node = unread.pop()
            if isinstance(node, dict | list):
                steps_to[id(node)] = steps
                entries = node.items() if isinstance(node, dict) else enumerate(node)
                unread += [([*steps, key], inner) for key, inner in entries]
        return steps_to

    def alternatives(self, part: Any) -> list[list[Part]]:
        """Each way to satisfy it, as the parts that then all apply to the one value."""
        if not isinstance(part, dict):
            return [[]]
        if id(part) not in self._alternatives:
            # A reference that leads back here adds nothing.
            self._alternatives[id(part)] = [[]]
            choices = [self.alternatives(inner) for inner in _listed(part.get("allOf"))]
            if isinstance(reference := part.get("$ref"), str) and reference.startswith("#"):
                choices.append(self.alternatives(pointed_at(self.root, reference[1:])))
            for keyword in ("anyOf", "oneOf"):
                if branches := _listed(part.get(keyword)):
                    choices.append(
                        [way for branch in branches for way in self.alternatives(branch)]
                    )
            self._alternatives[id(part)] = [
                [part, *(inner for way in ways for inner in way)]
                for ways in islice(product(*choices), _MAX_ALTERNATIVES)
            ]
        return self._alternatives[id(part)]

    def match(self, output: Value) -> Iterator[tuple[Value, list[Part]]]:
        """Each of its values with the parts that apply, containers before what they hold."""
        return self._match(output, [self.root])

    def _match(self, value: Value, given: list[Any]) -> Iterator[tuple[Value, list[Part]]]:
        parts = [part for one in given for part in _best_fit(self.alternatives(one), value)]
        yield value, parts
        for index, child in enumerate(value.children):
            if value.kind == "object":
                inner = [_of_key(part, value.keys[index].text) for part in parts]
            else:
                inner = [_of_item(part, index) for part in parts]
            yield from self._match(child, inner)


def properties_of(part: Part) -> dict[str, Any]:
    return declared if isinstance(declared := part.get("properties"), dict) else {}


def required_of(part: Part) -> list[Any]:
    return _listed(part.get("required"))


def types_of(part: Part) -> list[Any]:
    return [part["type"]] if isinstance(part.get("type"), str) else _listed(part.get("type"))


def tightest(parts: list[Part], keyword: str) -> Part | None:
    """The one with the lowest value of an upper bound, such as maxLength."""
    bounded = (part for part in parts if type(part.get(keyword)) in (int, float))
    return min(bounded, key=lambda part: part[keyword], default=None)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _of_key(part: Part, key: str) -> Any:
    if key in properties_of(part):
        return part["properties"][key]
    with suppress(re.error, AttributeError):
        for pattern, inner in part.get("patternProperties", {}).items():
            if re.search(pattern, key):
                return inner
    return part.get("additionalProperties")


def _of_item(part: Part, index: int) -> Any:
    leading = _listed(part.get("prefixItems")) or _listed(part.get("items"))
    return leading[index] if index < len(leading) else part.get("items")


def _best_fit(ways: list[list[Part]], value: Value) -> list[Part]:
    return ways[0] if len(ways) == 1 else min(ways, key=lambda way: _misfit(way, value))


def _misfit(parts: list[Part], value: Value) -> tuple[bool, int, int]:
    """Ranks the branches of a union for a value, which a validator cannot if it was cut off."""
    names = {"number", "integer"} if value.kind == "number" else {value.kind}
    has_other_type = any(
        types_of(part) and names.isdisjoint(map(str, types_of(part))) for part in parts
    )
    declared = {key: inner for part in parts for key, inner in properties_of(part).items()}
    other_constants = sum(_bars(part, value) for part in parts) + sum(
        _bars(declared.get(key.text), child)
        for key, child in zip(value.keys, value.children, strict=False)
    )
    return has_other_type, other_constants, sum(key.text not in declared for key in value.keys)


def _bars(part: Any, value: Value) -> bool:
    """Whether it lists its values, and this string is none of them."""
    if not isinstance(part, dict) or value.kind != "string" or not value.is_finished:
        return False
    allowed = [part["const"]] if "const" in part else _listed(part.get("enum"))
    return bool(allowed) and value.text not in allowed
