"""Reads a run file."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH, read_text
from decodescope.grammar.formats import read_grammar
from decodescope.spec.settings import GROUPS, flattened, nested
from decodescope.spec.tensorrt import with_speculation


def read_run_file(path: Path) -> dict[str, Any]:
    """The settings in a YAML or JSON run file. Files that it names are those beside it."""
    settings = with_speculation(_parse(path))
    for group in set(GROUPS) - {"limits"}:
        if not isinstance(settings.get(group) or {}, dict):
            raise DecodescopeError(f"In {path}, `{group}` should hold named settings.")
    flat = flattened(settings)
    # Run files get passed around, so one cannot opt in for its reader.
    flat = {key: value for key, value in flat.items() if not key.endswith("trust_remote_code")}
    if isinstance(flat.get("prompts"), str):
        flat["prompts"] = path.parent / Path(flat["prompts"]).expanduser()
    if "grammar.file" in flat:
        if "grammar.text" in flat:
            raise DecodescopeError(f"In {path}, the grammar has both a file and a text. Keep one.")
        file = path.parent / Path(str(flat.pop("grammar.file"))).expanduser()
        flat |= flattened({"grammar": read_grammar(file, flat.get("grammar.format"))})
    for key in ("model", "speculation.draft"):
        if isinstance(name := flat.get(key), str) and _is_beside(path, name):
            flat[key] = os.path.normpath((path.parent / name).absolute())
    return nested(flat)


def _is_beside(run_file: Path, model: str) -> bool:
    """Otherwise it is a drafter's name, a hub id, or a path on the engine's host."""
    if model.lower() in ("", "ngram", "mtp", "none"):
        return False
    # Path.exists raises on a name that is too long.
    return os.path.exists(run_file.parent / model)  # noqa: PTH110


def _parse(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_TEXT_LENGTH)
    try:
        if path.suffix.lower() == ".json":
            settings = json.loads(text, object_pairs_hook=_without_repeats)
        else:
            settings = yaml.load(text, _Loader)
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
    return settings


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON and YAML libraries keep the last value of a repeated key, and lose the others."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key} is given twice. Keep one.")
        mapping[key] = value
    return mapping


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _without_repeats([(str(key.value), None) for key, _ in node.value if key.value != "<<"])
        return node


def _length_in_full(value: Any, known: dict[int, int]) -> int:
    """A few lines of YAML aliases can stand for gigabytes."""
    if not isinstance(value, dict | list | tuple):
        return len(value) if isinstance(value, str | bytes) else 1
    if id(value) not in known:
        parts = value.values() if isinstance(value, dict) else value
        known[id(value)] = 1 + sum(_length_in_full(part, known) for part in parts)
    return known[id(value)]
