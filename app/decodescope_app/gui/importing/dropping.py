"""What a file that is dropped on the window is for."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH, is_gguf, read_text
from decodescope.grammar.schema import is_schema
from decodescope.grammar.sources.documents import YAML_SUFFIXES, read_document
from decodescope.grammar.sources.wrappers import tool_schemas
from decodescope.spec.pasted.fields import KNOWN_FIELDS
from decodescope.spec.pasted.reading import is_pasted
from decodescope.spec.pasted.request import is_request
from decodescope.spec.prompt_sets.columns import shows_a_prompt
from decodescope.spec.prompt_sets.reading import SUFFIXES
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
_ONLY_PROMPTS = set(SUFFIXES) - {".txt"}


def use_of(path: Path) -> Use:
    """The reader of prompts explains any file that it cannot read."""
    if path.is_dir() or is_gguf(path):
        return "model"
    if (suffix := path.suffix.lower()) in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if suffix not in (".json", *YAML_SUFFIXES):
        return "run file" if suffix not in _ONLY_PROMPTS and _holds_settings(path) else "prompts"
    with suppress(DecodescopeError, RecursionError):
        return _use_of_document(read_document(path))
    return "run file" if suffix in YAML_SUFFIXES else "prompts"


def _holds_settings(path: Path) -> bool:
    with suppress(DecodescopeError):
        return is_pasted(read_text(path, MAX_TEXT_LENGTH))
    return False


def _use_of_document(document: Any) -> Use:
    if not isinstance(document, dict):
        first = document[0] if isinstance(document, list) and document else None
        is_tool = (
            isinstance(first, dict) and not shows_a_prompt(first, None) and tool_schemas(first)
        )
        return "tools" if is_tool else "prompts"
    if _is_one_request(document):
        return "run file"
    is_row = "messages" in document or "body" in document
    if not is_row and not is_schema(document) and any(map(_is_setting, document)):
        is_table = isinstance(document.get("prompt"), dict | list)
        return "prompts" if is_table else "run file"
    if is_row or document.keys() & {"data", "rows"} or shows_a_prompt(document, None):
        return "prompts"
    return "grammar"


def _is_one_request(document: dict[str, Any]) -> bool:
    """And not a table by its columns, a row of a data set, or a grammar in its wrapper."""
    has_settings = any(key in KNOWN_FIELDS or key in ("model", "options") for key in document)
    is_table = any(isinstance(document.get(key), dict | list) for key in ("prompt", "temperature"))
    return has_settings and not is_table and is_request(document) and not is_schema(document)


def _is_setting(key: str) -> bool:
    return key in FIELDS or key == "speculative_config" or is_tensorrt_key(key)
