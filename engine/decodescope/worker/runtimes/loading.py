"""Loads a transformers model from the hub, a folder or a GGUF file."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from decodescope.errors import DecodescopeError, first_line
from decodescope.spec import RunSpec
from decodescope.worker.runtimes import gguf_file
from decodescope.worker.runtimes.eager import EagerRuntime
from decodescope.worker.runtimes.hub import resolve_revision
from decodescope.worker.runtimes.progress import Report, progress_bar_class
from decodescope.worker.vocabulary import Vocabulary


def load_runtime(spec: RunSpec, device: torch.device, report: Report) -> EagerRuntime:
    if device.type == "cuda":
        # CUDA events are recorded on the current device.
        torch.cuda.set_device(device)
    path = Path(spec.model).expanduser()
    source: dict[str, Any] = {
        "pretrained_model_name_or_path": str(path),
        "trust_remote_code": spec.trust_remote_code,
    }
    dtype: str = spec.dtype
    label = "Loading the model"
    notes: tuple[str, ...] = ()
    more_eos_ids: tuple[int, ...] = ()
    report(label, None)
    if path.suffix.lower() == ".gguf" and path.is_file():
        plan = gguf_file.plan_loading(path, spec.dtype, device)
        source |= {"pretrained_model_name_or_path": str(path.parent), "gguf_file": path.name}
        dtype, label, notes, more_eos_ids = plan.dtype, plan.label, (plan.note,), plan.eos_ids
        report(label, None)
    elif not path.exists() and not _looks_like_path(spec.model):
        source["pretrained_model_name_or_path"] = spec.model
        source["revision"] = resolve_revision(spec.model, spec.revision)
    elif not (path / "config.json").is_file():
        problem = "is not a .gguf file or a folder with a config.json"
        raise DecodescopeError(
            f"The model {spec.model} {problem if path.exists() else 'does not exist'}. "
            "Give a hub id, a transformers model folder or a .gguf file."
        )

    model, tokenizer = _load(spec, source, dtype, device, progress_bar_class(label, report))
    eos = model.generation_config.eos_token_id
    eos = tokenizer.eos_token_id if eos is None else eos
    eos_ids = [eos] if isinstance(eos, int) else eos or []
    vocabulary = Vocabulary.of(tokenizer, tuple(dict.fromkeys([*eos_ids, *more_eos_ids])))
    return EagerRuntime(model, vocabulary, source.get("revision"), notes)


def _looks_like_path(model: str) -> bool:
    return model.startswith((".", "~", "/")) or "\\" in model or model.lower().endswith(".gguf")


def _load(
    spec: RunSpec, source: dict[str, Any], dtype: str, device: torch.device, bar: type[Any]
) -> tuple[Any, Any]:
    transformers.logging.set_tqdm_hook(lambda _, args, kwargs: bar(*args, **kwargs))
    model_class: Any = transformers.AutoModelForCausalLM
    try:
        model, loading = model_class.from_pretrained(
            **source, dtype=dtype, device_map=device, output_loading_info=True, tqdm_class=bar
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(**source)
    except (OSError, ValueError, KeyError, ImportError, SafetensorError) as error:
        raise DecodescopeError(_explain(spec, error)) from error
    # transformers fills gaps with random weights, and makes up an empty tokenizer.
    if missing := sorted(loading["missing_keys"]):
        raise DecodescopeError(
            f"{spec.model} lacks {len(missing)} weights of a {type(model).__name__}, such as "
            f"{missing[0]}. Choose a complete causal language model."
        )
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise DecodescopeError(f"{spec.model} has no tokenizer. Put its tokenizer files beside it.")
    return model, tokenizer


def _explain(spec: RunSpec, error: Exception) -> str:
    if "trust_remote_code" in str(error) and not spec.trust_remote_code:
        return (
            f"{spec.model} ships Python code of its own, which would run with your rights. If you "
            'trust it, tick "Run the model\'s own code" or pass --trust-remote-code.'
        )
    if "Unrecognized configuration class" in str(error):
        return f"{spec.model} is not a causal language model. Choose one that generates text."
    return (
        f"Cannot load {spec.model}: {first_line(error).rstrip('.')}. "
        "Check that the model is complete and that transformers supports it."
    )
