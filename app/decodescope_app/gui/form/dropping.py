"""What a file that is dropped on the window is for."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Literal

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH, read_text
from decodescope.spec.run_spec import RunSpec

Use = Literal["session", "model", "grammar", "run file", "prompts"]
_BY_SUFFIX: dict[str, Use] = {
    ".h5": "session",
    ".gguf": "model",
    ".gbnf": "grammar",
    ".lark": "grammar",
    ".regex": "grammar",
    ".yaml": "run file",
    ".yml": "run file",
}


def use_of(path: Path) -> Use:
    """The reader of prompts explains any file that it cannot read."""
    if path.is_dir():
        return "model"
    if (suffix := path.suffix.lower()) != ".json":
        return _BY_SUFFIX.get(suffix, "prompts")
    with suppress(DecodescopeError, ValueError, RecursionError):
        content = json.loads(read_text(path, MAX_TEXT_LENGTH))
        if isinstance(content, dict) and not {"data", "rows"} & set(content):
            is_settings = set(content) & {*RunSpec.model_fields, "speculative_config"}
            return "run file" if is_settings else "grammar"
    return "prompts"
