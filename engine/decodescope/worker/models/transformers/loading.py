"""Loads a transformers model from the hub, a folder or a GGUF file."""

import gc
from contextlib import suppress
from typing import Any

import torch
import transformers

from decodescope.spec.run_spec import RunSpec
from decodescope.worker.device import free_memory
from decodescope.worker.environment import accelerator_name
from decodescope.worker.models.gguf_header import read_gguf_header
from decodescope.worker.models.progress import OnProgress, reported_bars
from decodescope.worker.models.recommended import recommended_by_config, recommended_by_gguf
from decodescope.worker.models.runtime import CacheShape, Runtime
from decodescope.worker.models.transformers import random_weights
from decodescope.worker.models.transformers.dequantising import plan_dequantising
from decodescope.worker.models.transformers.eager import EagerRuntime
from decodescope.worker.models.transformers.model import Model, auto_class
from decodescope.worker.models.transformers.refusals import (
    check_gguf_rope,
    check_gguf_weights,
    check_rope,
    check_weights,
)
from decodescope.worker.models.transformers.runtimes import choose_runtime
from decodescope.worker.models.transformers.sources import (
    gguf_path,
    load_tokenizer,
    loading_errors,
    locate,
    no_tokenizer,
    with_table,
)
from decodescope.worker.timing.clock import CLOCK_NAMES


class TransformersModel(Model):
    @property
    def accelerator(self) -> str | None:
        return accelerator_name(self.device)

    @property
    def clock_name(self) -> str:
        return CLOCK_NAMES[self.device.type]

    def runtime(
        self, spec: RunSpec, shape: CacheShape, report: OnProgress
    ) -> tuple[Runtime, list[str]]:
        return choose_runtime(
            self, "auto" if spec.runtime == "transformers" else spec.runtime, shape, report
        )

    def rows_that_fit(self, spec: RunSpec, capacity: int, spare_bytes: int) -> float:
        # A recurrent state has a size that does not grow.
        runtime = EagerRuntime(self)
        runtime.admit([0])
        first, _ = runtime.cache_bytes()
        runtime.forward([[0]])
        row_bytes = first + (runtime.cache_bytes()[0] - first) * capacity
        return (free_memory(self.device) + spare_bytes) / max(1, row_bytes)


# Weights made in inference mode could not be compiled or tied.
@torch.inference_mode(False)
def load_model(spec: RunSpec, device: torch.device, report: OnProgress) -> TransformersModel:
    if device.type == "cuda":
        # CUDA events are recorded on the current device.
        torch.cuda.set_device(device)
        # cuDNN's attention builds a plan for each new length, which would be timed as the model.
        torch.backends.cuda.enable_cudnn_sdp(False)
    label = "Making random weights" if spec.random_weights else "Loading the model"
    report(label, None)
    source, dtype = locate(spec), str(spec.dtype)
    notes: tuple[str, ...] = (random_weights.NOTE,) if spec.random_weights else ()
    path = gguf_path(source) if "gguf_file" in source else None
    header = read_gguf_header(path) if path else None
    recommended = recommended_by_gguf(header) if header else recommended_by_config(spec, source)
    if path and header:
        plan = plan_dequantising(path, header, spec.dtype, device)
        if not spec.random_weights:
            check_gguf_rope(spec.model, header)
        dtype, label = plan.dtype, plan.label
        notes += (plan.note,)
        report(label, None)

    with loading_errors(spec), reported_bars(label, report) as bar:
        if spec.random_weights:
            module = random_weights.random_model(source, dtype, device)
        else:
            module = _load_weights(spec, source, {"dtype": dtype, "tqdm_class": bar}, device)
            check_rope(spec.model, module)
            if header:
                check_gguf_weights(spec.model, header, module)
        tokenizer = load_tokenizer(source)
        eos = module.generation_config.eos_token_id
        if tokenizer is None and spec.random_weights:
            size = module.config.get_text_config(decoder=True).vocab_size
            tokenizer, eos = random_weights.stand_in_tokenizer(size), None
            notes += (random_weights.STAND_IN_NOTE,)
    if tokenizer is None:
        raise no_tokenizer(spec)
    return TransformersModel(
        module, *with_table(tokenizer, source, eos), source.get("revision"), notes, recommended
    )


def _load_weights(
    spec: RunSpec, source: dict[str, Any], options: dict[str, Any], device: torch.device
) -> Any:
    model_class: Any = transformers.AutoModelForCausalLM
    if "gguf_file" not in source:
        model_class = auto_class(transformers.AutoConfig.from_pretrained(**source))

    def load(**placement: Any) -> Any:
        module, loading = model_class.from_pretrained(
            **source, **options, **placement, output_loading_info=True
        )
        check_weights(spec.model, module, loading)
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
