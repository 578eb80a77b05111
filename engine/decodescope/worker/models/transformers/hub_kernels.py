"""Keeps transformers from fetching kernels from the hub, and running them, unless allowed."""

import os
import sys
from typing import Any

import torch
from transformers.utils import import_utils

from decodescope.errors import DecodescopeError

_VARIABLE = "USE_HUB_KERNELS"
_HOW_TO_ALLOW = (
    f"To allow that, set {_VARIABLE}=YES in the environment where the engine runs, and start "
    "decodescope again."
)
_ALLOWED_NOTE = (
    f"{_VARIABLE} let transformers fetch kernels from the Hugging Face hub, so the forward times "
    "may be those kernels'."
)
_FP8_METHODS = ("fp8", "mxfp8")
# On older GPUs transformers dequantises FP8 by itself.
_FP8_CAPABILITY = (8, 9)


def hub_kernels_allowed() -> bool:
    return os.environ.get(_VARIABLE, "").upper() in import_utils.ENV_VARS_TRUE_VALUES


def guard_hub_kernels() -> None:
    """transformers heeds the variable only in places: MXFP4 and GGUF fetch their kernels anyway.

    Every fetch does ask whether the package `kernels` is installed, so the answer becomes no.
    """
    if hub_kernels_allowed():
        return
    os.environ[_VARIABLE] = "NO"
    # Modules that are imported later take the function from these.
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers.") and "is_kernels_available" in vars(module):
            vars(module)["is_kernels_available"] = _never


def _never(*versions: str, **named_versions: str) -> bool:
    return False


def needs_hub_kernel(name: str) -> str:
    return (
        f"{name} needs a kernel from the Hugging Face hub, which is code that would be downloaded "
        f"and run with your rights. {_HOW_TO_ALLOW}"
    )


def is_about_hub_kernels(error: Exception) -> bool:
    """transformers' advice to install the package would mislead."""
    signs = ("`kernels`", "install kernels", _VARIABLE)
    return not hub_kernels_allowed() and any(sign in str(error) for sign in signs)


def quantisation_of(config: Any) -> dict[str, Any]:
    for owner in (config, config.get_text_config(decoder=True)):
        if isinstance(quantisation := getattr(owner, "quantization_config", None), dict):
            return quantisation
    return {}


def fp8_options(name: str, config: Any, device: torch.device) -> dict[str, Any]:
    """For `from_pretrained`. Refuses, before the download, what would fail in the first step."""
    quantisation = quantisation_of(config)
    if quantisation.get("quant_method") not in _FP8_METHODS or quantisation.get("dequantize"):
        return {}
    if device.type != "cuda":
        # transformers would keep FP8 if the machine has a GPU, whichever device was chosen.
        quantisation["dequantize"] = True
        return {"config": config}
    if not hub_kernels_allowed() and torch.cuda.get_device_capability(device) >= _FP8_CAPABILITY:
        raise DecodescopeError(needs_hub_kernel(f"The FP8 model {name}"))
    return {}


def kernel_notes(module: Any, method: str | None) -> tuple[str, ...]:
    """`method` is how the checkpoint is quantised. The times depend on what became of that."""
    notes = (_ALLOWED_NOTE,) if hub_kernels_allowed() else ()
    # transformers takes the quantiser off a model that it has dequantised.
    if not method or getattr(module, "hf_quantizer", None):
        return notes
    note = (
        f"The {method.upper()} weights were dequantised, so the times and the memory are those of "
        f"{str(module.dtype).removeprefix('torch.')}."
    )
    if method == "mxfp4" and not hub_kernels_allowed():
        note += f" MXFP4 needs a kernel from the Hugging Face hub, which is code. {_HOW_TO_ALLOW}"
    return (*notes, note)
