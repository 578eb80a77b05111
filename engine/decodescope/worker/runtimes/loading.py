"""Loads a transformers model from the hub, a folder or a GGUF file."""

import gc
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from decodescope.errors import DecodescopeError, first_line
from decodescope.spec import RunSpec
from decodescope.worker.runtimes import gguf_file, random_weights
from decodescope.worker.runtimes.hub import resolve_revision
from decodescope.worker.runtimes.model import Model
from decodescope.worker.runtimes.progress import Report, progress_bar_class
from decodescope.worker.vocabulary import Vocabulary

_LOAD_ERRORS = (OSError, ValueError, KeyError, ImportError, SafetensorError)


# Weights made in inference mode could not be compiled or tied.
@torch.inference_mode(False)
def load_model(spec: RunSpec, device: torch.device, report: Report) -> Model:
    if device.type == "cuda":
        # CUDA events are recorded on the current device.
        torch.cuda.set_device(device)
    label = "Making random weights" if spec.random_weights else "Loading the model"
    report(label, None)
    source, dtype = locate(spec), str(spec.dtype)
    notes: tuple[str, ...] = (random_weights.NOTE,) if spec.random_weights else ()
    more_eos_ids: tuple[int, ...] = ()
    if "gguf_file" in source:
        plan = gguf_file.plan_loading(Path(spec.model).expanduser(), spec.dtype, device)
        dtype, label, more_eos_ids = plan.dtype, plan.label, plan.eos_ids
        notes += (plan.note,)
        report(label, None)

    bar = progress_bar_class(label, report)
    transformers.logging.set_tqdm_hook(lambda _, args, kwargs: bar(*args, **kwargs))
    try:
        if spec.random_weights:
            module = random_weights.random_model(source, dtype, device)
        else:
            module = _load_weights(spec, source | {"dtype": dtype, "tqdm_class": bar}, device)
        tokenizer = _load_tokenizer(source)
        eos = module.generation_config.eos_token_id
        if tokenizer is None and spec.random_weights:
            size = module.config.get_text_config(decoder=True).vocab_size
            tokenizer, eos = random_weights.stand_in_tokenizer(size), None
            notes += (random_weights.STAND_IN_NOTE,)
    except _LOAD_ERRORS as error:
        raise DecodescopeError(_explain(spec, error)) from error
    if tokenizer is None:
        raise DecodescopeError(
            f"{spec.model} has no tokenizer that can be read. Put its tokenizer files beside it."
        )
    eos = tokenizer.eos_token_id if eos is None else eos
    eos_ids = [eos] if isinstance(eos, int) else eos or []
    vocabulary = Vocabulary.of(tokenizer, tuple(dict.fromkeys([*eos_ids, *more_eos_ids])))
    return Model(module, vocabulary, source.get("revision"), notes)


def locate(spec: RunSpec) -> dict[str, Any]:
    """The arguments with which transformers finds the model."""
    path, more = Path(spec.model).expanduser(), {}
    name = str(path)
    if path.suffix.lower() == ".gguf" and path.is_file():
        name, more = str(path.parent), {"gguf_file": path.name}
    elif path.suffix.lower() == ".json" and path.is_file():
        if not spec.random_weights:
            raise DecodescopeError(
                f"{spec.model} is only a config. Give its folder, or ask for random weights."
            )
    elif not path.exists() and not _looks_like_path(spec.model):
        name, more = spec.model, {"revision": resolve_revision(spec.model, spec.revision)}
    elif not (path / "config.json").is_file():
        problem = "is not a .gguf file or a folder with a config.json"
        raise DecodescopeError(
            f"The model {spec.model} {problem if path.exists() else 'does not exist'}. "
            "Give a hub id, a transformers model folder or a .gguf file."
        )
    return {
        "pretrained_model_name_or_path": name,
        "trust_remote_code": spec.trust_remote_code,
    } | more


def _looks_like_path(model: str) -> bool:
    suffixes = (".gguf", ".json")
    return model.startswith((".", "~", "/")) or "\\" in model or model.lower().endswith(suffixes)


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


def _load_tokenizer(source: dict[str, Any]) -> Any:
    """None where there is none. transformers then raises, or makes up an empty one."""
    path = Path(source["pretrained_model_name_or_path"])
    if path.is_file():
        if path.name != "config.json":
            return None
        source = source | {"pretrained_model_name_or_path": str(path.parent)}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(**source)
    except ValueError as error:
        if "instantiate the backend tokenizer" in str(error):
            return None
        raise
    return tokenizer if len(tokenizer) > len(tokenizer.added_tokens_decoder) else None


def _explain(spec: RunSpec, error: Exception) -> str:
    if "trust_remote_code" in str(error) and not spec.trust_remote_code:
        return (
            f"{spec.model} ships Python code of its own, which would run with your rights. If you "
            'trust it, tick "Run its own code" or pass --trust-remote-code.'
        )
    if "Unrecognized configuration class" in str(error):
        return f"{spec.model} is not a causal language model. Choose one that generates text."
    return (
        f"Cannot load {spec.model}: {first_line(error).rstrip('.')}. "
        "Check that the model is complete and that transformers supports it."
    )
