"""What decodescope needs of a grammar engine."""

from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from decodescope.spec import Grammar

# One bit a token, lowest bit first.
Mask: TypeAlias = NDArray[np.int32]


class Matcher(Protocol):
    """A position in a grammar. Every method raises GrammarError where the engine fails."""

    def fill_mask(self, mask: Mask) -> None: ...

    def advance(self, token: int) -> None: ...

    def is_complete(self) -> bool:
        """Whether the text so far is a sentence of the grammar."""

    def fork(self) -> "Matcher":
        """A copy that goes on by itself."""


class GrammarEngine(Protocol):
    """Prepared once for a vocabulary."""

    def compile(self, grammar: Grammar) -> Matcher:
        """A new matcher, sharing no cache with earlier ones."""

    def notes(self, grammar: Grammar) -> list[str]:
        """Ways in which this engine is known to change the meaning of this kind of grammar."""
