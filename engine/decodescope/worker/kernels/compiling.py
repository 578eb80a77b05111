"""Compiles a kernel, and keeps it on disk for as long as nothing that went into it changes."""

import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np

F = TypeVar("F", bound=Callable[..., Any])


def kernel(signature: object = None, sums: bool = False) -> Callable[[F], F]:
    """With a signature it is compiled on import, and so never on a run's clock.

    `sums` lets additions be reordered, which vectorises them. Infinity and NaN keep their meaning.
    """
    flags = {"contract", "reassoc"} if sums else {"contract"}
    compiler: Any = numba.njit
    options = {"cache": True, "fastmath": flags, "error_model": "numpy", "nogil": True}

    def compiled(function: F) -> F:
        # numba checks only a kernel's own file, though it builds in other files' helpers and
        # constants. It names its cache after the function, so a new name is compiled afresh.
        version = _version(function.__module__)
        function.__qualname__ += f"_{version}"
        dispatcher = compiler(signature, **options)(function)
        # Not so under NUMBA_DISABLE_JIT.
        if dispatcher is not function:
            _delete_other_versions(dispatcher.stats.cache_path, inspect.getfile(function), version)
        return cast(F, dispatcher)

    return compiled


@cache
def _version(module_name: str) -> str:
    """A hash of a module's source and constants, and of our modules whose code it imports."""
    module, package = sys.modules[module_name], module_name.partition(".")[0]
    digest = hashlib.sha256(Path(inspect.getfile(module)).read_bytes())
    for value in vars(module).values():
        home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
        if isinstance(value, int | float | tuple | np.generic | np.ndarray):
            digest.update(pickle.dumps(value))
        elif home and home != module_name and home.partition(".")[0] == package:
            digest.update(_version(home).encode())
    return digest.hexdigest()[:12]


@cache
def _delete_other_versions(folder: str, source: str, version: str) -> None:
    for file in Path(folder).glob(f"{Path(source).stem}.*.nb[ic]"):
        if version not in file.name:
            with suppress(OSError):
                file.unlink()
