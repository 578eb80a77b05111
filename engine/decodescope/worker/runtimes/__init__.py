"""What the decode loop needs of a model."""

from typing import Protocol

import torch

from decodescope.info import ModelInfo
from decodescope.worker.vocabulary import Vocabulary


class Runtime(Protocol):
    device: torch.device
    vocabulary: Vocabulary
    info: ModelInfo
    notes: tuple[str, ...]

    def forward(self, ids: list[int]) -> torch.Tensor:
        """Take in the next tokens; give float32 logits [1, width] for the one after them."""

    def reset(self) -> None:
        """Forget the tokens so far."""
