"""How much of each prompt is new to a run, and so cannot be in a cache that began empty."""

import json
from bisect import bisect, insort
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from decodescope.formatting import common_prefix_length
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.run_spec import RunSpec

# About the characters in a token, so that a prompt of ids is measured as a text is.
_ID_WIDTH = 8


class Novelty(NamedTuple):
    """In characters."""

    length: int
    # Of its start, which an earlier prompt had too.
    shared: int


def novelties(spec: RunSpec, outputs: Iterable[str] = ()) -> list[Novelty]:
    """One for each request, in the order in which they are sent.

    The run's own `outputs` may be cached from when they were written, so they are nothing new.
    """
    earlier: list[str] = []
    found, answers = [], sorted(outputs)
    for prompt in spec.all_prompts:
        text = prompt_as_text(spec, prompt, answers)
        shared = _most_shared(text, earlier)
        found.append(Novelty(len(text), shared))
        if shared < len(text):
            insort(earlier, text)
    return found


def prompt_as_text(spec: RunSpec, prompt: Prompt, sorted_answers: Sequence[str] = ()) -> str:
    """Its parts in the order of most chat templates, less what repeats one of those answers."""
    turns = [
        turn.content[_most_shared(turn.content, sorted_answers) * (turn.role == "assistant") :]
        for turn in prompt.messages
    ]
    if not (prompt.messages and prompt.messages[0].role == "system"):
        turns.insert(0, spec.system)
    if tools := prompt.settings.get("tools", spec.tools):
        turns.insert(1, json.dumps(tools))
    ids = "".join(f"{token:{_ID_WIDTH}}" for token in prompt.ids)
    return "".join([*turns, prompt.text or prompt.prefix or ids, prompt.suffix])


def _most_shared(text: str, ordered: Sequence[str]) -> int:
    """In sorted order, a text shares most with one of its two neighbours."""
    place = bisect(ordered, text)
    neighbours = ordered[max(0, place - 1) : place + 1]
    return max((common_prefix_length(text, other) for other in neighbours), default=0)
