"""Moves data to and from the device without making the host wait for it."""

from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

_PROCESS = psutil.Process()


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return _staged(values, device).to(device, non_blocking=device.type == "cuda")


def upload_into(target: Tensor, values: NDArray[Any]) -> None:
    target.copy_(_staged(values, target.device), non_blocking=target.is_cuda)


def _staged(values: NDArray[Any], device: torch.device) -> Tensor:
    """CUDA copies without waiting only from pinned memory."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def download(tensor: Tensor) -> Tensor:
    """Its values are there only after `synchronise`."""
    return tensor if tensor.is_cpu else tensor.to("cpu", non_blocking=tensor.is_cuda)


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    elif device.type == "mps":
        torch.mps.synchronize()


def used_memory(device: torch.device) -> int:
    """Held by this process: on every GPU together, or resident."""
    if device.type == "cuda":
        return sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return _PROCESS.memory_info().rss


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(device)[0])
    return int(psutil.virtual_memory().available)


def release_memory() -> None:
    """Hand back what earlier work left in the allocator."""
    torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def host_rows(logits: Tensor) -> NDArray[np.float32]:
    return np.ascontiguousarray(logits.numpy())
