"""What loading a GGUF file will cost. transformers dequantises it, to several times its size."""

from pathlib import Path
from typing import NamedTuple

import gguf
import torch

from decodescope.errors import DecodescopeError, first_line
from decodescope.formatting import format_bytes
from decodescope.worker.device import free_memory


class LoadPlan(NamedTuple):
    dtype: str
    label: str
    note: str


def plan_dequantising(path: Path, dtype: str, device: torch.device) -> LoadPlan:
    try:
        reader = gguf.GGUFReader(path)
    except (OSError, ValueError, IndexError, KeyError) as error:
        raise DecodescopeError(
            f"{path} is not a whole GGUF file ({first_line(error)}). Download it again."
        ) from error
    if not reader.tensors:
        raise DecodescopeError(f"{path} holds a vocabulary but no weights. Give a full model.")
    if dtype == "auto":
        dtype = "float32" if device.type == "cpu" else "bfloat16"
    needed = sum(int(each.n_elements) for each in reader.tensors) * getattr(torch, dtype).itemsize
    free = free_memory(device)
    if needed > free:
        raise DecodescopeError(
            f"Dequantised to {dtype}, {path.name} needs {format_bytes(needed)} of memory, and "
            f"{device} has "
            f"{format_bytes(free)} free. Choose a smaller model, a 16-bit dtype or another device."
        )
    return LoadPlan(
        dtype,
        label=(
            f"Loading the GGUF as {dtype}: it needs {format_bytes(needed)} of the "
            f"{format_bytes(free)} free"
        ),
        note=(
            f"This GGUF was dequantised to {dtype} ({format_bytes(needed)}) and run by "
            "transformers: "
            "its forward times are not llama.cpp's."
        ),
    )
