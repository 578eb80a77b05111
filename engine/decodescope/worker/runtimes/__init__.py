"""What the decode loop needs of a model."""

from typing import Protocol

import torch


class Runtime(Protocol):
    """Holds one row a request. Logits are float32 [rows, vocabulary], until the next call."""

    name: str
    device: torch.device

    @property
    def cached_tokens(self) -> int: ...

    def admit(self, prompt_ids: list[int]) -> torch.Tensor:
        """Read a prompt into a new last row, and give that row's logits."""

    def forward(self, tokens: list[int]) -> torch.Tensor:
        """Give each row its next token."""

    def release(self, row: int) -> None:
        """Forget a row. The last row takes its place, so that no gap is computed."""

    def reset(self) -> None:
        """Forget every row."""

    def cache_bytes(self) -> tuple[int, int]:
        """The bytes of cache in use, and those set aside."""
