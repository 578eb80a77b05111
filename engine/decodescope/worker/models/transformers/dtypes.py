"""Keeps the dtype `auto` from choosing bfloat16 on a GPU that only emulates it."""

from typing import NamedTuple

import torch

from decodescope.worker.environment import accelerator_name, has_bfloat16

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
