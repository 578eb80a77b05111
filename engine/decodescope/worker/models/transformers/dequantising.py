"""What loading a GGUF file will cost. transformers dequantises it, to several times its size."""

from pathlib import Path
from typing import NamedTuple

import gguf
import torch

from decodescope.errors import DecodescopeError
from decodescope.formatting import format_bytes
from decodescope.worker.device import free_memory
from decodescope.worker.models.gguf_header import GgufHeader, GgufTensor
from decodescope.worker.models.transformers.dtypes import emulates_bfloat16, instead_of_bfloat16


class LoadPlan(NamedTuple):
    dtype: str
    label: str
    note: str


def plan_dequantising(path: Path, header: GgufHeader, dtype: str, device: torch.device) -> LoadPlan:
    if not header.tensors:
        raise DecodescopeError(f"{path} holds a vocabulary but no weights. Give a full model.")
    if max(_end_of(tensor, path) for tensor in header.tensors) > header.weight_bytes:
        raise DecodescopeError(f"{path} is not a whole GGUF file. Download it again.")
    if dtype == "auto" and emulates_bfloat16(device):
        dtype = instead_of_bfloat16(str(header.architecture), device).dtype
    elif dtype == "auto":
        dtype = "float32" if device.type == "cpu" else "bfloat16"
    needed = sum(tensor.elements for tensor in header.tensors) * getattr(torch, dtype).itemsize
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


def _end_of(tensor: GgufTensor, path: Path) -> int:
    try:
        block_elements, block_bytes = gguf.GGML_QUANT_SIZES[
            gguf.GGMLQuantizationType(tensor.ggml_type)
        ]
    except ValueError as error:
        raise DecodescopeError(
            f"{path} has a quantisation that the gguf package does not know. Upgrade that package."
        ) from error
    return tensor.offset + tensor.elements // block_elements * block_bytes
