"""Builds llama-cpp-python for this machine. It needs only the standard library, for `make`."""

import importlib
import re
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from decodescope.gpu_setup.nvidia import find_nvcc, nvidia_gpus
from decodescope.gpu_setup.pip import format_command, pip_install

REQUIREMENT = "llama-cpp-python>=0.3.38,<0.4"
LLAMA_CPP_MISSING = "llama.cpp is not installed."


def pip_arguments() -> list[str]:
    # Nearly half of the files are tools and helpers that the bindings never call.
    defines = {
        "LLAVA_BUILD": "OFF",
        "CMAKE_PROJECT_llama.cpp_INCLUDE": Path(__file__)
        .with_name("library_only.cmake")
        .as_posix(),
    }
    defines |= _gpu_defines()
    return [REQUIREMENT, *(f"-Ccmake.define.{name}={value}" for name, value in defines.items())]


def _gpu_defines() -> dict[str, str]:
    """A toolkit alone is not enough: the build asks the GPU for its architecture."""
    if sys.platform == "darwin":
        # It gets Metal unasked.
        return {}
    if (nvcc := find_nvcc()) and nvidia_gpus():
        return {"GGML_CUDA": "ON", "CMAKE_CUDA_COMPILER": Path(nvcc).as_posix()}
    if shutil.which("hipcc") and (sys.platform != "linux" or Path("/dev/kfd").exists()):
        return {"GGML_HIP": "ON"}
    return {"GGML_VULKAN": "ON"} if shutil.which("glslc") else {}


def build_command() -> list[str]:
    # pip would otherwise take an earlier build, for whichever back end.
    again = ["--force-reinstall", "--no-deps"] if find_spec("llama_cpp") else []
    return pip_install("--no-cache-dir", *again, *pip_arguments())


def how_to_build() -> str:
    lacks_toolkit = not find_nvcc() and nvidia_gpus()
    first = (
        "For your NVIDIA GPU, install the CUDA toolkit first, and ask again. "
        if lacks_toolkit
        else ""
    )
    return f"{first}This builds it in a few minutes: {format_command(build_command())}"


def why_llama_cpp_missing() -> str | None:
    return None if find_spec("llama_cpp") else f"{LLAMA_CPP_MISSING} {how_to_build()}"


def run_build(report: Callable[[str, float | None], None]) -> str | None:
    """The end of pip's output if it failed."""
    report("Building llama.cpp", None)
    last_lines: deque[str] = deque(maxlen=200)
    with subprocess.Popen(
        [*build_command(), "--verbose"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as pip:
        for line in pip.stdout or ():
            last_lines.append(line.strip())
            if step := re.match(r"\s*\[(\d+)/(\d+)\]", line):
                report(
                    f"Building llama.cpp: file {step[1]} of {step[2]}", int(step[1]) / int(step[2])
                )
    importlib.invalidate_caches()
    if not pip.returncode:
        return None
    errors = [
        line for line in last_lines if re.search("error|not found|no module", line, re.IGNORECASE)
    ]
    return " ".join(errors[:3] or list(last_lines)[-1:])[:600]
