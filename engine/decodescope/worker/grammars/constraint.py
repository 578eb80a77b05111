"""What the decode loop needs of a grammar engine."""

import math
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from decodescope.spec import Grammar


class Matcher(Protocol):
    """A position in a grammar. Every method raises GrammarError where the engine fails."""

    # One bit a token, lowest bit first; rewritten by `compute_mask`.
    mask: NDArray[np.uint8]

    def compute_mask(self) -> None: ...

    def advance(self, token: int) -> None: ...

    def is_complete(self) -> bool:
        """Whether the text so far is a sentence of the grammar."""


class GrammarEngine(Protocol):
    """Prepared once for a vocabulary."""

    def compile(self, grammar: Grammar) -> Matcher:
        """A new matcher, sharing no cache with earlier ones."""

    def notes(self, grammar: Grammar) -> list[str]:
        """Ways in which this engine is known to change the meaning of this kind of grammar."""


class Constraint:
    """Turns a matcher's mask into a bias for the logits."""

    def __init__(self, matcher: Matcher, eos_ids: tuple[int, ...], device: torch.device) -> None:
        self.compute_mask = matcher.compute_mask
        self.advance = matcher.advance
        self.is_complete = matcher.is_complete
        self._mask = torch.from_numpy(matcher.mask)
        self._eos_ids = torch.tensor(eos_ids, device=device)
        # Looking up eight biases for each byte of the mask is quicker than unpacking its bits.
        bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
        self._bias_of_byte = torch.where(bits == 1, 0.0, -math.inf).to(device)

    def bias(self) -> torch.Tensor:
        """[1, vocabulary, rounded up]: 0 for an allowed token and -inf for the rest."""
        mask = self._mask.to(self._bias_of_byte.device).int()
        bias = self._bias_of_byte.index_select(0, mask).view(1, -1)
        # An engine may allow an EOS token because its spelling happens to fit the grammar.
        if not self.is_complete():
            bias.index_fill_(-1, self._eos_ids, -math.inf)
        return bias
