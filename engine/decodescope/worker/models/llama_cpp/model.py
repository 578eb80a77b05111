"""A GGUF model that llama.cpp has loaded."""

import ctypes
import re
from collections import Counter
from typing import Any

import llama_cpp
import torch

from decodescope.errors import DecodescopeError
from decodescope.gpu_setup.nvidia import user_hid_the_gpus
from decodescope.llama_cpp_build import how_to_build
from decodescope.session.info import LoadedModelInfo
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.device import free_memory
from decodescope.worker.models.gguf_files import GgufFiles
from decodescope.worker.models.gguf_header import GgufHeader, read_gguf_header
from decodescope.worker.models.llama_cpp.library import Gpu, gpus, why_llama_cpp_leaves_a_gpu_unused
from decodescope.worker.models.llama_cpp.runtime import LlamaCppRuntime
from decodescope.worker.models.llama_cpp.tokenizer import ModelHandle, read_llama_cpp_files
from decodescope.worker.models.progress import OnProgress
from decodescope.worker.models.runtime import CacheShape, Runtime

# What the names of llama.cpp's devices begin with, for each of torch's kinds.
_DEVICE_NAMES = {"cuda": ("CUDA", "ROCm"), "mps": ("MTL", "Metal")}


class LlamaCppModel:
    # Its logits come to the host, wherever it runs.
    device = torch.device("cpu")
    clock_name = "host clock, up to llama_synchronize"

    def __init__(self, spec: RunSpec, files: GgufFiles, report: OnProgress) -> None:
        report("Loading the model", None)
        headers = list(map(read_gguf_header, files.paths))
        if not any(header.tensors for header in headers):
            raise DecodescopeError(
                f"{spec.model} holds a vocabulary but no weights. Give a full model."
            )
        self._gpus = _chosen_gpus(spec)
        options = _options(spec, self._gpus, report)
        options.load_mtp = any(
            ".nextn." in tensor.name for header in headers for tensor in header.tensors
        )
        self._handle = ModelHandle(files.path, options)
        self.head_count = (
            llama_cpp.llama_model_n_layer_nextn(self._handle.model) if options.load_mtp else 0
        )
        model = self._handle.model
        if (
            llama_cpp.llama_model_has_encoder(model)
            or llama_cpp.llama_model_is_diffusion(model)
            or not headers[0].metadata.get(f"{headers[0].architecture}.attention.causal", True)
        ):
            raise DecodescopeError(
                f"{spec.model} is not a causal language model. Choose one that generates text."
            )
        read = read_llama_cpp_files(files, self._handle, headers[0])
        self.tokenizer, self.table, self.vocabulary = read.tokenizer, read.table, read.vocabulary
        self.embedding_count = len(self.vocabulary)
        offloaded = re.search(r"offloaded (\d+)/(\d+) layers", "".join(self._handle.log.lines))
        layers, all_layers = map(int, offloaded.groups()) if offloaded and self._gpus else (0, 1)
        self._is_all_on_gpu = layers == all_layers
        self.accelerator = " + ".join(gpu.description for gpu in self._gpus) if layers else None
        where = f"{'+'.join(gpu.name for gpu in self._gpus)} ({layers} of {all_layers} layers)"
        wants_a_gpu = spec.device == "auto" and spec.gpu_layers != 0 and not user_hid_the_gpus()
        gpu_note = why_llama_cpp_leaves_a_gpu_unused() if wants_a_gpu else None
        self.notes: tuple[str, ...] = (gpu_note,) if gpu_note else ()
        self.info = LoadedModelInfo(
            revision=files.revision,
            architecture=str(read.architecture),
            parameters=llama_cpp.llama_model_n_params(model),
            device=where if layers else "cpu",
            dtype=_quantisation(headers),
            context_length=llama_cpp.llama_model_n_ctx_train(model) or None,
            eos_ids=self.table.eos_ids,
            recommended=read.recommended,
        )

    def runtime(
        self, spec: RunSpec, shape: CacheShape, report: OnProgress
    ) -> tuple[Runtime, list[str]]:
        return LlamaCppRuntime(self._handle, spec, shape, self._is_all_on_gpu), []

    def rows_that_fit(self, spec: RunSpec, capacity: int, spare_bytes: int) -> float:
        one_row = LlamaCppRuntime(self._handle, spec, CacheShape(1, capacity), self._is_all_on_gpu)
        free = (
            sum(gpu.free_bytes for gpu in _chosen_gpus(spec))
            if self.accelerator
            else free_memory(self.device)
        )
        return (free + spare_bytes) / max(1, one_row.cache_bytes()[1])


def _chosen_gpus(spec: RunSpec) -> list[Gpu]:
    kind, _, index = spec.device.partition(":")
    if kind == "cpu" and spec.gpu_layers:
        raise DecodescopeError(
            "The setting gpu_layers has no effect on the device cpu. Leave one out."
        )
    chosen = [] if kind == "cpu" else gpus()
    if kind in _DEVICE_NAMES:
        chosen = [gpu for gpu in chosen if gpu.name.startswith(_DEVICE_NAMES[kind])]
        chosen = chosen[int(index) : int(index) + 1] if index else chosen
    if not chosen and (kind in _DEVICE_NAMES or spec.gpu_layers):
        wanted = f"The device {spec.device}" if kind in _DEVICE_NAMES else "A GPU"
        advice = why_llama_cpp_leaves_a_gpu_unused() or how_to_build()
        raise DecodescopeError(f"{wanted} is not available to this build of llama.cpp. {advice}")
    return chosen


def _options(spec: RunSpec, chosen: list[Gpu], report: OnProgress) -> Any:
    options = llama_cpp.llama_model_default_params()
    options.n_gpu_layers = -1 if spec.gpu_layers is None else spec.gpu_layers
    if spec.device != "auto":
        # The options do not keep what they point to alive.
        options.device_list = (ctypes.c_void_p * (len(chosen) + 1))(*(gpu.handle for gpu in chosen))
        options.devices = ctypes.addressof(options.device_list)
    shown = -1

    def show(fraction: float, _: object) -> bool:
        nonlocal shown
        if (twentieths := int(fraction * 20)) != shown:
            shown = twentieths
            report("Loading the model", fraction)
        return True

    options.progress_callback = llama_cpp.llama_progress_callback(show)
    return options


def _quantisation(headers: list[GgufHeader]) -> str:
    """As the file names it, such as Q4_K_M; or else the type of most of its weights."""
    sizes: Counter[int] = Counter()
    for tensor in (tensor for header in headers for tensor in header.tensors):
        sizes[tensor.ggml_type] += tensor.elements
    declared = headers[0].metadata.get("general.file_type")
    for prefix, number in (
        ("LLAMA_FTYPE_MOSTLY_", declared),
        ("GGML_TYPE_", max(sizes, key=sizes.__getitem__)),
    ):
        for name, value in vars(llama_cpp).items():
            if name.startswith(prefix) and value == number:
                return name.removeprefix(prefix)
    return "quantised"
