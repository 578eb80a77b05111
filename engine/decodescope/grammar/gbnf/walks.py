"""Random texts of a GBNF, found with no engine, and a check that two grammars agree along them."""

import math
from collections import defaultdict
from functools import lru_cache
from random import Random

from decodescope.grammar.gbnf.recogniser import Recogniser, State
from decodescope.grammar.gbnf.rules import LAST_CODE_POINT, Characters, edges_of

_MAX_LENGTH = 120
_END_CHANCE = 0.03
_READABLE = [*range(0x20, 0x7F), *b"\n\t"]
_SURROGATES = range(0xD800, 0xE000)


def random_text(recogniser: Recogniser, seed: int) -> str:
    """It may end before its grammar does."""
    random = Random(seed)
    # Each walk has tastes of its own, so that some nest deeply and some write long strings.
    tastes: dict[Characters, float] = defaultdict(lambda: random.lognormvariate(0, 1))
    state: State | None = recogniser.start
    text = ""
    while state and len(text) < _MAX_LENGTH:
        classes = sorted(
            filter(_choices, state.expected), key=lambda one: (one.negated, one.ranges)
        )
        if not classes or (state.is_complete and random.random() < _END_CHANCE):
            break
        weights = [tastes[one] * math.sqrt(len(_choices(one))) for one in classes]
        text += chr(random.choice(_choices(random.choices(classes, weights)[0])))
        state = recogniser.after(state, text[-1])
    return text


def first_difference(one: Recogniser, other: Recogniser, text: str) -> int | None:
    """The length of the first prefix after which they allow different characters, or an end."""
    states: list[State | None] = [one.start, other.start]
    for length in range(len(text) + 1):
        ours, theirs = states
        if not ours or not theirs or ours.is_complete != theirs.is_complete:
            return length
        if _allowed(frozenset(ours.expected)) != _allowed(frozenset(theirs.expected)):
            return length
        character = text[length : length + 1]
        states = [one.after(ours, character), other.after(theirs, character)]
    return None


@lru_cache(4096)
def _allowed(classes: frozenset[Characters]) -> list[int]:
    """Their union, as the code points at which it begins or ceases to hold."""
    changes: list[int] = []
    for edge in edges_of(classes):
        if any(one.holds(edge) for one in classes) != len(changes) % 2:
            changes.append(edge)
    return changes


@lru_cache(4096)
def _choices(characters: Characters) -> list[int]:
    """Readable ones, if it has any."""
    if readable := list(filter(characters.holds, _READABLE)):
        return readable
    near = (edge + step for edge in edges_of([characters]) for step in range(8))
    return [
        code
        for code in near
        if code <= LAST_CODE_POINT and characters.holds(code) and code not in _SURROGATES
    ]
