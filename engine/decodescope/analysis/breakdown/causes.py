"""What a request's time can go on. Each cause has one name and one colour everywhere."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.statistics import Times
from decodescope.session.stages import STEP_PARTS

# A wait for a token is a pause if it is this many times the usual one, and this much longer.
_PAUSE, _PAUSE_MS = 4, 100


class Cause(NamedTuple):
    label: str
    colour: str
    # It completes "The time went to …", where the label does not.
    phrase: str = ""


def _like(stage: str, label: str = "", phrase: str = "") -> Cause:
    return Cause(label or STEP_PARTS[stage].label, STEP_PARTS[stage].colour, phrase)


# In the order in which a request meets them.
BEFORE_THE_FIRST_TOKEN = {
    "queue": Cause("Waiting behind other requests", "#b9a37a"),
    "load": Cause("Loading the model", "#8c3b12"),
    "compile": Cause("Compiling the grammar", "#d9cd2b"),
    "cache_miss": Cause("Prefill that a cache could have saved", "#e0457b"),
    "prefill": Cause("Prefill", "#e69f00"),
    "delivery": Cause("Held back in delivery", "#56c8e9", "delays in delivery"),
}
CAUSES = BEFORE_THE_FIRST_TOKEN | {
    "reasoning": Cause("Reasoning", "#8fc06a"),
    "decode": _like("forward", "Decoding"),
    "grammar": _like("grammar_mask", "Grammar", "the grammar"),
    "sampling": _like("sampling"),
    "speculation": _like("draft", "Drafting and verifying"),
    "schedule": _like("schedule"),
    "profiler": _like("probe", phrase="the profiler"),
    "stalled": _like("stalled", phrase="stalls of the machine"),
    "blocked": Cause(
        "Paused for another's prefill", "#c81e1e", "pauses for other requests' prompts"
    ),
    "preempted": Cause(
        "Set aside, as the KV cache was full", "#7a3fa0", "waiting for room in the KV cache"
    ),
    "unexplained": _like("unaccounted", "Unexplained", "causes that were not seen"),
}


class Breakdown(NamedTuple):
    """One value a request for each cause that was observed. NaN until the request has ended."""

    parts: dict[str, Times]
    # The causes that were inferred from outside, at least in part.
    estimated: frozenset[str] = frozenset()


class Waits(NamedTuple):
    """What came before each request's first token."""

    queue: Times
    load: Times
    prefill: Times
    # The server was already decoding.
    held: Times


class Pauses(NamedTuple):
    """One value a pause."""

    request: NDArray[np.int32]
    start_ms: Times
    end_ms: Times
    # Beyond the usual wait for a token.
    lost_ms: Times
    # The request whose prefill ran meanwhile, or -1, and how much of the loss that covers.
    culprit: NDArray[np.intp]
    blocked_ms: Times
    # Whether the server had set the request aside.
    is_preempted: NDArray[np.bool_]


def is_pause(gaps: Times, usual: Times) -> NDArray[np.bool_]:
    return gaps > np.maximum(_PAUSE * usual, usual + _PAUSE_MS)
