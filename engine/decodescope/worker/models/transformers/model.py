"""A loaded transformers model."""

import inspect
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
import transformers

from decodescope.session.info import LoadedModelInfo
from decodescope.spec.declaration import Changes
from decodescope.worker.tokenization.token_table import TokenTable
from decodescope.worker.tokenization.vocabulary import Vocabulary

# What model families and transformers versions call the state carried between steps.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


def context_length(config: Any) -> int | None:
    length = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None) or 0
    return length if length > 0 else None


def auto_class(config: Any) -> Any:
    """A wrapper for pictures and text is no causal language model by name, but writes as one."""
    is_wrapper = (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and not config.is_encoder_decoder
    )
    return (
        transformers.AutoModelForImageTextToText
        if is_wrapper
        else transformers.AutoModelForCausalLM
    )


class Model:
    def __init__(
        self,
        module: Any,
        tokenizer: Any,
        table: TokenTable,
        revision: str | None,
        notes: tuple[str, ...] = (),
        recommended: Changes | None = None,
    ) -> None:
        self.module = module
        self.tokenizer = tokenizer
        self.device: torch.device = module.device
        self.devices = list(dict.fromkeys(parameter.device for parameter in module.parameters()))
        self.table = table
        self.vocabulary = Vocabulary.of(tokenizer, table.eos_ids)
        self.embedding_count = len(self.vocabulary)
        # A model's own code need not say where its embeddings are.
        with suppress(NotImplementedError, AttributeError):
            self.embedding_count = len(module.get_input_embeddings().weight)
        self.notes = notes
        self.config = module.config.get_text_config(decoder=True)
        self.accepted = inspect.signature(module.forward).parameters
        self.info = LoadedModelInfo(
            revision=revision,
            architecture=type(module).__name__,
            parameters=module.num_parameters(),
            device="+".join(map(str, self.devices)),
            dtype=str(module.dtype).removeprefix("torch."),
            context_length=context_length(self.config),
            eos_ids=table.eos_ids,
            recommended=recommended or {},
        )

    def __call__(
        self, ids: torch.Tensor, positions: torch.Tensor, keep: int = 1, **inputs: Any
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        """The logits after each row's last `keep` tokens, and the cache to pass in next time."""
        if "logits_to_keep" in self.accepted:
            inputs["logits_to_keep"] = keep
        if "position_ids" in self.accepted:
            # Padding and drafts may lie past the context, where learned positions end.
            last = self.info.context_length
            inputs["position_ids"] = positions.clamp_max(last - 1) if last else positions
        output = self.module(input_ids=ids, use_cache=True, **inputs)
        cache = {name: value for name, value in output.items() if name in CACHE_NAMES}
        # Logits past the vocabulary are padding that no token stands for.
        return output.logits[:, -keep:, : len(self.vocabulary)].flatten(0, 1), cache

    @cached_property
    def long_rope_after(self) -> int | None:
        """Under LongRoPE, the length past which every position gets other angles."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        is_long = rope.get("rope_type") == "longrope"
        return int(rope["original_max_position_embeddings"]) if is_long else None

    @property
    def cache_name(self) -> str:
        return next(name for name in CACHE_NAMES if name in self.accepted)

    def watch_hidden(self) -> None:
        """From now on `hidden` holds the last layer's states at each token of the last call."""
        if not hasattr(self, "hidden"):
            self.hidden = torch.empty(0)
            self.module.get_decoder().register_forward_hook(self._keep_hidden)

    def _keep_hidden(self, module: Any, inputs: Any, output: Any) -> None:
        self.hidden = output[0].flatten(0, 1)
