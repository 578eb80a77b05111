"""What this installation can run. It imports torch late, so that other work can start first."""

import gc
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.gpu_setup.nvidia import find_nvcc
from decodescope.grammar.engines import GRAMMAR_ENGINES, why_engine_missing
from decodescope.sampling.samplers import SAMPLERS, why_sampler_missing

# A broken library often shows only when it is imported.
_IMPORT_OTHER_LIBRARIES = (
    "import gc, os; gc.disable(); "
    "import gguf, llguidance, numba, safetensors, tokenizers, transformers; os._exit(0)"
)


def describe_installation() -> dict[str, Any]:
    with _other_libraries_checked():
        from decodescope.worker import environment
        from decodescope.worker.unused_gpu import why_torch_leaves_a_gpu_unused

        versions = environment.versions()
        warnings = [why_torch_leaves_a_gpu_unused(), _why_flashinfer_cannot_compile()]
        if not why_engine_missing("llama.cpp"):
            from decodescope.worker.models.llama_cpp import library

            versions["llama.cpp build"] = library.describe_build()
            warnings.append(library.why_llama_cpp_leaves_a_gpu_unused())
        missing = {name: why_engine_missing(name) for name in GRAMMAR_ENGINES}
        missing |= {name: why_sampler_missing(name) for name in SAMPLERS}
        return {
            "versions": versions,
            "devices": environment.device_names(),
            "missing": {name: reason for name, reason in missing.items() if reason},
            # A missing driver is both libraries' reason.
            "warnings": list(dict.fromkeys(filter(None, warnings))),
        }


@contextmanager
def _other_libraries_checked() -> Iterator[None]:
    """In a second process, since importing them takes as long as importing torch."""
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _IMPORT_OTHER_LIBRARIES],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as importer:
        # Collections free nothing during an import, and take a fifth of its time.
        gc.disable()
        try:
            yield
        finally:
            gc.enable()
            _, errors = importer.communicate()
    if importer.returncode:
        lines = errors.strip().splitlines() or ["it crashed Python"]
        # The exception's own line, which some libraries follow with paragraphs of advice.
        cause = next((line for line in reversed(lines) if re.match(r"\w+Error: ", line)), lines[-1])
        raise DecodescopeError(f"A library cannot be imported: {cause}")


def _why_flashinfer_cannot_compile() -> str | None:
    if not find_spec("flashinfer") or find_spec("flashinfer_jit_cache") or find_nvcc():
        return None
    return (
        "FlashInfer compiles its kernels with nvcc when they are first used, and nvcc was not "
        "found. Install the CUDA toolkit, and put its nvcc on the PATH or set CUDA_HOME."
    )
