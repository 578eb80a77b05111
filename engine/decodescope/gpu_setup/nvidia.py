"""What NVIDIA's own tools say of this machine, whether or not a library can use its GPUs."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_USUAL_TOOLKIT = "/usr/local/cuda"
# nvidia-smi hangs on a GPU that has stopped answering.
_TIMEOUT_SECONDS = 20


class NvidiaGpu(NamedTuple):
    name: str
    # The driver's major version, and the compute capability. An old nvidia-smi tells neither.
    driver: int | None = None
    capability: tuple[int, int] | None = None


def nvidia_gpus() -> list[NvidiaGpu]:
    """The GPUs that have a working driver."""
    table = _nvidia_smi("--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader")
    if rows := re.findall(r"(?m)^(.+), (\d+)[\d.]*, (\d+)\.(\d+)\s*$", table):
        return [
            NvidiaGpu(name, int(driver), (int(major), int(minor)))
            for name, driver, major, minor in rows
        ]
    names = re.findall(r"(?m)^GPU \d+: ([^(\n]+)", _nvidia_smi("-L"))
    return [NvidiaGpu(name.strip()) for name in names]


def why_nothing_can_use_the_gpu() -> str | None:
    """A cause that no other build of a library would mend. None if there is no NVIDIA GPU."""
    if gpus := nvidia_gpus():
        if not user_hid_the_gpus():
            return None
        return f"CUDA_VISIBLE_DEVICES hides the {gpus[0].name}. Unset that variable to use it."
    if "version mismatch" in _nvidia_smi("-L"):
        return "The NVIDIA driver was updated while it was running. Restart the machine."
    if not _is_on_the_bus():
        return None
    return (
        "This machine has an NVIDIA GPU, but `nvidia-smi` does not list it. Install NVIDIA's "
        "driver (on Ubuntu: `sudo ubuntu-drivers install`), or start this container with "
        "`--gpus all`."
    )


def user_hid_the_gpus() -> bool:
    """The usual way to ask a CUDA program for the CPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible is not None and visible.strip() in ("", "-1")


def find_nvcc() -> str | None:
    toolkits = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), _USUAL_TOOLKIT)
    folders = os.pathsep.join(str(Path(toolkit, "bin")) for toolkit in toolkits if toolkit)
    return shutil.which("nvcc") or shutil.which("nvcc", path=folders)


def _nvidia_smi(*arguments: str) -> str:
    try:
        return subprocess.run(
            ["nvidia-smi", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _is_on_the_bus() -> bool:
    return any(
        vendor.read_text().strip() == _NVIDIA_VENDOR
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )
