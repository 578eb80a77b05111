"""What loading a GGUF file will cost. transformers dequantises it, to several times its size."""

from pathlib import Path
from typing import NamedTuple

import gguf
import torch

from decodescope.errors import DecodescopeError, first_line
from decodescope.text import size
from decodescope.worker.device import free_memory


class Plan(NamedTuple):
    dtype: str
    label: str
    note: str


def plan_loading(path: Path, dtype: str, device: torch.device) -> Plan:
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
            f"Dequantised to {dtype}, {path.name} needs {size(needed)} of memory, and {device} has "
            f"{size(free)} free. Choose a smaller model, a 16-bit dtype or another device."
        )
    return Plan(
        dtype,
        label=f"Loading the GGUF as {dtype}: it needs {size(needed)} of the {size(free)} free",
        note=(
            f"This GGUF was dequantised to {dtype} ({size(needed)}) and run by transformers: "
            "its forward times are not llama.cpp's."
        ),
    )
