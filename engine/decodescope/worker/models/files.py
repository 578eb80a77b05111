"""What can be read of a model without its weights, such as the settings that it recommends."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH, read_text
from decodescope.spec.declaration import Changes
from decodescope.spec.own_settings import SAMPLER_KEYS, checked_own
from decodescope.spec.pasted.ollama_model import settings_of
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.models.gguf_files import GgufFiles
from decodescope.worker.models.gguf_header import GgufHeader
from decodescope.worker.tokenization.token_table import TokenTable
from decodescope.worker.tokenization.vocabulary import Vocabulary

# Each as generation_config.json names it, and as GGUF does.
_NAMES = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class ModelFiles(NamedTuple):
    tokenizer: Any
    table: TokenTable
    vocabulary: Vocabulary
    # These two are None if the files do not tell.
    architecture: str | None
    context_length: int | None
    recommended: Changes


def recommended_by_gguf(header: GgufHeader) -> Changes:
    values = {name: header.metadata.get(f"general.sampling.{key}") for name, key in _NAMES.items()}
    # They are stored as float32.
    return _usable(
        {
            name: round(value, 6) if isinstance(value, float) else value
            for name, value in values.items()
        }
    )


def recommended_by_config(spec: RunSpec, source: dict[str, Any]) -> Changes:
    """Refuses a broken file, which transformers would pass over, and lose its end tokens."""
    from transformers.utils.hub import cached_file

    try:
        folder, revision = source["pretrained_model_name_or_path"], source.get("revision")
        file = (
            None
            if Path(folder).is_file()
            else cached_file(folder, "generation_config.json", revision=revision)
        )
    except OSError:
        file = None
    if not file:
        return {}
    try:
        config = dict(json.loads(read_text(Path(file), MAX_TEXT_LENGTH)))
    except (ValueError, TypeError) as error:
        raise DecodescopeError(
            f"The generation_config.json of {spec.model} is cut off or damaged ({error}), and "
            "it names the tokens that end an output. Download it again."
        ) from error
    if config.get("do_sample") is False:
        config = {"temperature": 0, "repetition_penalty": config.get("repetition_penalty")}
    return _usable({"temperature": 1} | config if config.get("do_sample") else config)


def _usable(values: dict[str, Any]) -> Changes:
    settings: Changes = {}
    for name in _NAMES:
        with suppress(DecodescopeError):
            settings |= checked_own({f"sampling.{name}": values.get(name)})
    return settings


def recommended_by_files(files: GgufFiles, header: GgufHeader) -> Changes:
    """Ollama keeps a model's parameters beside the file, and reads none from it."""
    if not files.ollama:
        return recommended_by_gguf(header)
    return {key: value for key, value in settings_of(files.ollama).items() if key in SAMPLER_KEYS}
