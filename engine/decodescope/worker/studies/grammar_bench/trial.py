"""What runs in a trial's own process, where an engine may hang, abort or eat memory."""

import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from time import process_time
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import psutil
from numpy.typing import NDArray

from decodescope.errors import GrammarError
from decodescope.spec.groups.grammar import Grammar
from decodescope.worker.grammars.engines import (
    WARM_UP_GRAMMAR,
    PreparedEngine,
    adapter_class,
    prepare_engine,
)
from decodescope.worker.grammars.protocols import Matcher
from decodescope.worker.studies.grammar_bench.walk import walk
from decodescope.worker.timing.stopwatch import time_call, timed
from decodescope.worker.tokenization.vocabulary import Vocabulary

TrialMessage: TypeAlias = tuple[str, Any]
# Copying a state can take seconds, so it is tried at only so many places, and for only so long.
# The one-token checks get as long again.
_STATE_POSITIONS = 40
_STATE_SECONDS = 0.3


class Task(NamedTuple):
    grammar: Grammar
    sequences: tuple[list[int], ...] = ()
    # With a seed, walk the grammar instead.
    seed: int | None = None
    keep_masks: bool = False
    time_states: bool = False
    # Of each sequence, only the first so many masks are kept.
    most_masks: int = sys.maxsize


class Fed(NamedTuple):
    """One sequence's result. The mask at index n is the one before token n, or before EOS."""

    rejected_at: int | None
    mask_us: NDArray[np.float64]
    masks: NDArray[np.uint8] | None


def run_trials(name: str, pipe: Connection, shared: Any) -> None:
    """`shared` has the mask times so far, so that they outlive a process that is cut off.

    The place of the mask that is being computed holds the process's CPU time at its start, negated.
    """
    try:
        adapter_class(name)
        pipe.send(("imported", None))
        vocabulary = pipe.recv()
        engine = prepare_engine(name, vocabulary)
        engine.compile(WARM_UP_GRAMMAR).fill_mask(np.zeros(vocabulary.mask_words, np.int32))
        gc.disable()
        pipe.send(("done", None))
        while True:
            try:
                for report in _work(pipe.recv(), engine, vocabulary, np.frombuffer(shared)):
                    pipe.send(report)
                pipe.send(("done", None))
            except GrammarError as error:
                pipe.send(("refused", str(error)))
    except GrammarError as error:
        pipe.send(("refused", str(error)))
    except EOFError:
        pass


def _work(
    task: Task, engine: PreparedEngine, vocabulary: Vocabulary, times: NDArray[np.float64]
) -> Iterator[TrialMessage]:
    longest = min(max(map(len, task.sequences), default=0) + 1, task.most_masks)
    # Filled now, so that it is not counted as the engine's memory.
    masks = np.full((longest, vocabulary.mask_words), 0, np.int32) if task.keep_masks else None
    times.fill(np.nan)
    engine.set_up(task.grammar)
    yield "baseline", psutil.Process().memory_info().rss
    compiled, compile_ms = timed(lambda: engine.compile(task.grammar))
    yield "compiled", compile_ms
    if task.seed is not None:
        yield from (("walked", token) for token in walk(compiled, vocabulary, task.seed))
    accepted = []
    for tokens in task.sequences:
        yield "resume", None
        # A fork of a matcher that has done nothing has cold caches.
        matcher = compiled.fork()
        fed = _feed(matcher, tokens, vocabulary, times, masks)
        yield "memory", psutil.Process().memory_info().rss
        times.fill(np.nan)
        yield "pause", None
        yield "fed", fed
        accepted.append(tokens[: fed.rejected_at])
    if task.time_states:
        yield from _time_states(compiled.fork(), max(accepted, key=len))


def _feed(
    matcher: Matcher,
    tokens: list[int],
    vocabulary: Vocabulary,
    times: NDArray[np.float64],
    masks: NDArray[np.int32] | None,
) -> Fed:
    mask = np.zeros(vocabulary.mask_words, np.int32)
    bits, complete, rejected_at = mask.view(np.uint8).data, [], None
    for position, token in enumerate([*tokens, None]):
        times[position] = -1e6 * process_time()
        times[position] = time_call(matcher.fill_mask, mask)[1]
        complete.append(matcher.is_complete())
        if masks is not None and position < len(masks):
            masks[position] = mask
        if token is not None and (bits[token >> 3] >> (token & 7) & 1 or matcher.fits(token)):
            matcher.advance(token)
        elif token is not None or not complete[-1]:
            rejected_at = position
            break
    own_masks = None
    if masks is not None:
        own_masks = masks[: len(complete)].view(np.uint8)
        may_end = np.array(complete[: len(own_masks)])
        for eos in vocabulary.eos_ids:
            byte, bit = divmod(eos, 8)
            own_masks[:, byte] = own_masks[:, byte] & (255 ^ 1 << bit) | may_end << bit
    return Fed(rejected_at, times[: len(complete)].copy(), own_masks)


def _time_states(matcher: Matcher, tokens: list[int]) -> Iterator[TrialMessage]:
    """The one-token check at each place; at some, a copy of the state and a rollback too."""
    every, copying_us, checking_us = max(1, len(tokens) // _STATE_POSITIONS), 0.0, 0.0
    times: dict[str, list[float]] = {"check": [], "fork": [], "rollback": []}
    for position, token in enumerate(tokens):
        times["check"].append(time_call(matcher.allows, [token])[1])
        matcher.advance(token)
        if position % every == 0 and copying_us < _STATE_SECONDS * 1e6:
            fork, fork_us = time_call(type(matcher).fork, matcher)
            times["fork"].append(fork_us)
            with suppress(NotImplementedError):
                times["rollback"].append(time_call(fork.rollback, 1)[1])
            copying_us += fork_us
        if (checking_us := checking_us + times["check"][-1]) > _STATE_SECONDS * 1e6:
            break
    yield "states", times
