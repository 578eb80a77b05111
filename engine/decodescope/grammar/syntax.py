"""The checks of a grammar that need no engine, and so no wait."""

import json
import re
from itertools import accumulate
from typing import Any

from decodescope.errors import GrammarError
from decodescope.formatting import excerpt, listed
from decodescope.grammar.formats import JSON_FORMATS, GrammarFormat
from decodescope.grammar.gbnf.parser import parse_gbnf
from decodescope.grammar.gbnf.rules import prune
from decodescope.grammar.schema import is_schema, outside_references, parse_schema
from decodescope.grammar.sources.reading import schemas_to_choose
from decodescope.grammar.structural_tags import parse_structural_tags

MAX_NESTING = 120
_WRAPPERS = ("response_format", "json_schema", "schema", "function", "parameters", "input_schema")
# What may hold a bracket that opens nothing: strings, classes of characters, escapes and comments.
_STRING, _CLASS = r'"(?:[^"\\\n]|\\.)*+"', r"\[(?:[^\]\\\n]|\\.)*+\]"
_LITERALS = {
    "json": _STRING,
    "structural_tag": _STRING,
    "gbnf": rf"{_STRING}|{_CLASS}|<[^>\n]*+>|#.*",
    "lark": rf"{_STRING}|{_CLASS}|\\.|//.*",
    "regex": rf"{_CLASS}|\\.",
}


def check_syntax(grammar_format: GrammarFormat, text: str) -> None:
    if not (text if grammar_format == "regex" else text.strip()):
        raise GrammarError("The grammar is empty. Write one, or run without a grammar.")
    if _nesting(grammar_format, text) > MAX_NESTING:
        raise GrammarError(
            f"The grammar is nested over the limit of {MAX_NESTING} levels. Flatten it."
        )
    try:
        if grammar_format == "json":
            _check_schema(text)
        elif grammar_format == "structural_tag":
            for tag in parse_structural_tags(text).tags:
                _check_schema(json.dumps(tag.schema))
        elif grammar_format == "gbnf":
            prune(parse_gbnf(text))
    except RecursionError as error:
        raise GrammarError("The grammar is nested too deeply. Flatten it.") from error


def _check_schema(text: str) -> None:
    if not is_schema(schema := parse_schema(text)):
        raise GrammarError(_why_no_schema(schema, schemas_to_choose(text)))
    if references := outside_references(schema):
        raise GrammarError(
            f"The schema refers to {excerpt(references[0], 200)}, which is not part of it. "
            "Nothing is fetched. "
            "Put that schema under $defs; or, for a schema in a file of its own, save it "
            "beside that file."
        )


def _why_no_schema(document: Any, names: list[str]) -> str:
    while isinstance(document, dict) and (inner := [key for key in _WRAPPERS if key in document]):
        document = document[inner[0]]
    keys = list(document) if isinstance(document, dict) else []
    is_openapi = "openapi" in keys or "swagger" in keys
    verdict = (
        "This is an OpenAPI document, not a JSON Schema"
        if is_openapi
        else "This is not a JSON Schema"
    )
    if names:
        return f"{verdict}. It holds these schemas: {listed(names)}. Choose one as FILE:NAME."
    if "type" in keys:
        return f"{verdict}: JSON has no type {excerpt(json.dumps(document['type']), 60)}."
    cause = f": none of its keys ({listed(keys, 8)}) constrains a value" if keys else ""
    return f'{verdict}{cause}. A schema is an object such as {{"type": "string"}}.'


def _nesting(grammar_format: GrammarFormat, text: str) -> int:
    """The engines recurse over it, and some would overflow their stack."""
    opening, closing = ("[{", "]}") if grammar_format in JSON_FORMATS else ("(", ")")
    bare = re.sub(_LITERALS[grammar_format], "", text)
    return max(
        accumulate((character in opening) - (character in closing) for character in bare), default=0
    )
