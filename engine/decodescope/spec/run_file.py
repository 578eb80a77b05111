"""Readers for the files that users bring: grammars and run files."""

import json
from pathlib import Path
from typing import Any

import yaml

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH, read_text
from decodescope.grammar.formats import read_grammar
from decodescope.spec.prompt_sets.reading import read_prompts
from decodescope.spec.tensorrt import with_speculation


def read_run_file(path: Path) -> dict[str, Any]:
    """The settings in a YAML or JSON run file. Files that it names are read from beside it."""
    text = read_text(path, MAX_TEXT_LENGTH)
    try:
        settings = json.loads(text) if path.suffix.lower() == ".json" else yaml.safe_load(text)
        length = _length_in_full(settings, {})
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise DecodescopeError(f"The run file {path} has a syntax error: {reason}") from error
    if length > MAX_TEXT_LENGTH:
        raise DecodescopeError(
            f"With its aliases written out, {path} is over the limit of "
            f"{MAX_TEXT_LENGTH:,} characters."
        )
    if not isinstance(settings, dict) or not all(isinstance(name, str) for name in settings):
        raise DecodescopeError(f"The run file {path} should hold settings such as `prompt: Hi`.")
    settings = with_speculation(settings)
    for group in ("sampling", "grammar", "fim", "speculation"):
        if settings.get(group) is None:
            settings.pop(group, None)
        elif not isinstance(settings[group], dict):
            raise DecodescopeError(f"In {path}, `{group}` should hold named settings.")
    # Run files get passed around, so one cannot opt in for its reader.
    settings.pop("trust_remote_code", None)
    column = settings.pop("prompt_column", None)
    if isinstance(settings.get("prompts"), str):
        settings["prompts"] = read_prompts(
            path.parent / settings["prompts"], column and str(column)
        )
    grammar = settings.get("grammar", {})
    if "file" in grammar:
        grammar |= read_grammar(path.parent / str(grammar.pop("file")))
    return settings


def _length_in_full(value: Any, known: dict[int, int]) -> int:
    """A few lines of YAML aliases can stand for gigabytes."""
    if not isinstance(value, dict | list | tuple):
        return len(value) if isinstance(value, str | bytes) else 1
    if id(value) not in known:
        parts = value.values() if isinstance(value, dict) else value
        known[id(value)] = 1 + sum(_length_in_full(part, known) for part in parts)
    return known[id(value)]
