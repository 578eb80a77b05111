"""The devices, hardware and library versions of this process."""

import os
import platform
import sys
from functools import cache
from importlib.metadata import version

import psutil
import torch

from decodescope import __version__
from decodescope.errors import DecodescopeError
from decodescope.grammar.engines import GRAMMAR_ENGINES, why_engine_missing
from decodescope.session.info import Hardware
from decodescope.worker.timing.stalls import MAX_WATCHED_THREADS

_TORCH_THREADS = torch.get_num_threads()
_version = cache(version)
_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "numba")


def devices() -> list[str]:
    """The usable devices, best first."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if not torch.cuda.is_available():
        gpus = []
    if torch.backends.mps.is_available():
        gpus.append("mps")
    return [*gpus, "cpu"]


def choose_device(name: str) -> torch.device:
    usable = devices()
    wanted = {"auto": usable[0], "cuda": "cuda:0"}.get(name, name)
    if wanted not in usable:
        raise DecodescopeError(
            f"The device {name} is not available to torch {torch.__version__} here. "
            f"Choose from: {', '.join(usable)}."
        )
    return torch.device(wanted)


def set_threads(wanted: int | None) -> None:
    """By default torch's own number, but leaving the window a core where that costs little."""
    cores = _usable_cores()
    threads = wanted or min(_TORCH_THREADS, cores - 1 if cores > MAX_WATCHED_THREADS else cores)
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)


def _usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def accelerator_name(device: torch.device) -> str | None:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return "Apple GPU" if device.type == "mps" else None


def hardware(accelerator: str | None = None) -> Hardware:
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return Hardware(
        system=f"{platform.system()} {platform.machine()}",
        cpu=capabilities.get("cpu_name") or platform.machine(),
        cpu_cores=_usable_cores(),
        cpu_threads=torch.get_num_threads(),
        memory_bytes=psutil.virtual_memory().total,
        accelerator=accelerator,
    )


def versions() -> dict[str, str]:
    known = {"decodescope": __version__, "python": platform.python_version()}
    extras = [
        facts.package for name, facts in GRAMMAR_ENGINES.items() if not why_engine_missing(name)
    ]
    known |= {library: _version(library) for library in (*_LIBRARIES, *extras)}
    if torch.version.cuda:
        known["cuda"] = torch.version.cuda
    return known
