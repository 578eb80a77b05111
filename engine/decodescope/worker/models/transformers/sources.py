"""Finds a model's files and its tokenizer, without its weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from safetensors import SafetensorError

from decodescope.errors import DecodescopeError, first_line
from decodescope.files import expand_home
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.models.files import ModelFiles, recommended_by_config, recommended_by_gguf
from decodescope.worker.models.gguf_files import find_gguf, no_local_revision
from decodescope.worker.models.gguf_header import read_gguf_header
from decodescope.worker.models.hub import resolve_revision
from decodescope.worker.models.transformers.hub_kernels import (
    is_about_hub_kernels,
    needs_hub_kernel,
)
from decodescope.worker.models.transformers.model import context_length
from decodescope.worker.tokenization.token_table import TokenTable
from decodescope.worker.tokenization.vocabulary import Vocabulary


def locate(spec: RunSpec, needs: str = "config.json") -> dict[str, Any]:
    """The arguments with which transformers finds the model."""
    path, more = expand_home(spec.model), {}
    name = str(path)
    if gguf := find_gguf(spec.model, spec.revision):
        if len(gguf.paths) > 1:
            raise DecodescopeError(
                f"transformers cannot read the split GGUF {spec.model}. Use the runtime llama.cpp."
            )
        where = {
            "pretrained_model_name_or_path": str(gguf.path.parent),
            "gguf_file": gguf.path.name,
        }
        return where | {"trust_remote_code": False}
    if path.suffix.lower() == ".json" and path.is_file():
        if not spec.random_weights:
            raise DecodescopeError(
                f"{spec.model} is only a config. Give its folder, or ask for random weights."
            )
    elif not path.exists() and not _looks_like_path(spec.model):
        name, more = spec.model, {"revision": resolve_revision(spec.model, spec.revision)}
    elif not any((path / name).is_file() for name in ("config.json", needs)):
        problem = f"is not a .gguf file or a folder with a {needs}"
        raise DecodescopeError(
            f"The model {spec.model} {problem if path.exists() else 'does not exist'}. "
            "Give a hub id, a transformers model folder or a .gguf file."
        )
    if spec.revision and "revision" not in more:
        raise no_local_revision(spec.model, spec.revision)
    return {
        "pretrained_model_name_or_path": name,
        "trust_remote_code": spec.trust_remote_code,
    } | more


def _looks_like_path(model: str) -> bool:
    suffixes = (".gguf", ".json")
    return model.startswith((".", "~", "/")) or "\\" in model or model.lower().endswith(suffixes)


def load_tokenizer(source: dict[str, Any]) -> Any:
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


def no_tokenizer(spec: RunSpec) -> DecodescopeError:
    return DecodescopeError(
        f"{spec.model} has no tokenizer that can be read. Put its tokenizer files beside it."
    )


def with_table(tokenizer: Any, source: dict[str, Any], eos: Any) -> tuple[Any, TokenTable]:
    """`eos` is what the model's generation settings say. A GGUF file speaks for itself."""
    if "gguf_file" not in source:
        return tokenizer, TokenTable.of_tokenizer(tokenizer, eos)
    table = TokenTable.of_gguf(read_gguf_header(gguf_path(source)).metadata)
    return _mended(tokenizer, table), table


def gguf_path(source: dict[str, Any]) -> Path:
    return Path(source["pretrained_model_name_or_path"], source["gguf_file"])


def read_transformers_files(spec: RunSpec) -> ModelFiles:
    architecture = length = eos = None
    with loading_errors(spec):
        source = locate(spec, needs="tokenizer_config.json")
        if "gguf_file" in source:
            header = read_gguf_header(gguf_path(source))
            architecture, length = header.architecture, header.context_length
            recommended = recommended_by_gguf(header)
        else:
            recommended = recommended_by_config(spec, source)
            # A tokenizer can come without a config, or with one whose code is not trusted.
            with suppress(OSError, ValueError):
                config = transformers.AutoConfig.from_pretrained(**source)
                architecture, length = config.model_type, context_length(config)
                eos = transformers.GenerationConfig.from_model_config(config).eos_token_id
            with suppress(OSError):
                eos = transformers.GenerationConfig.from_pretrained(
                    source["pretrained_model_name_or_path"],
                    revision=source.get("revision") or "main",
                ).eos_token_id
        tokenizer = load_tokenizer(source)
    if tokenizer is None:
        raise no_tokenizer(spec)
    tokenizer, table = with_table(tokenizer, source, eos)
    return ModelFiles(
        tokenizer, table, Vocabulary.of(tokenizer, table.eos_ids), architecture, length, recommended
    )


@contextmanager
def loading_errors(spec: RunSpec) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError, SafetensorError) as error:
        raise DecodescopeError(_explain(spec, error)) from error


def _explain(spec: RunSpec, error: Exception) -> str:
    if is_about_hub_kernels(error):
        return needs_hub_kernel(spec.model)
    if "trust_remote_code" in str(error) and not spec.trust_remote_code:
        return (
            f"{spec.model} ships Python code of its own, which would run with your rights. If you "
            'trust it, tick "Trust remote code", or pass --trust-remote-code and name it on the '
            f"command line{f', with its revision {spec.revision}' if spec.revision else ''}."
        )
    if "Unrecognized configuration class" in str(error):
        return f"{spec.model} is not a causal language model. Choose one that generates text."
    return (
        f"Cannot load {spec.model}: {first_line(error).rstrip('.')}. "
        "Check that the model is complete and that transformers supports it."
    )


def _mended(tokenizer: Any, table: TokenTable) -> Any:
    """transformers builds a faulty tokenizer from a GGUF file."""
    backend = tokenizer.backend_tokenizer
    if "ByteLevel" in str(backend.decoder):
        # transformers 5.17 puts SentencePiece's decoders first, so the tokens would be misread.
        backend.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer if len(tokenizer) <= len(table.texts) else _respelled(tokenizer, table)


def _respelled(tokenizer: Any, table: TokenTable) -> Any:
    """transformers misspells some special tokens, and then adds them again past the vocabulary."""
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    marked = table.special_ids | table.added_ids
    model = description["model"]
    model["vocab"] = {
        table.texts[token] if token in marked else text: token
        for text, token in model["vocab"].items()
    }
    core = tokenizers.Tokenizer.from_str(
        json.dumps(description | {"added_tokens": [], "post_processor": None})
    )
    core.add_tokens(
        [
            tokenizers.AddedToken(
                table.texts[token], special=token in table.special_ids, normalized=False
            )
            for token in sorted(marked)
        ]
    )
    bos = None if table.bos_id is None else table.texts[table.bos_id]
    if table.adds_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            [bos, "$A"], special_tokens=[(bos, table.bos_id)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token=bos,
        eos_token=next((table.texts[token] for token in table.eos_ids), None),
        chat_template=table.chat_template,
    )
