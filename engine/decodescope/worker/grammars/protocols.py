"""What decodescope needs of a grammar engine."""

from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from decodescope.spec.groups.grammar import Grammar

# One bit a token, lowest bit first.
Mask: TypeAlias = NDArray[np.int32]


class Matcher(Protocol):
    """A position in a grammar. Every method raises GrammarError where the engine fails.

    EOS is the caller's: it is never passed in, and its bits in a mask mean nothing. Engines differ
    too much over it, and `is_complete` says all that is needed.
    """

    def fill_mask(self, mask: Mask) -> None: ...

    def allows(self, tokens: list[int]) -> list[bool]:
        """What the mask would say of each, without computing it."""

    def advance(self, token: int) -> None:
        """Take an allowed token. Another may abort the process."""

    def is_complete(self) -> bool:
        """Whether the text so far is a sentence of the grammar."""

    def fork(self) -> "Matcher":
        """A copy that goes on by itself."""

    def rollback(self, count: int) -> None:
        """Undo the last tokens. Raises NotImplementedError where the engine cannot."""

    def fits(self, token: int) -> bool:
        """Whether the grammar takes the token's text, even if the mask wants it split otherwise."""
        return self.allows([token])[0]

    def takes_special(self, token: int) -> bool:
        """Whether `allows` can be asked about this token, which is no text. The rest are barred."""
        return False

    def is_waiting(self) -> bool:
        """Whether the model is still free, before the text that the grammar starts after."""
        return False


class GrammarEngine(Protocol):
    """Prepared once for a vocabulary."""

    def compile(self, grammar: Grammar) -> Matcher:
        """A new matcher, sharing no cache with earlier ones."""

    def notes(self, grammar: Grammar) -> list[str]:
        """Ways in which this engine is known to change the meaning of this kind of grammar."""
