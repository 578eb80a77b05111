"""Runs a whole batch in one pass over a static cache, in shapes that a CUDA graph can hold."""

from collections.abc import Callable
from functools import partial
from itertools import chain, product, starmap
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache

from decodescope.worker.device import upload, upload_into
from decodescope.worker.models.runtime import CacheShape
from decodescope.worker.models.transformers.model import Model
from decodescope.worker.models.transformers.runtimes.attention import (
    grouped_attention,
    split_attention,
)
from decodescope.worker.models.transformers.runtimes.slot_cache import SlotCache, attention_mask
from decodescope.worker.timing.stalls import torch_helpers

# Reads the runtime's inputs, and writes its logits.
Step: TypeAlias = Callable[[], Tensor]

_ROW_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192)
_LENGTHS = tuple(2**power for power in range(8, 24))


class _Shape(NamedTuple):
    width: int
    rows: int
    length: int


class StaticRuntime:
    name = "static cache"

    def __init__(self, model: Model, cache_shape: CacheShape, own_kernels: bool = False) -> None:
        self._own_kernels = own_kernels
        self.device = model.device
        self.hidden = torch.empty(0)
        self._model, self._cache_shape = model, cache_shape
        self._windows = _attention_windows(model)
        logits, examples = self._read([0])
        self._cache = SlotCache(examples, cache_shape.slots, cache_shape.capacity)
        self._lengths: list[int] = []
        # Each row's tokens, then their positions.
        shape = (2, cache_shape.slots, max(cache_shape.widths))
        self._inputs = torch.zeros(shape, dtype=torch.long, device=self.device)
        most = cache_shape.slots * max(cache_shape.widths)
        self._logits = logits.new_zeros(most, logits.shape[1], dtype=torch.float32)
        self._states = (
            model.hidden.new_zeros(most, model.hidden.shape[1]) if cache_shape.hidden else None
        )
        self._cache_positions = torch.arange(cache_shape.capacity, device=self.device)
        self._steps: dict[_Shape, Step] = {}

    @property
    def cached_tokens(self) -> int:
        return sum(self._lengths)

    def admit(self, prompt_ids: list[int], rewindable: bool = False) -> Tensor:
        logits, states = self._read(prompt_ids)
        self._cache.write_prompt(len(self._lengths), states)
        self._lengths.append(len(prompt_ids))
        if self._cache_shape.hidden:
            self.hidden = self._model.hidden
        return logits.float()

    def forward(self, tokens: list[list[int]]) -> Tensor:
        sizes = list(map(len, tokens))
        shape, real = self._set_inputs(sizes, list(chain.from_iterable(tokens)))
        return self._run(shape, real)

    def forward_one(self, tokens: Tensor) -> Tensor:
        shape, real = self._set_inputs([1] * len(tokens), [0] * len(tokens))
        self._inputs[0, : len(tokens), 0] = tokens
        return self._run(shape, real)

    def _set_inputs(self, sizes: list[int], ids: list[int]) -> tuple[_Shape, NDArray[np.bool_]]:
        """The step's shape, and which of its rows' tokens are not padding."""
        shape = self._fitting(max(sizes), len(sizes), max(self._lengths))
        # Padding rows write to the start of free rows, so they need no slot of their own.
        inputs = np.zeros(self._inputs.shape, np.int64)
        inputs[1] = np.arange(inputs.shape[2])
        inputs[1, : len(sizes)] += np.array(self._lengths)[:, None]
        real = np.arange(shape.width) < np.array(sizes)[:, None]
        inputs[0, : len(sizes), : shape.width][real] = ids
        upload_into(self._inputs, inputs)
        self._lengths = [length + size for length, size in zip(self._lengths, sizes, strict=True)]
        return shape, real

    def _run(self, shape: _Shape, real: NDArray[np.bool_]) -> Tensor:
        logits = self._steps[shape]() if self._steps else self._step(*shape)
        wanted = slice(real.size) if real.all() else upload(np.flatnonzero(real), self.device)
        if self._states is not None:
            self.hidden = self._states[
                wanted if isinstance(wanted, slice) else wanted.to(self._states.device)
            ]
        return logits[wanted]

    def rewind(self, counts: list[int]) -> None:
        self._lengths = [
            length - count for length, count in zip(self._lengths, counts, strict=True)
        ]

    def release(self, row: int) -> None:
        last = len(self._lengths) - 1
        # Drafts and padding were written past each row's end.
        written = max(self._lengths[row], self._lengths[last]) + 2 * (
            max(self._cache_shape.widths) - 1
        )
        self._cache.move(last, row, written)
        self._lengths[row] = self._lengths[last]
        self._lengths.pop()

    def reset(self) -> None:
        self._cache.clear()
        self._lengths = []

    def helper_threads(self) -> list[int]:
        return torch_helpers() if self.device.type == "cpu" else []

    def cache_bytes(self) -> tuple[int, int]:
        return self.cached_tokens * self._cache.token_bytes, self._cache.reserved_bytes

    def fix_shapes(self, prepare: Callable[[Step, float], Step], compiled: bool = False) -> None:
        """From now on pad each step to one of a few shapes. `prepare` also gets its progress."""
        slots, capacity = self._cache_shape.slots, self._cache_shape.capacity
        row_counts = [*(count for count in _ROW_COUNTS if count < slots), slots]
        # The capacity is a little over a round number where it has room for drafts.
        lengths = [*(length for length in _LENGTHS if length < 0.75 * capacity), capacity]
        shapes = list(
            starmap(_Shape, product(sorted({*self._cache_shape.widths}), row_counts, lengths))
        )
        # Each step is tried on these. Token 0 would not do: as padding, its logits can all be 0.
        self._inputs[0] = self._model.tokenizer.encode(" the", add_special_tokens=False)[-1]
        self._inputs[1] = self._cache_positions[: self._inputs.shape[2]]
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
        logits, _ = self._model(inputs[:1], inputs[1:], 1, **{self._model.cache_name: cache})
        return logits, [state for layer in cache.layers for state in (layer.keys, layer.values)]

    def _fitting(self, width: int, rows: int, longest: int) -> _Shape:
        if not self._steps:
            return _Shape(width, rows, longest + width)
        return next(
            shape
            for shape in self._steps
            if shape.width >= width and shape.rows >= rows and shape.length >= longest + shape.width
        )

    def _step(self, width: int, rows: int, length: int) -> Tensor:
        ids, positions = self._inputs[0, :rows, :width], self._inputs[1, :rows, :width]
        self._cache.aim(positions, length)
        masks = {
            kind: attention_mask(
                positions, self._cache_positions[:length], window, self._model.module.dtype
            )
            for kind, window in self._windows.items()
        }
        mask = masks if len(masks) > 1 else masks.popitem()[1]
        cache = {self._model.cache_name: self._cache}
        attention = split_attention(positions) if self._own_kernels else grouped_attention
        logits, _ = self._model(
            ids, positions, width, attention_mask=mask, slot_attention=attention, **cache
        )
        if self._states is not None:
            self._states[: rows * width] = self._model.hidden
        return self._logits[: rows * width].copy_(logits)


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
    only_kind = "sliding_attention" if window else "full_attention"
    kinds = getattr(config, "layer_types", None) or [only_kind]
    if other := set(kinds) - set(known):
        raise NotImplementedError(f"it has {other.pop()} layers")
    return {kind: known[kind] for kind in kinds}
