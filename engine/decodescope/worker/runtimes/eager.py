"""A transformers model, called step by step with its own cache."""

import inspect
from typing import Any

import torch

from decodescope.info import ModelInfo
from decodescope.worker.vocabulary import Vocabulary

# What model families and transformers versions call the state carried between steps.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class EagerRuntime:
    def __init__(
        self, model: Any, vocabulary: Vocabulary, revision: str | None, notes: tuple[str, ...] = ()
    ) -> None:
        self.device: torch.device = model.device
        self.vocabulary = vocabulary
        self.notes = notes
        config = model.config.get_text_config(decoder=True)
        context_length = getattr(config, "max_position_embeddings", None) or 0
        self.info = ModelInfo(
            revision=revision,
            architecture=type(model).__name__,
            parameters=model.num_parameters(),
            device=str(model.device),
            dtype=str(model.dtype).removeprefix("torch."),
            context_length=context_length if context_length > 0 else None,
            eos_ids=vocabulary.eos_ids,
        )
        self._model = model
        self._accepted = inspect.signature(model.forward).parameters
        self.reset()

    def reset(self) -> None:
        self._ids: list[int] = []
        self._cache: dict[str, Any] = {}

    def forward(self, ids: list[int]) -> torch.Tensor:
        self._ids += ids
        # A model that returns no cache must read everything again.
        unseen = ids if self._cache else self._ids
        options: dict[str, Any] = {"use_cache": True}
        if "logits_to_keep" in self._accepted:
            options["logits_to_keep"] = 1
        if "position_ids" in self._accepted:
            end = len(self._ids)
            options["position_ids"] = torch.arange(end - len(unseen), end, device=self.device)[None]
        inputs = torch.tensor([unseen], device=self.device)
        output = self._model(input_ids=inputs, **self._cache, **options)
        self._cache = {name: value for name, value in output.items() if name in _CACHE_NAMES}
        logits: torch.Tensor = output.logits[:, -1].float()
        return logits
