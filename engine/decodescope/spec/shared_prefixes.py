"""How much of each prompt is new to a run, and so cannot be in a cache that began empty."""

import json
from bisect import bisect
from typing import NamedTuple

from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.run_spec import RunSpec

# About the characters in a token, so that a prompt of ids is measured as a text is.
_ID_WIDTH = 8
# A model's answers may be cached from when it wrote them, so they count as nothing new.
_ANSWERED = "assistant"


class Novelty(NamedTuple):
    """In characters."""

    length: int
    # Of its start, which an earlier prompt had too.
    shared: int


def novelties(spec: RunSpec) -> list[Novelty]:
    """One for each request, in the order in which they are sent."""
    earlier: list[str] = []
    found = []
    for prompt in spec.all_prompts:
        text = prompt_as_text(spec, prompt)
        # In sorted order, a text shares most with one of its two neighbours.
        place = bisect(earlier, text)
        neighbours = earlier[max(0, place - 1) : place + 1]
        shared = max((_shared_length(text, other) for other in neighbours), default=0)
        found.append(Novelty(len(text), shared))
        if shared < len(text):
            earlier.insert(place, text)
    return found


def prompt_as_text(spec: RunSpec, prompt: Prompt) -> str:
    """Its parts in the order of most chat templates."""
    turns = [turn.content for turn in prompt.messages if turn.role != _ANSWERED]
    if not (prompt.messages and prompt.messages[0].role == "system"):
        turns.insert(0, spec.system)
    if tools := prompt.settings.get("tools", spec.tools):
        turns.insert(1, json.dumps(tools))
    ids = "".join(f"{token:{_ID_WIDTH}}" for token in prompt.ids)
    return "".join([*turns, prompt.text or prompt.prefix or ids, prompt.suffix])


def _shared_length(text: str, other: str) -> int:
    """By bisection, since comparing long prompts a character at a time takes seconds."""
    low, high = 0, min(len(text), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if other.startswith(text[low:middle], low) else (low, middle - 1)
    return low
