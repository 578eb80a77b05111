"""Reads a grammar from a file, or from pasted text, in the forms that people keep it in."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from decodescope.errors import DecodescopeError, GrammarError
from decodescope.files import MAX_TEXT_LENGTH, read_text
from decodescope.formatting import listed
from decodescope.grammar.formats import GRAMMAR_FORMATS, JSON_FORMATS
from decodescope.grammar.schema import make_bounds_numeric, subschemas
from decodescope.grammar.sources.documents import YAML_SUFFIXES, read_document, without_repeats
from decodescope.grammar.sources.pydantic_class import class_schema
from decodescope.grammar.sources.references import part_of, with_references
from decodescope.grammar.sources.wrappers import Unwrapped, named_schemas, tool_schemas, unwrap

GRAMMAR_SUFFIXES = (".json", ".gbnf", ".lark", ".regex", *YAML_SUFFIXES, ".py")
_WITH_NAME = re.compile(r"(.*\.(?:py|json|ya?ml)):([^/\\]*)", re.IGNORECASE | re.DOTALL)


def read_grammar(path: Path, grammar_format: str | None = None) -> dict[str, str]:
    """The `format` and `text` settings of FILE, or of FILE:NAME. Its suffix tells the format.

    What is no schema comes back as it is, for the check of its syntax to refuse.
    """
    path, name = _split(path)
    suffix = path.suffix.lower()
    if suffix == ".py":
        return Unwrapped("json", class_schema(path, name)).settings
    grammar_format = grammar_format or ("json" if suffix in YAML_SUFFIXES else suffix[1:])
    if grammar_format not in list(GRAMMAR_FORMATS):
        raise DecodescopeError(
            f"Cannot tell what kind of grammar {path} is. Name it .json, .yaml, .gbnf, .lark "
            "or .regex."
        )
    if suffix in YAML_SUFFIXES and grammar_format in JSON_FORMATS:
        text = Unwrapped("json", read_document(path)).settings["text"]
    else:
        text = read_text(path, MAX_TEXT_LENGTH)
        if grammar_format in JSON_FORMATS:
            _refuse_repeats(text, path)
    if name:
        return Unwrapped("json", _named(path, name)).settings
    return plain_grammar(grammar_format, without_blank_end(grammar_format, text), path)


def plain_grammar(grammar_format: str, text: str, file: Path | None = None) -> dict[str, str]:
    """Without any wrapper. A schema that needs no change keeps its text."""
    with suppress(ValueError, RecursionError):
        if grammar_format == "json" and (inner := unwrap(document := json.loads(text))):
            if file and inner.format == "json" and "$ref" in text:
                inner = inner._replace(content=with_references(inner.content, file))
            if inner.content != document:
                return inner.settings
            grammar_format = inner.format
    return {"format": grammar_format, "text": text}


def without_blank_end(grammar_format: str, text: str) -> str:
    """An editor's last line breaks are no part of a regex, which has an escape for one."""
    return re.sub(r"\n\s*\Z", "", text) if grammar_format == "regex" else text


def names_a_class(path: Path) -> bool:
    return _split(path)[0].suffix.lower() == ".py"


def schemas_to_choose(text: str) -> list[str]:
    """The names of those in a document that is no schema itself."""
    with suppress(ValueError, RecursionError):
        if not unwrap(document := json.loads(text)):
            return [*named_schemas(document), *tool_schemas(document)]
    return []


def _refuse_repeats(text: str, path: Path) -> None:
    """Other errors are left to the check of the syntax."""
    try:
        with suppress(json.JSONDecodeError, RecursionError):
            json.loads(text, object_pairs_hook=without_repeats)
    except ValueError as error:
        raise GrammarError(f"{path} has a syntax error: {error}") from error


def _split(path: Path) -> tuple[Path, str]:
    match = _WITH_NAME.fullmatch(str(path))
    return (Path(match[1]), match[2]) if match else (path, "")


def _named(path: Path, name: str) -> Any:
    document = read_document(path)
    pointers, tools = named_schemas(document), tool_schemas(document)
    if name in pointers:
        schema = part_of(path, pointers[name])
        return _from_openapi(schema) if document.keys() & {"openapi", "swagger"} else schema
    if name in tools:
        return with_references(tools[name], path)
    raise GrammarError(f"{path} has no schema named {name}. It has: {listed([*pointers, *tools])}.")


def _from_openapi(schema: Any) -> Any:
    """OpenAPI 3.0 has its own ways to allow null and to exclude a bound."""
    make_bounds_numeric(schema)
    for part in [part for part in subschemas(schema) if part.get("nullable") is True]:
        del part["nullable"]
        if part.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            # References lead to $defs, so it must stay where it is.
            inner = {key: part.pop(key) for key in list(part) if key != "$defs"}
            part["anyOf"] = [inner, {"type": "null"}]
        elif isinstance(part.get("type"), str):
            part["type"] = [part["type"], "null"]
    return schema
