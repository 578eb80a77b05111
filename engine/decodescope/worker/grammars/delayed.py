"""Leaves the model free until a text has come, and then hands over to any engine's matcher."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from decodescope.worker.grammars.protocols import Mask, Matcher
from decodescope.worker.tokenization.vocabulary import Vocabulary


class Trigger:
    """The text to wait for. A state is how many of its bytes the output ends with."""

    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        self._text, self.vocabulary = text.encode(), vocabulary
        last = self._text[-1:]
        candidates = [token for token, piece in enumerate(vocabulary.pieces) if last in piece[:-1]]
        # In each state, the tokens that finish the text and go on, with the bytes that they add.
        self.overhangs = [
            {token: rest for token in candidates if (rest := self.rest_after(state, token))}
            for state in range(len(self._text))
        ]

    def rest_after(self, state: int, token: int) -> bytes | None:
        """What follows the text in this token. None if the token does not finish it."""
        _, whole, rest = self._joined(state, token).partition(self._text)
        return rest if whole else None

    def next_state(self, state: int, token: int) -> int:
        joined = self._joined(state, token)
        lengths = range(min(len(joined), len(self._text) - 1), 0, -1)
        return next((length for length in lengths if joined.endswith(self._text[:length])), 0)

    def _joined(self, state: int, token: int) -> bytes:
        return self._text[:state] + self.vocabulary.pieces[token]


class _Handover:
    """What all the forks of one compiled grammar share."""

    def __init__(self, trigger: Trigger, start: Matcher) -> None:
        self.trigger, self.start = trigger, start
        fits = cache(lambda rest: self.matcher_after(rest) is not None)
        # In each state, the tokens that would run past the text into what the grammar forbids.
        self.barred = [
            {token for token, rest in overhangs.items() if not fits(rest)}
            for overhangs in trigger.overhangs
        ]
        self.masks = [_mask_without(tokens, trigger.vocabulary) for tokens in self.barred]

    def matcher_after(self, rest: bytes) -> Matcher | None:
        """None if the grammar cannot begin with these bytes."""
        vocabulary = self.trigger.vocabulary
        tokens = vocabulary.longest_matches(rest)
        if b"".join(vocabulary.pieces[token] for token in tokens) != rest:
            return None
        # Most fail at once, and a fork can be slow.
        if tokens and not self.start.fits(tokens[0]):
            return None
        matcher = self.start.fork()
        for token in tokens:
            if not matcher.fits(token):
                return None
            matcher.advance(token)
        return matcher


def _mask_without(tokens: Iterable[int], vocabulary: Vocabulary) -> Mask:
    allowed = np.ones(32 * vocabulary.mask_words, bool)
    allowed[list(tokens)] = False
    return np.packbits(allowed, bitorder="little").view(np.int32)


class _Waiting(NamedTuple):
    """The trigger's states so far, as a chain, so that a fork copies none of them."""

    state: int = 0
    earlier: "_Waiting | None" = None


class DelayedMatcher(Matcher):
    def __init__(self, handover: _Handover) -> None:
        self._handover, self._waiting = handover, _Waiting()
        # Once the text has come: the engine's matcher, and the tokens since the one that ended it.
        self._matcher: Matcher | None = None
        self._count = 0

    @classmethod
    def before(cls, start: Matcher, trigger: Trigger) -> "DelayedMatcher":
        return cls(_Handover(trigger, start))

    def is_waiting(self) -> bool:
        return not self._matcher

    def takes_special(self, token: int) -> bool:
        return self._matcher.takes_special(token) if self._matcher else True

    def fill_mask(self, mask: Mask) -> None:
        if self._matcher:
            self._matcher.fill_mask(mask)
        else:
            mask[:] = self._handover.masks[self._waiting.state]

    def allows(self, tokens: list[int]) -> list[bool]:
        if self._matcher:
            return self._matcher.allows(tokens)
        barred = self._handover.barred[self._waiting.state]
        return [token not in barred for token in tokens]

    def fits(self, token: int) -> bool:
        return self._matcher.fits(token) if self._matcher else self.allows([token])[0]

    def advance(self, token: int) -> None:
        trigger, state = self._handover.trigger, self._waiting.state
        if self._matcher:
            self._matcher.advance(token)
            self._count += 1
        elif (rest := trigger.rest_after(state, token)) is None:
            self._waiting = _Waiting(trigger.next_state(state, token), self._waiting)
        else:
            self._matcher = self._handover.matcher_after(rest)

    def is_complete(self) -> bool:
        """A free model may also end its output."""
        return self._matcher.is_complete() if self._matcher else True

    def fork(self) -> "DelayedMatcher":
        twin = DelayedMatcher(self._handover)
        twin._waiting, twin._count = self._waiting, self._count
        twin._matcher = self._matcher.fork() if self._matcher else None
        return twin

    def rollback(self, count: int) -> None:
        if self._matcher and count <= self._count:
            self._matcher.rollback(count)
            self._count -= count
            return
        # This raises for an engine that cannot roll back, which callers must learn at the start.
        self._handover.start.rollback(0)
        if self._matcher:
            count -= self._count + 1
            self._matcher, self._count = None, 0
        for _ in range(count):
            assert self._waiting.earlier
            self._waiting = self._waiting.earlier
