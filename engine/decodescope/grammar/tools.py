"""Tool definitions, in the one form that chat templates take."""

from pathlib import Path
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.grammar.documents import read_document
from decodescope.grammar.wrappers import TOOL_SCHEMA_KEYS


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
