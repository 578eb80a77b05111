"""Chooses the dtype to load in, and tells what dequantising a GGUF file to it will cost."""

from pathlib import Path
from typing import NamedTuple

import gguf
import torch

from decodescope.errors import DecodescopeError
from decodescope.formatting import format_bytes
from decodescope.worker.device import free_memory
from decodescope.worker.environment import accelerator_name, has_bfloat16
from decodescope.worker.models.gguf_header import GgufHeader, GgufTensor

# Their activations pass float16's largest number, which turns the logits into NaN.
_OVERFLOW_FLOAT16 = ("gemma", "glm4", "gpt_oss", "gpt-oss", "plamo")


class DtypeChoice(NamedTuple):
    dtype: str
    notes: tuple[str, ...] = ()


def emulates_bfloat16(device: torch.device) -> bool:
    """A CPU may too, but decodes faster in it. A finding tells when its prefill suffers."""
    return device.type == "cuda" and not has_bfloat16(device)


def instead_of_bfloat16(family: str, device: torch.device) -> DtypeChoice:
    overflows = family.startswith(_OVERFLOW_FLOAT16)
    dtype = "float32" if overflows else "float16"
    because = ", since this family of models overflows float16" if overflows else ""
    note = (
        f"The {accelerator_name(device)} has no hardware for bfloat16, so the model ran in "
        f"{dtype}{because}."
    )
    return DtypeChoice(dtype, (note,))


def emulation_note(device: torch.device) -> str:
    return (
        f"The {accelerator_name(device)} has no hardware for bfloat16 and emulates it, which is "
        "slow. The dtype auto avoids that."
    )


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
