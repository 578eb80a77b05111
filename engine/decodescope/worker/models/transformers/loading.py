"""Loads a transformers model from the hub, a folder or a GGUF file."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers

from decodescope.errors import tells_of_no_memory
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.device import free_memory
from decodescope.worker.environment import accelerator_name, unused_gpu_notes
from decodescope.worker.models.files import recommended_by_config, recommended_by_gguf
from decodescope.worker.models.gguf_header import read_gguf_header
from decodescope.worker.models.progress import OnProgress, reported_bars
from decodescope.worker.models.runtime import CacheShape, Runtime
from decodescope.worker.models.transformers import random_weights
from decodescope.worker.models.transformers.dtypes import (
    DtypeChoice,
    emulates_bfloat16,
    emulation_note,
    instead_of_bfloat16,
    plan_dequantising,
)
from decodescope.worker.models.transformers.hub_kernels import (
    fp8_options,
    guard_hub_kernels,
    kernel_notes,
    quantisation_of,
)
from decodescope.worker.models.transformers.model import Model, auto_class
from decodescope.worker.models.transformers.refusals import (
    captured_warnings,
    check_gguf_rope,
    check_gguf_weights,
    check_rope,
    check_weights,
)
from decodescope.worker.models.transformers.runtimes.choice import choose_runtime
from decodescope.worker.models.transformers.runtimes.eager import EagerRuntime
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
        # cuDNN's attention builds a plan for each new length, which would be timed as the model.
        torch.backends.cuda.enable_cudnn_sdp(False)
    guard_hub_kernels()
    label = "Making random weights" if spec.random_weights else "Loading the model"
    report(label, None)
    source, dtype = locate(spec), str(spec.dtype)
    notes = unused_gpu_notes(spec.device) + ((random_weights.NOTE,) if spec.random_weights else ())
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
        # A GGUF's config takes long to read, and its header has told what is needed.
        needs_config = spec.random_weights or not header
        config = transformers.AutoConfig.from_pretrained(**source) if needs_config else None
        if dtype == "auto" and emulates_bfloat16(device):
            dtype, dtype_notes = _dtype_without_bfloat16(spec, source, config, device)
            notes += dtype_notes
        elif dtype == "bfloat16" and emulates_bfloat16(device):
            notes += (emulation_note(device),)
        if spec.random_weights:
            module = random_weights.random_model(config, dtype, device, source["trust_remote_code"])
        else:
            method = quantisation_of(config).get("quant_method") if config else None
            options = source | {"dtype": dtype, "tqdm_class": bar}
            module = _load_weights(spec, config, options, device)
            notes += kernel_notes(module, method)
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


def _dtype_without_bfloat16(
    spec: RunSpec, source: dict[str, Any], config: Any, device: torch.device
) -> DtypeChoice:
    stored = config.dtype
    if stored is None and not spec.random_weights:
        # Then the weights' own type counts. On the meta device they take no memory.
        stored = auto_class(config).from_pretrained(**source, dtype="auto", device_map="meta").dtype
    if stored != torch.bfloat16:
        return DtypeChoice("auto")
    return instead_of_bfloat16(config.model_type, device)


def _load_weights(spec: RunSpec, config: Any, options: dict[str, Any], device: torch.device) -> Any:
    model_class: Any = transformers.AutoModelForCausalLM
    if config:
        model_class = auto_class(config)
        options = options | fp8_options(spec.model, config, device)

    def load(**placement: Any) -> Any:
        with _out_of_memory_as_such():
            module, loading = model_class.from_pretrained(
                **options, **placement, output_loading_info=True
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


@contextmanager
def _out_of_memory_as_such() -> Iterator[None]:
    """When fusing a MoE's experts fails, transformers logs the cause and raises a RuntimeError."""
    with captured_warnings("transformers.modeling_utils") as records:
        try:
            yield
        except RuntimeError as error:
            messages = [str(error), *(record.getMessage() for record in records)]
            if any(map(tells_of_no_memory, messages)):
                raise torch.OutOfMemoryError("out of memory while loading the weights") from error
            raise
