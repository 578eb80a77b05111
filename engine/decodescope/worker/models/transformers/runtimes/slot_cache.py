"""A key-value cache that is allocated once, with one row a request, each at its own length."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache

from decodescope.worker.device import free_memory

# The rest is for activations, logits and the probe.
_SHARE_OF_FREE_MEMORY = 0.7


class SlotCache(Cache):
    def __init__(self, examples: list[Tensor], slots: int, capacity: int) -> None:
        """`examples` are one token's keys and values, layer by layer."""
        super().__init__(layers=[])
        self.token_bytes = sum(example.nbytes for example in examples)
        self.reserved_bytes = self.token_bytes * slots * capacity
        for device in {example.device for example in examples}:
            needed = (
                sum(example.nbytes for example in examples if example.device == device)
                * slots
                * capacity
            )
            if needed > _SHARE_OF_FREE_MEMORY * free_memory(device):
                raise MemoryError(f"{slots} rows of {capacity:,} tokens do not fit in memory")
        self._tensors = [
            example.new_zeros(slots, example.shape[1], capacity, example.shape[3])
            for example in examples
        ]

    def write_prompt(self, row: int, states: list[Tensor]) -> None:
        for tensor, state in zip(self._tensors, states, strict=True):
            tensor[row, :, : state.shape[2]] = state[0]

    def move(self, source: int, target: int, length: int) -> None:
        for tensor in self._tensors:
            if source != target:
                tensor[target, :, :length] = tensor[source, :, :length]
            # A mask hides what a request left behind, unless that is NaN.
            tensor[source, :, :length] = 0

    def clear(self) -> None:
        for tensor in self._tensors:
            tensor.zero_()

    def aim(self, positions: Tensor, length: int, first_row: int = 0) -> None:
        """Where the next step writes in each row, and how many tokens it reads back."""
        self._first_row = first_row
        self._rows = torch.arange(len(positions), device=positions.device)[:, None]
        self._positions, self._length = positions, length

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        return self._write(2 * layer_idx, key_states), self._write(2 * layer_idx + 1, value_states)

    def get_seq_length(self, layer_idx: int = 0) -> NoReturn:
        raise NotImplementedError("the model assumes that all rows have one length")

    def _write(self, index: int, states: Tensor) -> Tensor:
        tensor = self._tensors[index][self._first_row :]
        # On a CPU, `scatter_` would convert all of a 16-bit cache to float32 and back.
        rows, positions = self._rows.to(tensor.device), self._positions.to(tensor.device)
        tensor[rows, :, positions] = states.transpose(1, 2).to(tensor.dtype)
        return tensor[: len(states), :, : self._length]


def attention_mask(
    positions: Tensor, cache_positions: Tensor, window: int | None, dtype: torch.dtype
) -> Tensor:
    """For tokens at `positions` [rows, width], over `cache_positions`."""
    age = positions[:, None, :, None] - cache_positions
    hidden = (age < 0) | (age >= window) if window else age < 0
    return torch.zeros_like(age, dtype=dtype).masked_fill(hidden, torch.finfo(dtype).min)
