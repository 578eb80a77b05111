"""What a file that is dropped on the window is for."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from decodescope.errors import DecodescopeError
from decodescope.files import is_gguf
from decodescope.grammar.documents import YAML_SUFFIXES, read_document
from decodescope.grammar.schema import is_schema
from decodescope.grammar.wrappers import tool_schemas
from decodescope.spec.prompt_sets.columns import shows_a_prompt
from decodescope.spec.settings import FIELDS
from decodescope.stacks.tensorrt import is_tensorrt_key

Use = Literal["session", "model", "grammar", "run file", "prompts", "tools"]
_BY_SUFFIX: dict[str, Use] = {
    ".h5": "session",
    ".gguf": "model",
    ".gbnf": "grammar",
    ".lark": "grammar",
    ".regex": "grammar",
    ".py": "grammar",
}


def use_of(path: Path) -> Use:
    """The reader of prompts explains any file that it cannot read."""
    if path.is_dir() or is_gguf(path):
        return "model"
    if (suffix := path.suffix.lower()) not in (".json", *YAML_SUFFIXES):
        return _BY_SUFFIX.get(suffix, "prompts")
    with suppress(DecodescopeError, RecursionError):
        return _use_of_document(read_document(path))
    return "run file" if suffix in YAML_SUFFIXES else "prompts"


def _use_of_document(document: Any) -> Use:
    if not isinstance(document, dict):
        first = document[0] if isinstance(document, list) and document else None
        is_tool = (
            isinstance(first, dict) and not shows_a_prompt(first, None) and tool_schemas(first)
        )
        return "tools" if is_tool else "prompts"
    is_request = "messages" in document or "body" in document
    if not is_request and not is_schema(document) and any(map(_is_setting, document)):
        is_table = isinstance(document.get("prompt"), dict | list)
        return "prompts" if is_table else "run file"
    if is_request or document.keys() & {"data", "rows"} or shows_a_prompt(document, None):
        return "prompts"
    return "grammar"


def _is_setting(key: str) -> bool:
    return key in FIELDS or key == "speculative_config" or is_tensorrt_key(key)
