"""Loads a user's sampler from its file, afresh each time, since its author is editing it."""

import importlib.util
import site
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from decodescope.errors import DecodescopeError, first_line
from decodescope.files import expand_home

# Where the libraries are, which nobody edits and which could not be imported twice.
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
# Some file systems keep a file's times only so exactly.
_CLOCK_SLACK_SECONDS = 2


class _Helpers:
    """The user's own modules that a sampler has imported."""

    def __init__(self) -> None:
        self._packages_before: set[str] = set()
        self._folder: str | None = None
        self._loaded_at = 0.0

    def refresh(self, folder: Path) -> None:
        """Lets a sampler import its neighbours, as a script can, in the state that they are in."""
        if self._folder is None:
            self._packages_before = {name.partition(".")[0] for name in sys.modules}
            # Cached bytecode can hide an edit that is made within the same second.
            sys.dont_write_bytecode = True
        else:
            files = self._files()
            if self._folder != str(folder) or any(map(self._was_edited, files.values())):
                for name in files:
                    del sys.modules[name]
            sys.path.remove(self._folder)
        self._folder, self._loaded_at = str(folder), time.time()
        sys.path.append(self._folder)
        importlib.invalidate_caches()

    def _files(self) -> dict[str, Path]:
        return {
            name: Path(file)
            for name, module in list(sys.modules.items())
            if name.partition(".")[0] not in self._packages_before
            and (file := getattr(module, "__dict__", {}).get("__file__") or "").endswith(".py")
            and Path(file).is_absolute()
            and not file.startswith(_INSTALLED)
        }

    def _was_edited(self, file: Path) -> bool:
        if not file.exists():
            return True
        times = file.stat()
        return max(times.st_mtime, times.st_ctime) > self._loaded_at - _CLOCK_SLACK_SECONDS


_helpers = _Helpers()


def load_user_sampler(name: str) -> Callable[..., Any]:
    file, _, function = name.rpartition(":")
    path = expand_home(file).absolute()
    module_spec = importlib.util.spec_from_file_location("decodescope_user_sampler", path)
    if not module_spec or not path.is_file():
        raise DecodescopeError(f"There is no sampler file {file}.")
    _helpers.refresh(path.parent)
    sys.modules[module_spec.name] = module = importlib.util.module_from_spec(module_spec)
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise DecodescopeError(f"{file} cannot be loaded: {describe_failure(error)}") from error
    if not callable(sample := getattr(module, function, None)):
        raise DecodescopeError(f"{file} has no function named {function}.")
    return sample  # type: ignore[no-any-return]


def describe_failure(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    line = f", at line {frames[0].lineno} of {Path(frames[0].filename).name}" if frames else ""
    return f"{type(error).__name__}: {first_line(error).rstrip('.')}{line}."
