"""Loads a checkpoint's multi-token prediction heads."""

import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from transformers.modeling_layers import MtpModel

from decodescope.errors import DecodescopeError, first_line
from decodescope.files import expand_home
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.models.runtime import CacheShape, LanguageModel, Runtime
from decodescope.worker.models.transformers.model import Model
from decodescope.worker.models.transformers.refusals import HEAD_COUNTS
from decodescope.worker.speculation.mtp import MtpDrafter


# Weights made in inference mode could not be tied.
@torch.inference_mode(False)
def load_heads(spec: RunSpec, model: LanguageModel) -> Any:
    assert isinstance(model, Model)
    module, config = model.module, model.config
    folder = expand_home(spec.model)
    if model.info.revision and not spec.random_weights:
        folder = Path(
            hf_hub_download(spec.model, "config.json", revision=model.info.revision)
        ).parent
    # Some families' configs count one head whether or not the weights hold it.
    count = next((getattr(config, name) for name in HEAD_COUNTS if getattr(config, name, None)), 1)
    layers = range(config.num_hidden_layers, config.num_hidden_layers + count)
    patterns = [r"(^|\.)mtp[._]", *(rf"model\.layers\.{layer}\." for layer in layers)]
    names = [] if spec.random_weights else _weight_names(folder)
    if not (
        present := [
            pattern for pattern in patterns if any(re.search(pattern, name) for name in names)
        ]
    ):
        raise DecodescopeError(
            f"{spec.model} has no multi-token prediction heads: no such weights were found in "
            "safetensors files of it. Choose the drafter ngram, or a draft model."
        )
    # transformers knows the heads' names and kinds only for the sizes that it has seen.
    module._keys_to_ignore_on_load_unexpected = set(present)
    module.config.name_or_path, config.num_mtp_layers = str(folder), count
    if getattr(config, "layer_types", None) and not getattr(config, "mtp_layer_types", None):
        config.mtp_layer_types = ["full_attention"] * count
    try:
        return MtpModel.from_pretrained(module, device_map={"": model.devices[-1]}).eval()
    except Exception as error:
        raise unusable_heads(spec, error) from error


def make_drafter(
    heads: Any, model: LanguageModel, runtime: Runtime, spec: RunSpec, shape: CacheShape
) -> MtpDrafter:
    assert isinstance(model, Model)
    try:
        return MtpDrafter(heads, model, runtime, shape.slots, shape.capacity)
    except MemoryError:
        raise
    except Exception as error:
        raise unusable_heads(spec, error) from error


def unusable_heads(spec: RunSpec, error: Exception) -> DecodescopeError:
    return DecodescopeError(
        f"The prediction heads of {spec.model} cannot be run: {first_line(error).rstrip('.')}. "
        "Choose the drafter ngram, or a draft model."
    )


def _weight_names(folder: Path) -> list[str]:
    names = []
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names += file.keys()
    return names
