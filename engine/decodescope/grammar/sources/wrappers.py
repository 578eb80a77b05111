"""Finds the grammar in what other tools wrap around it: a request, a tool, an API's description."""

import json
import re
from typing import Any, NamedTuple

from decodescope.errors import GrammarError
from decodescope.grammar.formats import JSON_FORMATS, GrammarFormat
from decodescope.grammar.schema import DEFINITIONS, constrains, is_schema
from decodescope.grammar.structural_tags import is_structural_tag

_ANY_OBJECT = {"type": "object"}
# The keys under which a schema, or another wrapper, may be.
SCHEMA_KEYS = (
    *("response_format", "json_schema", "schema", "format", "output_format", "output_config"),
    *("guided_json", "structured_outputs", "structural_tag", "text"),
)
_INNER_KEYS = ("json", "body", "params", "extra_body", "sampling_params")
TOOL_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
GRAMMAR_KEYS = ("grammar", "guided_grammar", "ebnf", "guided_regex", "guided_choice")


class Unwrapped(NamedTuple):
    format: GrammarFormat
    # A schema or a structural tag, or the text of another kind of grammar.
    content: Any

    @property
    def settings(self) -> dict[str, str]:
        is_json = self.format in JSON_FORMATS
        text = json.dumps(self.content, indent=2, ensure_ascii=False) if is_json else self.content
        return {"format": self.format, "text": text}


def unwrap(document: Any) -> Unwrapped | None:
    """None if it holds no grammar, or several to choose from."""
    if is_structural_tag(document):
        return Unwrapped("structural_tag", {"type": "structural_tag"} | document)
    if is_schema(document):
        return Unwrapped("json", document)
    if not isinstance(document, dict | list):
        return None
    if isinstance(document, dict):
        if document.get("type") == "json_object":
            return unwrap(document.get("schema") or _ANY_OBJECT)
        keys = (*SCHEMA_KEYS, *GRAMMAR_KEYS, "regex", "choice", *_INNER_KEYS)
        if inner := only_grammar({key: grammar_under(key, document.get(key)) for key in keys}):
            return inner
        if document.get("response_format") not in (None, {"type": "text"}):
            return None
    tools = tool_schemas(document)
    if isinstance(document, dict):
        choice = document.get("tool_choice") or document.get("function_call")
        if choice in ("none", {"type": "none"}):
            return None
        if chosen := chosen_tool(choice):
            return Unwrapped("json", tools[chosen]) if chosen in tools else None
    return Unwrapped("json", *tools.values()) if len(tools) == 1 else None


def only_grammar(by_key: dict[str, Unwrapped | None]) -> Unwrapped | None:
    held = {key: grammar for key, grammar in by_key.items() if grammar}
    first = next(iter(held.values()), None)
    if any(other != first for other in held.values()):
        raise GrammarError(f"There is a grammar in each of {' and '.join(held)}. Keep one.")
    return first


def grammar_under(key: str, value: Any) -> Unwrapped | None:
    """What one field of a request asks for."""
    if key in ("choice", "guided_choice") and isinstance(value, list) and value:
        escaped = (re.sub(r"[\\.^$*+?()[\]{}|]", r"\\\g<0>", str(choice)) for choice in value)
        return Unwrapped("regex", "|".join(escaped))
    if not isinstance(value, str):
        inner = unwrap(value) if isinstance(value, dict) else None
        # Under a vaguer name, what constrains nothing is more likely data than a schema.
        is_vague = inner and inner.format == "json" and not constrains(inner.content)
        return None if is_vague and not key.endswith(("schema", "json", "_format")) else inner
    if key in ("regex", "guided_regex"):
        return Unwrapped("regex", value) if value else None
    if key in GRAMMAR_KEYS:
        if "::=" in value:
            return Unwrapped("gbnf", value)
        return (
            Unwrapped("lark", value) if re.search(r"^\W*start\s*:", value, re.MULTILINE) else None
        )
    if (key, value) == ("format", "json"):
        return Unwrapped("json", _ANY_OBJECT)
    try:
        return grammar_under(key, json.loads(value)) if value.lstrip()[:1] == "{" else None
    except ValueError:
        return None


def named_schemas(document: Any) -> dict[str, str]:
    """The schemas in OpenAPI, or in a file of definitions, each with its JSON pointer."""
    if not isinstance(document, dict):
        return {}
    components = document.get("components")
    holders = {key: document.get(key) for key in DEFINITIONS}
    holders["components/schemas"] = isinstance(components, dict) and components.get("schemas")
    return {
        name: f"/{place}/{name.replace('~', '~0').replace('/', '~1')}"
        for place, holder in holders.items()
        if isinstance(holder, dict)
        for name in holder
    }


def tool_schemas(document: Any) -> dict[str, Any]:
    """The schema of each tool's arguments, by the tool's name."""
    if isinstance(document, dict):
        for key in ("body", "params", "result", "tools", "functions", "function"):
            if key in document:
                return tool_schemas(document[key])
        schemas = (document[key] for key in TOOL_SCHEMA_KEYS if is_schema(document.get(key)))
        return {str(document.get("name", "")): schema for schema in schemas}
    listed = document if isinstance(document, list) else ()
    return {name: schema for tool in listed for name, schema in tool_schemas(tool).items()}


def chosen_tool(choice: Any) -> str | None:
    """The name in a request's tool choice, in OpenAI's or Anthropic's form."""
    function = choice.get("function", choice) if isinstance(choice, dict) else None
    return str(function["name"]) if isinstance(function, dict) and "name" in function else None
