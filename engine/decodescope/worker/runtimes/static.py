"""Runs a whole batch in one pass over a static cache, in shapes that a CUDA graph can hold."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from decodescope.worker.device import upload
from decodescope.worker.runtimes.model import CACHE_NAMES, Model
from decodescope.worker.runtimes.slot_cache import SlotCache

# Reads the runtime's inputs, and writes its logits.
Step: TypeAlias = Callable[[], Tensor]

_ROW_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192)
_LENGTHS = tuple(2**power for power in range(8, 24))


class StaticRuntime:
    name = "static cache"

    def __init__(self, model: Model, slots: int, capacity: int) -> None:
        self.device = model.device
        self._model = model
        self._windows = _attention_windows(model)
        self._cache_name = next(name for name in CACHE_NAMES if name in model.accepted)
        logits, examples = self._read([0])
        self._cache = SlotCache(examples, slots, capacity)
        self._lengths: list[int] = []
        # Each row's token, then its position.
        self._inputs = torch.zeros(2, slots, 1, dtype=torch.long, device=self.device)
        self._logits = logits.new_zeros(slots, logits.shape[1], dtype=torch.float32)
        self._places = torch.arange(capacity, device=self.device)
        self._steps: dict[tuple[int, int], Step] = {}

    @property
    def cached_tokens(self) -> int:
        return sum(self._lengths)

    def admit(self, prompt_ids: list[int]) -> Tensor:
        logits, states = self._read(prompt_ids)
        self._cache.write_prompt(len(self._lengths), states)
        self._lengths.append(len(prompt_ids))
        return logits.float()

    def forward(self, tokens: list[int]) -> Tensor:
        rows, length = len(tokens), max(self._lengths) + 1
        # Padding rows write to the start of free rows, so they need no slot of their own.
        inputs = np.zeros(self._inputs.shape, np.int64)
        inputs[:, :rows, 0] = tokens, self._lengths
        self._inputs.copy_(upload(inputs, self.device))
        self._lengths = [each + 1 for each in self._lengths]
        if not self._steps:
            return self._step(rows, length)
        fitting = (step for (r, n), step in self._steps.items() if r >= rows and n >= length)
        return next(fitting)()[:rows]

    def release(self, row: int) -> None:
        last = len(self._lengths) - 1
        self._cache.move(last, row, max(self._lengths[row], self._lengths[last]))
        self._lengths[row] = self._lengths[last]
        self._lengths.pop()

    def reset(self) -> None:
        self._cache.clear()
        self._lengths = []

    def cache_bytes(self) -> tuple[int, int]:
        return self.cached_tokens * self._cache.token_bytes, self._cache.reserved_bytes

    def fix_shapes(self, prepare: Callable[[Step, float], Step], compiled: bool = False) -> None:
        """From now on pad each step to one of a few shapes. `prepare` also gets its progress."""
        slots, capacity = len(self._logits), len(self._places)
        row_counts = [*(count for count in _ROW_COUNTS if count < slots), slots]
        lengths = [*(length for length in _LENGTHS if length < capacity), capacity]
        shapes = [(rows, length) for rows in row_counts for length in lengths]
        step = self._step
        if compiled:
            # Past a few recompiles in one process, torch would silently stop compiling.
            torch.compiler.reset()
            torch._dynamo.config.fail_on_recompile_limit_hit = True
            step = torch.compile(step, dynamic=True)
        # Largest first, so that the smaller graphs can reuse its memory.
        prepared = {
            shape: prepare(partial(step, *shape), done / len(shapes))
            for done, shape in enumerate(reversed(shapes))
        }
        self._steps = {shape: prepared[shape] for shape in shapes}
        self.reset()

    def _read(self, ids: list[int]) -> tuple[Tensor, list[Tensor]]:
        """A prompt's logits, with each layer's keys and values."""
        cache: Any = DynamicCache()
        inputs = upload(np.array([ids, range(len(ids))]), self.device)
        logits, _ = self._model(inputs[:1], inputs[1:], **{self._cache_name: cache})
        return logits, [state for layer in cache.layers for state in (layer.keys, layer.values)]

    def _step(self, rows: int, length: int) -> Tensor:
        ids, positions = self._inputs[0, :rows], self._inputs[1, :rows]
        self._cache.aim(positions, length)
        age = (positions - self._places[:length])[:, None, None]
        dtype = self._model.module.dtype
        masks = {}
        for kind, window in self._windows.items():
            hidden = (age < 0) | (age >= window) if window else age < 0
            masks[kind] = torch.zeros_like(age, dtype=dtype).masked_fill(
                hidden, torch.finfo(dtype).min
            )
        mask = masks if len(masks) > 1 else masks.popitem()[1]
        logits, _ = self._model(
            ids, positions, attention_mask=mask, **{self._cache_name: self._cache}
        )
        return self._logits[:rows].copy_(logits)


def _attention_windows(model: Model) -> dict[str, int | None]:
    """How far back each kind of layer sees. Raises for what a short check would not show."""
    config = model.config
    if not model.module.is_backend_compatible() or "position_ids" not in model.accepted:
        raise NotImplementedError("its attention is of its own kind")
    rope = str(getattr(config, "rope_parameters", ""))
    if "dynamic" in rope or "longrope" in rope:
        raise NotImplementedError("its rotary embedding changes with the length of the text")
    window = getattr(config, "sliding_window", None)
    known = {"full_attention": None, "sliding_attention": window}
    kinds = getattr(config, "layer_types", None) or [list(known)[bool(window)]]
    if other := set(kinds) - set(known):
        raise NotImplementedError(f"it has {other.pop()} layers")
    return {kind: known[kind] for kind in kinds}
