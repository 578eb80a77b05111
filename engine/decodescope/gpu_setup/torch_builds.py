"""Which published build of torch fits a GPU and its driver."""

import sys
from typing import NamedTuple

from decodescope.gpu_setup.nvidia import NvidiaGpu

# The tested release. The builds below are its own: 2.15 has none for CUDA 12.
TORCH_RELEASE = "2.13.0"
# By CUDA's major version. Any minor version runs on these drivers.
OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}


class TorchBuild(NamedTuple):
    cuda: tuple[int, int]
    # The compute capabilities that it has kernels for.
    oldest_gpu: tuple[int, int]
    newest_gpu: tuple[int, int]

    @property
    def oldest_driver(self) -> int:
        return OLDEST_DRIVERS[self.cuda[0]]

    @property
    def is_on_pypi(self) -> bool:
        """PyPI's torch for Windows has no CUDA."""
        return self == _BUILDS[0] and sys.platform == "linux"

    def pip_arguments(self) -> list[str]:
        # With the tag in the version, pip replaces another build of the same release.
        tag = f"cu{self.cuda[0]}{self.cuda[1]}"
        index = f"https://download.pytorch.org/whl/{tag}"
        return [f"torch=={TORCH_RELEASE}+{tag}", "--index-url", index]


_BUILDS = (TorchBuild((13, 0), (7, 5), (12, 9)), TorchBuild((12, 6), (5, 0), (9, 0)))


def builds_for(gpu: NvidiaGpu) -> list[TorchBuild]:
    """Whatever its driver, newest first."""
    return [
        build
        for build in _BUILDS
        if not gpu.capability or build.oldest_gpu <= gpu.capability <= build.newest_gpu
    ]


def fitting_build(gpus: list[NvidiaGpu]) -> TorchBuild | None:
    """The one that can use the most of these GPUs with their driver, if any can use one."""

    def usable_count(build: TorchBuild) -> int:
        return sum(
            build in builds_for(gpu) and (gpu.driver or 0) >= build.oldest_driver for gpu in gpus
        )

    best = max(_BUILDS, key=usable_count)
    return best if usable_count(best) else None
