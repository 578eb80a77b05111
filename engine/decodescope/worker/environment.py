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
from decodescope.gpu_setup.nvidia import user_hid_the_gpus
from decodescope.grammar.engines import GRAMMAR_ENGINES, why_engine_missing
from decodescope.session.info import Hardware
from decodescope.worker.timing.stalls import MAX_WATCHED_THREADS
from decodescope.worker.unused_gpu import usable_cuda_indices, why_torch_leaves_a_gpu_unused

_TORCH_THREADS = torch.get_num_threads()
_version = cache(version)
_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "numba")
_BFLOAT16_CAPABILITY = (8, 0)
# Of x86 and of Arm.
_BFLOAT16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16")


def devices() -> list[str]:
    """The usable devices, best first."""
    gpus = [f"cuda:{index}" for index in usable_cuda_indices()]
    if torch.backends.mps.is_available():
        gpus.append("mps")
    return [*gpus, "cpu"]


def choose_device(name: str) -> torch.device:
    """A GPU also becomes the current one, on which events are recorded and Triton launches."""
    if name == "cpu":
        return torch.device("cpu")
    usable = devices()
    first_gpu = usable[0] if usable[0].startswith("cuda") else "cuda:0"
    wanted = {"auto": usable[0], "cuda": first_gpu}.get(name, name)
    if wanted not in usable:
        reason = why_torch_leaves_a_gpu_unused() if name.startswith("cuda") else None
        raise DecodescopeError(
            f"The device {name} is not available to torch {torch.__version__} here. "
            f"Choose from: {', '.join(usable)}. {reason or ''}".rstrip()
        )
    if wanted.startswith("cuda"):
        torch.cuda.set_device(wanted)
    return torch.device(wanted)


def unused_gpu_notes(device_name: str) -> tuple[str, ...]:
    """Only for a run that left the choice of its device to us."""
    if device_name != "auto" or user_hid_the_gpus():
        return ()
    return (reason,) if (reason := why_torch_leaves_a_gpu_unused()) else ()


def has_bfloat16(gpu: torch.device) -> bool:
    """In hardware. Every GPU that ROCm supports has it."""
    return bool(torch.version.hip) or torch.cuda.get_device_capability(gpu) >= _BFLOAT16_CAPABILITY


def set_threads(wanted: int | None) -> None:
    """By default torch's own number, but leaving the window a core where that costs little."""
    cores = usable_cores()
    threads = wanted or min(_TORCH_THREADS, cores - 1 if cores > MAX_WATCHED_THREADS else cores)
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def accelerator_name(device: torch.device) -> str | None:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return "Apple GPU" if device.type == "mps" else None


def device_names() -> dict[str, str]:
    """What each usable device is, best first."""
    return {name: accelerator_name(torch.device(name)) or hardware().cpu for name in devices()}


def hardware(accelerator: str | None = None) -> Hardware:
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    bfloat16 = [capabilities[name] for name in _BFLOAT16_INSTRUCTIONS if name in capabilities]
    return Hardware(
        system=f"{platform.system()} {platform.machine()}",
        cpu=capabilities.get("cpu_name") or platform.machine(),
        cpu_cores=usable_cores(),
        cpu_threads=torch.get_num_threads(),
        memory_bytes=psutil.virtual_memory().total,
        accelerator=accelerator,
        cpu_has_bfloat16=any(bfloat16) if bfloat16 else None,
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
