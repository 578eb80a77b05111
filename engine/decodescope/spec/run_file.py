"""Reads a run file."""

import os
from pathlib import Path
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.files import expand_home
from decodescope.grammar.sources.documents import YamlLoader, read_document
from decodescope.grammar.sources.reading import names_a_class, read_grammar
from decodescope.spec.prompt_sets.request_fields import UNSUPPORTED_SAMPLING, unsupported
from decodescope.spec.settings import GROUPS, flattened, nested
from decodescope.stacks.tensorrt import with_speculation


def read_run_file(path: Path) -> dict[str, Any]:
    """The settings in a YAML or JSON run file. Files that it names are those beside it."""
    settings = with_speculation(_parse(path))
    for group in set(GROUPS) - {"limits"}:
        if not isinstance(settings.get(group) or {}, dict):
            raise DecodescopeError(f"In {path}, `{group}` should hold named settings.")
    flat = flattened(settings)
    # Run files get passed around, so one cannot opt in for its reader.
    flat = {key: value for key, value in flat.items() if not key.endswith("trust_remote_code")}
    for key in flat:
        if key.removeprefix("sampling.") in UNSUPPORTED_SAMPLING:
            raise unsupported(key)
    for key in ("prompts", "tools"):
        if isinstance(flat.get(key), str):
            flat[key] = path.parent / expand_home(flat[key])
    if "grammar.file" in flat:
        if "grammar.text" in flat:
            raise DecodescopeError(f"In {path}, the grammar has both a file and a text. Keep one.")
        file = path.parent / expand_home(str(flat.pop("grammar.file")))
        if names_a_class(file):
            raise DecodescopeError(
                f"{path} names {file.name}, which is code. If you trust it, take it out of the "
                "run file and name it yourself, with --grammar or in Settings."
            )
        flat |= flattened({"grammar": read_grammar(file, flat.get("grammar.format"))})
    for key in ("model", "speculation.draft"):
        name = flat.get(key)
        if isinstance(name, str) and name.lower() not in ("ngram", "mtp", "none"):
            flat[key] = model_in(path.parent, name)
    return nested(flat)


def model_in(folder: Path, name: str) -> str:
    """Its full path if it is in the folder. Otherwise it is a name, or a path on another host."""
    # Path.exists raises on a name that is too long.
    is_there = name and os.path.exists(folder / name)  # noqa: PTH110
    return os.path.normpath((folder / name).absolute()) if is_there else name


def _parse(path: Path) -> dict[str, Any]:
    settings = read_document(path, YamlLoader)
    if not isinstance(settings, dict) or not all(isinstance(name, str) for name in settings):
        raise DecodescopeError(f"The run file {path} should hold settings such as `prompt: Hi`.")
    return settings
