"""Gets a pydantic class's schema. Its file is code, so it runs in a process of its own."""

import importlib.util
import json
import os
import subprocess
import sys
from itertools import takewhile
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from decodescope.errors import GrammarError, first_line

_SECONDS = 120


def class_schema(file: Path, name: str) -> Any:
    if not name:
        raise GrammarError(f"Name a class in {file}, as in {file.name}:Answer.")
    if not file.is_file():
        raise GrammarError(f"There is no file {file}.")
    if getattr(sys, "frozen", False):
        raise GrammarError("This viewer runs no Python files. Save the class's schema as JSON.")
    command = [sys.executable, "-B", "-P", "-m", __name__, str(file.absolute()), name]
    try:
        ran = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS
        )
        # Python's start-up may print before the answer.
        answer = json.loads(ran.stdout.splitlines()[-1])
        schema, problem = answer["schema"], answer["problem"]
    except (subprocess.TimeoutExpired, ValueError, LookupError, TypeError) as error:
        raise GrammarError(f"{file} crashed, or took over {_SECONDS} s to load.") from error
    if problem:
        raise GrammarError(f"Cannot make a schema of {name} in {file}: {problem.rstrip('.')}.")
    return schema


def _answer(file: Path, name: str) -> dict[str, Any]:
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), file.parents))
    sys.path.insert(0, str((packages or [file])[-1].parent))
    sys.path.append(str(file.parent))
    # Relative imports go by this. A file that imports nothing of its package does not run it.
    prefix = "".join(f"{package.name}." for package in reversed(packages))
    module_spec = importlib.util.spec_from_file_location(
        f"{prefix}decodescope_user_schema", file, submodule_search_locations=None
    )
    assert module_spec and module_spec.loader
    # pydantic looks there for the names in annotations.
    sys.modules[module_spec.name] = module = importlib.util.module_from_spec(module_spec)
    try:
        module_spec.loader.exec_module(module)
        if packages:
            # The package may have imported the file too, and resolved its forward references.
            module = sys.modules.get(prefix + file.stem, module)
        if not hasattr(module, name):
            return {"schema": None, "problem": "the file has no such class"}
        return {"schema": TypeAdapter(getattr(module, name)).json_schema(), "problem": None}
    except (Exception, SystemExit) as error:
        return {"schema": None, "problem": f"{type(error).__name__}: {first_line(error)}"}


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as answers:
        # What the file prints, even at exit, goes to stderr.
        os.dup2(2, 1)
        answer = _answer(Path(os.path.normpath(sys.argv[1])), sys.argv[2])
        answers.write("\n" + json.dumps(answer))
