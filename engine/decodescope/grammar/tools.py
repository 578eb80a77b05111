"""Tool definitions, in the one form that chat templates take, and the grammar of their calls."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.grammar.sources.documents import read_document
from decodescope.grammar.sources.wrappers import TOOL_SCHEMA_KEYS
from decodescope.grammar.structural_tags import StructuralTags, Tag

# The tool choices that name no tool.
AUTO, REQUIRED = "auto", "required"
_MARKER = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_MORE_KEYS = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref", "if"}


class CallFormat(NamedTuple):
    """The text that a model writes around a tool's name and its arguments."""

    before_name: str
    before_arguments: str
    end: str


def read_tools(path: Path) -> list[Any]:
    """A list of tools, a single one, or a request or an MCP server's answer that holds some."""
    document = read_document(path)
    for key in ("body", "result", "tools", "functions"):
        document = document.get(key, document) if isinstance(document, dict) else document
    if not document:
        raise DecodescopeError(f"{path} holds no tools.")
    try:
        return list(map(as_openai_tool, document if isinstance(document, list) else [document]))
    except ValueError as error:
        raise DecodescopeError(f"{path} is not a file of tools: each {error}.") from error


def as_openai_tool(tool: Any) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("should be an object with a name, and a schema of its parameters")
    if function is not tool:
        return {"type": "function"} | dict(tool)
    if not function.keys() & {"description", *TOOL_SCHEMA_KEYS} and function.keys() - {
        "name",
        "type",
    }:
        raise ValueError("should have a description, or a schema of its parameters")
    renamed = {
        "parameters" if key in TOOL_SCHEMA_KEYS else key: value
        for key, value in function.items()
        if key not in ("type", "cache_control")
    }
    return {"type": "function", "function": renamed}


def tool_names(tools: Sequence[dict[str, Any]]) -> list[str]:
    return [tool["function"]["name"] for tool in tools]


def call_tags(tools: Sequence[dict[str, Any]], choice: str, written: CallFormat) -> StructuralTags:
    is_named = choice not in (AUTO, REQUIRED)
    tags = [
        Tag(written.before_name + name + written.before_arguments, _arguments(tool), written.end)
        for name, tool in zip(tool_names(tools), tools, strict=True)
        if name == choice or not is_named
    ]
    # Where a marker such as <tool_call> opens a call, all that follows it is held.
    marker = _MARKER.match(written.before_name)
    trigger = marker[0] if marker else written.before_name
    return StructuralTags(tags, [trigger], at_least_one=choice != AUTO, stop_after_first=is_named)


def _arguments(tool: dict[str, Any]) -> Any:
    """A function takes no argument that it does not declare, unless its schema says so."""
    schema = tool["function"].get("parameters") or {"properties": {}}
    if not isinstance(schema, dict):
        return schema
    is_closed = "properties" in schema and _MORE_KEYS.isdisjoint(schema)
    return {"type": "object"} | schema | ({"additionalProperties": False} if is_closed else {})
