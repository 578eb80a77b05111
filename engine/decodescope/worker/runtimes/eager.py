"""Runs any model with its own cache, and so each request by itself."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from decodescope.worker.device import upload
from decodescope.worker.runtimes.model import Model


@dataclass
class _Row:
    ids: list[int] = field(default_factory=list)
    cache: dict[str, Any] = field(default_factory=dict)


class EagerRuntime:
    name = "eager"

    def __init__(self, model: Model) -> None:
        self.device = model.device
        self._model = model
        self._rows: list[_Row] = []

    @property
    def cached_tokens(self) -> int:
        return sum(len(row.ids) for row in self._rows)

    def admit(self, prompt_ids: list[int]) -> torch.Tensor:
        self._rows.append(_Row())
        return self._extend(self._rows[-1], prompt_ids)

    def forward(self, tokens: list[int]) -> torch.Tensor:
        pairs = zip(self._rows, tokens, strict=True)
        return torch.cat([self._extend(row, [token]) for row, token in pairs])

    def release(self, row: int) -> None:
        self._rows[row] = self._rows[-1]
        self._rows.pop()

    def reset(self) -> None:
        self._rows = []

    def cache_bytes(self) -> tuple[int, int]:
        held = _tensor_bytes([row.cache for row in self._rows])
        return held, held

    def _extend(self, row: _Row, ids: list[int]) -> torch.Tensor:
        # A model that returns no cache must read everything again.
        start = len(row.ids) if row.cache else 0
        row.ids += ids
        inputs = upload(np.array([row.ids[start:], range(start, len(row.ids))]), self.device)
        logits, row.cache = self._model(inputs[:1], inputs[1:], **row.cache)
        return logits.float()


def _tensor_bytes(held: object, depth: int = 7) -> int:
    """Each family keeps its cache's tensors in a structure of its own."""
    if isinstance(held, torch.Tensor):
        return held.nbytes
    if not isinstance(held, list | tuple):
        held = (held if isinstance(held, dict) else getattr(held, "__dict__", {})).values()
    return sum(_tensor_bytes(part, depth - 1) for part in held) if depth else 0
