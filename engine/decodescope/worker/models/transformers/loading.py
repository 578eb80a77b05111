"""Loads a transformers model from the hub, a folder or a GGUF file."""

import gc
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from decodescope.errors import DecodescopeError
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.models.progress import OnProgress, reported_bars
from decodescope.worker.models.transformers import random_weights
from decodescope.worker.models.transformers.dequantising import plan_dequantising
from decodescope.worker.models.transformers.model import Model
from decodescope.worker.models.transformers.sources import (
    load_tokenizer,
    loading_errors,
    locate,
    no_tokenizer,
    with_table,
)


# Weights made in inference mode could not be compiled or tied.
@torch.inference_mode(False)
def load_model(spec: RunSpec, device: torch.device, report: OnProgress) -> Model:
    if device.type == "cuda":
        # CUDA events are recorded on the current device.
        torch.cuda.set_device(device)
        # cuDNN's attention builds a plan for each new length, which would be timed as the model.
        torch.backends.cuda.enable_cudnn_sdp(False)
    label = "Making random weights" if spec.random_weights else "Loading the model"
    report(label, None)
    source, dtype = locate(spec), str(spec.dtype)
    notes: tuple[str, ...] = (random_weights.NOTE,) if spec.random_weights else ()
    if "gguf_file" in source:
        plan = plan_dequantising(Path(spec.model).expanduser(), spec.dtype, device)
        dtype, label = plan.dtype, plan.label
        notes += (plan.note,)
        report(label, None)

    with loading_errors(spec), reported_bars(label, report) as bar:
        if spec.random_weights:
            module = random_weights.random_model(source, dtype, device)
        else:
            module = _load_weights(spec, source | {"dtype": dtype, "tqdm_class": bar}, device)
        tokenizer = load_tokenizer(source)
        eos = module.generation_config.eos_token_id
        if tokenizer is None and spec.random_weights:
            size = module.config.get_text_config(decoder=True).vocab_size
            tokenizer, eos = random_weights.stand_in_tokenizer(size), None
            notes += (random_weights.STAND_IN_NOTE,)
    if tokenizer is None:
        raise no_tokenizer(spec)
    return Model(module, *with_table(tokenizer, source, eos), source.get("revision"), notes)


def _load_weights(spec: RunSpec, options: dict[str, Any], device: torch.device) -> Any:
    def load(**placement: Any) -> Any:
        model_class: Any = transformers.AutoModelForCausalLM
        module, loading = model_class.from_pretrained(
            **options, **placement, output_loading_info=True
        )
        # transformers fills gaps with random weights.
        if missing := sorted(loading["missing_keys"]):
            raise DecodescopeError(
                f"{spec.model} lacks {len(missing)} weights of a {type(module).__name__}, such as "
                f"{missing[0]}. Choose a complete causal language model."
            )
        return module

    if spec.device not in ("auto", "cuda") or torch.cuda.device_count() < 2:
        return load(device_map=device)
    with suppress(torch.OutOfMemoryError):
        return load(device_map=device)
    gc.collect()
    torch.cuda.empty_cache()
    module = load(device_map="balanced")
    # accelerate would go on from the host's memory, and time the copying instead of the model.
    if {"cpu", "disk"} & set(getattr(module, "hf_device_map", {}).values()):
        raise MemoryError
    return module
