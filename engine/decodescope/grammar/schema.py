"""What a JSON Schema is, and whether it constrains anything."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from decodescope.errors import GrammarError

ALLOWS_ANY_JSON = (
    "constrains nothing, so any JSON passes. Give it a type; or, if it only holds definitions, "
    "choose one as FILE:NAME."
)
DEFINITIONS = ("$defs", "definitions")
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_FORMATS = re.compile(r"date(-time)?|time|duration|(idn-)?(email|hostname)|ipv[46]|uuid|[ui]ri.*")
# The keywords that hold schemas: by name, or else one or a list of them.
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_APPLICATORS = (
    *_BY_NAME,
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "propertyNames", "contains"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
    *("additionalProperties", "unevaluatedProperties"),
)
_BOUNDS = re.compile(r"(min|max)(imum|Length|Items|Properties)|exclusiveM(in|ax)imum|multipleOf")
_ASSERTIONS = ("type", "const", "enum", "required", "pattern", "format", "uniqueItems")
_ANNOTATIONS = (
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
)
# What these hold is data, even where it looks like a schema.
_DATA = ("const", "enum", "default", "examples", "example")


def parse_schema(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise GrammarError(
            f"The schema has a syntax error at line {error.lineno}, column {error.colno}: "
            f"{error.msg}. It must be plain JSON."
        ) from error


def is_schema(document: Any) -> bool:
    """By the standard any object is one, so a data file would pass as a schema that allows all."""
    if not isinstance(document, dict):
        return isinstance(document, bool)
    if "type" in document:
        return _is_assertion("type", document["type"])
    # Under that key, requests have their schemas.
    is_request = isinstance(document.get("format"), dict)
    return (all(map(_is_keyword, document)) and not is_request) or constrains(document)


def constrains(schema: Any) -> bool:
    return any(
        part is False or any(_is_assertion(*entry) for entry in part.items())
        for part in _reachable(schema)
    )


def outside_references(schema: Any) -> list[str]:
    """The references that an output can reach, and that lead out of this schema."""
    references = [
        reference
        for part in _reachable(schema)
        if part and isinstance(reference := part.get("$ref"), str) and reference[:1] not in "#"
    ]
    inside = embedded_names(schema) if references else ()
    return [reference for reference in references if last_name(reference) not in inside]


def embedded_names(schema: Any) -> set[str]:
    """By which references can find the parts that have an id of their own."""
    ids = (part.get("$id", part.get("id")) for part in subschemas(schema))
    return {last_name(uri) for uri in ids if isinstance(uri, str)}


def last_name(uri: str) -> str:
    return uri.partition("#")[0].rpartition("/")[2]


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Itself and every object within it, apart from data."""
    waiting = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), list):
            waiting += reversed(part)
        elif isinstance(part, dict):
            yield part
            waiting += [
                _inner(keyword, value)
                for keyword, value in reversed(part.items())
                if keyword not in _DATA
            ]


def make_bounds_numeric(schema: Any) -> None:
    """In draft 4 and OpenAPI 3.0, an exclusive bound is a switch on the plain one."""
    for part in subschemas(schema):
        for plain, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
            if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and plain in part:
                part[exclusive] = part.pop(plain)


def json_pointer(steps: Iterable[str | int]) -> str:
    """The whole is written as /, which reads better than nothing."""
    return "/" + "/".join(str(step).replace("~", "~0").replace("/", "~1") for step in steps)


def pointed_at(document: Any, fragment: str) -> Any:
    """What the part of a reference after its # stands for, or None."""
    if fragment[:1] not in "/":
        return next(
            (part for part in subschemas(document) if part.get("$anchor") == fragment), None
        )
    for step in unquote(fragment).split("/")[1:]:
        if isinstance(document, list):
            document = {str(index): item for index, item in enumerate(document)}
        if not isinstance(document, dict):
            return None
        document = document.get(step.replace("~1", "/").replace("~0", "~"))
    return document


def _reachable(schema: Any) -> Iterator[Any]:
    """The objects, and each `false`, that can apply to some part of an output."""
    waiting, followed = [schema], set()
    while waiting:
        if (part := waiting.pop()) is False:
            yield part
        if not isinstance(part, dict):
            continue
        yield part
        for keyword in part.keys() & _APPLICATORS:
            inner = _inner(keyword, part[keyword])
            waiting += inner if isinstance(inner, list) else [inner]
        reference = part.get("$ref")
        if isinstance(reference, str) and reference[:1] == "#" and reference not in followed:
            followed.add(reference)
            target = pointed_at(schema, reference[1:])
            # One that is not found here is left for the engine to find, or to refuse.
            waiting.append(False if target is None else target)


def _inner(keyword: str, value: Any) -> Any:
    is_by_name = keyword in (*_BY_NAME, *DEFINITIONS) and isinstance(value, dict)
    return list(value.values()) if is_by_name else value


def _is_keyword(name: str) -> bool:
    known = (*_APPLICATORS, *_ASSERTIONS, *_ANNOTATIONS, *DEFINITIONS)
    return name in known or name.startswith(("$", "x-"))


def _is_assertion(keyword: str, value: Any) -> bool:
    """A data file can have such a key too, but seldom with a value of the right kind."""
    match keyword:
        case "type":
            return all(name in _TYPES for name in (value if isinstance(value, list) else [value]))
        case "enum" | "oneOf":
            return isinstance(value, list)
        case "required":
            return isinstance(value, list) and bool(value)
        case "pattern" | "$dynamicRef":
            return isinstance(value, str)
        case "$ref":
            return isinstance(value, str) and value[:1] not in "#"
        case "format":
            return bool(_FORMATS.fullmatch(str(value)))
        case "uniqueItems":
            return value is True
        case "dependencies":
            return isinstance(value, dict) and any(
                isinstance(member, list) for member in value.values()
            )
        case "not" | "contains" | "dependentRequired":
            return isinstance(value, dict | bool)
    return keyword == "const" or (bool(_BOUNDS.fullmatch(keyword)) and type(value) in (int, float))


def allows_any_json(grammar_format: str, text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return (
            grammar_format == "json"
            and is_schema(schema := json.loads(text))
            and not constrains(schema)
        )
    return False
