"""What the decode loop needs of a model."""

from typing import NamedTuple, Protocol

import torch


class CacheShape(NamedTuple):
    slots: int
    # Tokens in a row.
    capacity: int
    # How many tokens a row may be given at once. Others are padded to the next of these.
    widths: tuple[int, ...] = (1,)
    # Whether a rewind may undo several calls, as a draft model's does.
    rewinds_steps: bool = False
    hidden: bool = False


class Runtime(Protocol):
    """Holds one row a request. Logits are float32 [tokens, vocabulary], until the next call."""

    name: str
    device: torch.device
    # If they are needed, the last layer's states at each token of the last call.
    hidden: torch.Tensor

    @property
    def cached_tokens(self) -> int: ...

    def admit(self, prompt_ids: list[int], rewindable: bool = False) -> torch.Tensor:
        """Read a prompt into a new last row, and give the logits after it."""

    def forward(self, tokens: list[list[int]]) -> torch.Tensor:
        """Give each row its next tokens, and get the logits after every one."""

    def rewind(self, counts: list[int]) -> None:
        """Forget so many of each row's last tokens."""

    def release(self, row: int) -> None:
        """Forget a row. The last row takes its place, so that no gap is computed."""

    def reset(self) -> None:
        """Forget every row."""

    def cache_bytes(self) -> tuple[int, int]:
        """The bytes of cache in use, and those set aside."""
