"""Why torch cannot use a GPU that the machine has, and the command that mends it."""

import os
import re
import shutil
from pathlib import Path

import torch

from decodescope.gpu_setup.nvidia import NvidiaGpu, nvidia_gpus, why_nothing_can_use_the_gpu
from decodescope.gpu_setup.pip import format_command, pip_install
from decodescope.gpu_setup.torch_builds import OLDEST_DRIVERS, builds_for, fitting_build

AMD_DRIVER = Path("/dev/kfd")


def usable_cuda_indices() -> list[int]:
    """torch also lists a GPU that it has no kernels for, and then fails at the first operation."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [
        index
        for index in range(count)
        if not torch.version.cuda or _has_kernels_for(torch.cuda.get_device_capability(index))
    ]


def why_torch_leaves_a_gpu_unused() -> str | None:
    if torch.cuda.is_available():
        usable = usable_cuda_indices()
        unusable = [index for index in range(torch.cuda.device_count()) if index not in usable]
        return _lacks_kernels(unusable[0], has_another=bool(usable)) if unusable else None
    if reason := why_nothing_can_use_the_gpu():
        return reason
    if gpus := nvidia_gpus():
        return _cannot_start_cuda(gpus)
    # Many CPUs hold a small AMD GPU, so only ROCm's tools show that one is meant for computing.
    if not torch.version.hip and AMD_DRIVER.exists() and shutil.which("rocminfo"):
        return (
            f"torch {torch.__version__} cannot use the AMD GPU, because it is built without ROCm. "
            "https://pytorch.org/get-started/locally/ gives the command that installs a build "
            "for ROCm."
        )
    return None


def _has_kernels_for(capability: tuple[int, int]) -> bool:
    """Machine code runs on later GPUs of its own generation, and PTX on every later GPU."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not targets or any(
        (int(major), int(minor)) <= capability
        and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in targets
    )


def _lacks_kernels(index: int, has_another: bool) -> str:
    name, capability = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
    listed = nvidia_gpus()
    gpu = NvidiaGpu(name, listed[0].driver if listed else None, capability)
    cause = (
        f"torch {torch.__version__} cannot use the {name}, because it has no kernels for compute "
        f"capability {capability[0]}.{capability[1]}."
    )
    # The build for this GPU might lack the kernels for the one that works.
    if has_another and not all(fitting_build([gpu]) in builds_for(other) for other in listed):
        return cause
    return f"{cause} {_how_to_install([gpu])}"


def _cannot_start_cuda(gpus: list[NvidiaGpu]) -> str:
    gpu, cuda = gpus[0], torch.version.cuda
    opening = f"torch {torch.__version__} cannot use the {gpu.name}"
    if not cuda:
        return f"{opening}, because it is built without CUDA. {_how_to_install(gpus)}"
    needed = OLDEST_DRIVERS.get(int(cuda.partition(".")[0]), 0)
    if not gpu.driver or gpu.driver < needed:
        return (
            f"{opening}, because its CUDA {cuda} needs NVIDIA driver {needed} or later, and this "
            f"machine has {gpu.driver or 'an older one'}. {_how_to_install(gpus)}"
        )
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return (
            f"{opening}, and CUDA_VISIBLE_DEVICES is {visible}. Unset that variable, or set it to "
            "a GPU that `nvidia-smi -L` lists."
        )
    return (
        f"{opening}, because CUDA did not start, although the driver is new enough. Restart the "
        'machine. If that does not help, `python -c "import torch; torch.cuda.init()"` prints '
        "CUDA's own error."
    )


def _how_to_install(gpus: list[NvidiaGpu]) -> str:
    if build := fitting_build(gpus):
        first = "This installs a build that fits"
    elif builds := builds_for(gpus[0]):
        build = builds[0]
        first = f"Update the NVIDIA driver to {build.oldest_driver} or later"
        if torch.version.cuda == f"{build.cuda[0]}.{build.cuda[1]}":
            return f"{first}."
        first += ", and then run"
    else:
        return "The tested release of torch has no build for it. Try a GGUF model on llama.cpp."
    return f"{first}: {format_command(pip_install(*build.pip_arguments()))}"
