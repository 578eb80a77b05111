"""llama.cpp itself: its log, which is the only place where it gives reasons, and its devices."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from llama_cpp._ctypes_extensions import load_shared_library

from decodescope.gpu_setup.nvidia import nvidia_gpus, why_nothing_can_use_the_gpu
from decodescope.llama_cpp_build import how_to_build

# An abort would otherwise start a debugger.
os.environ.setdefault("GGML_NO_BACKTRACE", "1")
# Its llama_token_data, as a dtype.
CANDIDATE = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])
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


def back_ends() -> list[str]:
    return re.findall(r"(\w+) : ", llama_cpp.llama_print_system_info().decode())


def why_llama_cpp_leaves_a_gpu_unused() -> str | None:
    if gpus():
        return None
    if reason := why_nothing_can_use_the_gpu():
        return reason
    if not (listed := nvidia_gpus()):
        return None
    opening = f"llama.cpp cannot use the {listed[0].name}"
    if "CUDA" not in back_ends():
        return f"{opening}, because it was built without CUDA. {how_to_build()}"
    return (
        f"{opening}, because CUDA did not start. Check CUDA_VISIBLE_DEVICES. If `nvcc --version` "
        "shows a newer CUDA than `nvidia-smi` does, update the NVIDIA driver, or install an older "
        f"CUDA toolkit and build llama.cpp again. {how_to_build()}"
    )


def describe_build() -> str:
    devices = ", ".join(f"{gpu.name} ({gpu.description})" for gpu in gpus())
    return f"Its back ends are {', '.join(back_ends())}. It can use {devices or 'no GPU'}."
