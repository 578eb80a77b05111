"""llama.cpp itself: its log, which is the only place where it gives reasons, and its devices."""

import ctypes
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library

from decodescope.llama_cpp_build import how_to_build

# An abort would otherwise start a debugger.
os.environ.setdefault("GGML_NO_BACKTRACE", "1")
_ERROR_LEVEL = 4
_GPU_KINDS = (1, 2)


class Log(NamedTuple):
    lines: list[str]
    errors: list[str]

    @property
    def reason(self) -> str:
        """The first error, without the name of the function that logged it."""
        first = next(iter(self.errors), "it gave no reason").strip().partition("\n")[0]
        return re.sub(r"^\w+: ", "", first)[:300].rstrip(".")


class Gpu(NamedTuple):
    handle: int
    # Such as CUDA0.
    name: str
    description: str
    free_bytes: int


_open_logs: list[Log] = []


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: Any) -> None:
    for log in _open_logs:
        (log.errors if level == _ERROR_LEVEL else log.lines).append(text.decode(errors="replace"))


llama_cpp.llama_log_set(_log, ctypes.c_void_p())


@contextmanager
def logged() -> Iterator[Log]:
    _open_logs.append(log := Log([], []))
    try:
        yield log
    finally:
        _open_logs.pop()


@cache
def _ggml(name: str, function: str, result: Any, *arguments: Any) -> Any:
    """The bindings leave out ggml's own calls."""
    call = load_shared_library(name, Path(llama_cpp.__file__).with_name("lib"))[function]
    call.restype, call.argtypes = result, arguments
    return call


def gpus() -> list[Gpu]:
    llama_cpp.llama_backend_init()
    pointer, size, devices = ctypes.c_void_p, ctypes.c_size_t, []
    for index in range(_ggml("ggml", "ggml_backend_dev_count", size)()):
        handle = _ggml("ggml", "ggml_backend_dev_get", pointer, size)(index)
        name, description = (
            _ggml("ggml-base", f"ggml_backend_dev_{fact}", ctypes.c_char_p, pointer)(
                handle
            ).decode()
            for fact in ("name", "description")
        )
        free, total = size(), size()
        _ggml("ggml-base", "ggml_backend_dev_memory", None, pointer, pointer, pointer)(
            handle, ctypes.byref(free), ctypes.byref(total)
        )
        if _ggml("ggml-base", "ggml_backend_dev_type", ctypes.c_int, pointer)(handle) in _GPU_KINDS:
            devices.append(Gpu(handle, name, description, free.value))
    return devices


def unused_gpu_advice() -> str | None:
    if gpus() or not shutil.which("nvidia-smi"):
        return None
    return (
        "This machine has an NVIDIA GPU, which this build of llama.cpp cannot use. "
        f"{how_to_build()}"
    )


def describe_build() -> str:
    info = llama_cpp.llama_print_system_info().decode()
    back_ends = ", ".join(re.findall(r"(\w+) : ", info))
    devices = ", ".join(f"{gpu.name} ({gpu.description})" for gpu in gpus())
    facts = f"Its back ends are {back_ends}. It can use {devices or 'no GPU'}."
    return " ".join(filter(None, [facts, unused_gpu_advice()]))
