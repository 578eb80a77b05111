"""Runs any model with its own cache, and so each request by itself."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from decodescope.worker.device import upload
from decodescope.worker.models.runtime import CacheShape
from decodescope.worker.models.transformers.model import Model
from decodescope.worker.timing.stalls import torch_helpers


@dataclass
class _Row:
    ids: list[int] = field(default_factory=list)
    cache: dict[str, Any] = field(default_factory=dict)
    rewindable: bool = False


class EagerRuntime:
    name = "eager"

    def __init__(self, model: Model, shape: CacheShape | None = None) -> None:
        self.device = model.device
        self.hidden = torch.empty(0)
        self._model, self._shape = model, shape or CacheShape(1, 0)
        self._rows: list[_Row] = []

    @property
    def cached_tokens(self) -> int:
        return sum(len(row.ids) for row in self._rows)

    def admit(self, prompt_ids: list[int], rewindable: bool = False) -> torch.Tensor:
        self._rows.append(row := _Row(rewindable=rewindable))
        logits = self._extend(row, prompt_ids, keep=1)
        if self._shape.hidden:
            self.hidden = self._model.hidden
        return logits

    def forward(self, tokens: list[list[int]]) -> torch.Tensor:
        logits, states = [], []
        for row, fed in zip(self._rows, tokens, strict=True):
            logits.append(self._advance(row, fed))
            states += [self._model.hidden] if self._shape.hidden else []
        self.hidden = torch.cat(states) if states else self.hidden
        return torch.cat(logits)

    def rewind(self, counts: list[int]) -> None:
        for row, count in zip(self._rows, counts, strict=True):
            if self._changes_angles(len(row.ids) - count, len(row.ids)):
                row.cache = {}
            del row.ids[len(row.ids) - count :]
            for cache in row.cache.values():
                cache.crop(-count)

    def release(self, row: int) -> None:
        self._rows[row] = self._rows[-1]
        self._rows.pop()

    def reset(self) -> None:
        self._rows = []

    def helper_threads(self) -> list[int]:
        return torch_helpers() if self.device.type == "cpu" else []

    def cache_bytes(self) -> tuple[int, int]:
        held = _tensor_bytes([row.cache for row in self._rows])
        return held, held

    def _changes_angles(self, shorter: int, longer: int) -> bool:
        limit = self._model.long_rope_after
        return limit is not None and shorter <= limit < longer

    def _advance(self, row: _Row, ids: list[int]) -> torch.Tensor:
        """Cached keys hold their angles, so the text is read again where those change."""
        if row.cache and not self._changes_angles(len(row.ids), len(row.ids) + len(ids)):
            return self._extend(row, ids, keep=len(ids))
        logits = []
        for token in ids:
            if self._changes_angles(len(row.ids), len(row.ids) + 1):
                row.cache = {}
            logits.append(self._extend(row, [token], keep=1))
        return torch.cat(logits)

    def _extend(self, row: _Row, ids: list[int], keep: int) -> torch.Tensor:
        # A model that returns no cache must read everything again.
        start = len(row.ids) if row.cache else 0
        row.ids += ids
        inputs = upload(np.array([row.ids[start:], range(start, len(row.ids))]), self.device)
        logits, row.cache = self._model(inputs[:1], inputs[1:], keep, **row.cache)
        for cache in row.cache.values() if row.rewindable and not start else ():
            # A sliding window or a recurrent state would otherwise forget what a rewind needs.
            takes_count = bool(inspect.signature(cache.activate_past_recording).parameters)
            count = {"recurrent_states_to_keep": max(self._shape.widths) - 1} if takes_count else {}
            cache.activate_past_recording(**count)
        return logits.float()


def _tensor_bytes(held: object, depth: int = 7) -> int:
    """Each family keeps its cache's tensors in a structure of its own."""
    if isinstance(held, torch.Tensor):
        return held.nbytes
    if not isinstance(held, list | tuple):
        held = (held if isinstance(held, dict) else getattr(held, "__dict__", {})).values()
    return sum(_tensor_bytes(part, depth - 1) for part in held) if depth else 0
