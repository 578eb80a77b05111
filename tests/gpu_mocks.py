"""A machine with the NVIDIA GPUs, the driver and the build of torch that a test chooses."""

import torch

from decodescope.gpu_setup import nvidia

T4, V100, H100, RTX_5090, K80 = (
    ("Tesla T4", (7, 5)),
    ("Tesla V100", (7, 0)),
    ("NVIDIA H100", (9, 0)),
    ("NVIDIA GeForce RTX 5090", (12, 0)),
    ("Tesla K80", (3, 7)),
)
# As torch 2.13 lists them, by the version of CUDA that it is built for.
KERNELS = {
    "13.0": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"],
    "12.6": ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90a"],
}


def fake_program(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


def isolate(monkeypatch, folder):
    """Hides the real machine's GPUs and tools."""
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(nvidia, "PCI_DEVICES", folder / "pci")
    monkeypatch.setattr(nvidia, "_USUAL_TOOLKIT", str(folder / "cuda"))
    for variable in ("CUDA_VISIBLE_DEVICES", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(variable, raising=False)
    fake_torch(monkeypatch, None)


def fake_nvidia_smi(folder, driver, *gpus):
    table = "\n".join(f"{name}, {driver}.57.08, {major}.{minor}" for name, (major, minor) in gpus)
    # Drivers before 510 do not know that field.
    query = f"echo '{table}'" if driver >= 510 else "echo 'compute_cap is not a valid field'"
    listing = "\n".join(f"GPU {n}: {name} (UUID: GPU-{n})" for n, (name, _) in enumerate(gpus))
    fake_program(folder, "nvidia-smi", f"if [ $1 = -L ]; then echo '{listing}'; else {query}; fi")


def fake_torch(monkeypatch, cuda, *gpus):
    """Built for that version of CUDA, or for none. It finds these GPUs."""

    def gpu(device=0):
        return gpus[getattr(device, "index", device)]

    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: KERNELS[cuda])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *device: gpu(*device)[0])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *device: gpu(*device)[1])
