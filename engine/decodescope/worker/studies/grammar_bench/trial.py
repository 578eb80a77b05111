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
)
from decodescope.worker.grammars.protocols import Matcher
from decodescope.worker.timing.stopwatch import time_call, timed
from decodescope.worker.tokenization.vocabulary import Vocabulary

TrialMessage: TypeAlias = tuple[str, Any]
# Copying a state can take seconds, so it is tried at only so many places, and for only so long.
# The one-token checks get as long again.
_STATE_POSITIONS = 40
_STATE_SECONDS = 0.3
_LENGTH = 100
# Drawn evenly, a string would never close: nearly every token is a word.
_PUNCTUATION_CHANCE = 0.3
_END_CHANCE = 0.1


class Task(NamedTuple):
    grammar: Grammar
    sequences: tuple[list[int], ...] = ()
    # With a seed, walk the grammar instead.
    seed: int | None = None
    keep_masks: bool = False
    time_states: bool = False
    # Of each sequence, only the first so many masks are kept.
    most_masks: int = sys.maxsize
    # To do a run's work again: for each sequence, what the mask at each place counts for. One that
    # counts for 0 is left out. The advances are timed too, and the checks if the run made them.
    mask_weights: tuple[list[float], ...] = ()
    times_checks: bool = False


class Fed(NamedTuple):
    """One sequence's result. The mask at index n is the one before token n, or before EOS.

    With weights, only the masks that were computed are kept, and the times are of all the work.
    """

    rejected_at: int | None
    mask_us: NDArray[np.float64]
    masks: NDArray[np.uint8] | None


def run_trials(pipe: Connection, name: str, shared: Any) -> None:
    """`shared` has the mask times so far, so that they outlive a process that is cut off.

    The place of the mask that is being computed holds the process's CPU time at its start, negated.
    """
    # A collection would slow the imports, and later be timed as the engine's work.
    gc.disable()
    try:
        adapter_class(name)
        pipe.send(("imported", None))
        vocabulary = pipe.recv()
        engine = PreparedEngine(name, vocabulary)
        engine.compile(WARM_UP_GRAMMAR).fill_mask(np.zeros(vocabulary.mask_words, np.int32))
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
    for index, tokens in enumerate(task.sequences):
        yield "resume", None
        # A fork of a matcher that has done nothing has cold caches.
        matcher = compiled.fork()
        fed = _feed(matcher, task, index, vocabulary, times, masks)
        yield "memory", psutil.Process().memory_info().rss
        times.fill(np.nan)
        yield "pause", None
        yield "fed", fed
        accepted.append(tokens[: fed.rejected_at])
    if task.time_states:
        yield from _time_states(compiled.fork(), max(accepted, key=len))


def _feed(
    matcher: Matcher,
    task: Task,
    index: int,
    vocabulary: Vocabulary,
    times: NDArray[np.float64],
    masks: NDArray[np.int32] | None,
) -> Fed:
    mask = np.zeros(vocabulary.mask_words, np.int32)
    bits, complete, rejected_at = mask.view(np.uint8).data, list[bool](), None
    weights = task.mask_weights[index] if task.mask_weights else None
    for position, token in enumerate([*task.sequences[index], None]):
        times[position], spent_us = -1e6 * process_time(), 0.0
        if weight := weights[position] if weights else 1:
            spent_us = weight * time_call(matcher.fill_mask, mask)[1]
            if masks is not None and len(complete) < len(masks):
                masks[len(complete)] = mask
            complete.append(matcher.is_complete())
        if token is None:
            is_allowed = matcher.is_complete()
        elif weights:
            is_allowed, rest_us = _check_and_advance(matcher, token, task.times_checks)
            spent_us += rest_us
        else:
            times[position] = spent_us  # The advance may hang, and the mask is done.
            if is_allowed := bool(bits[token >> 3] >> (token & 7) & 1) or matcher.fits(token):
                matcher.advance(token)
        times[position] = spent_us
        if not is_allowed:
            rejected_at = position
            break
    kept = None if masks is None else _with_eos(masks[: len(complete)], complete, vocabulary)
    return Fed(rejected_at, times[: position + 1].copy(), kept)


def _with_eos(
    masks: NDArray[np.int32], complete: list[bool], vocabulary: Vocabulary
) -> NDArray[np.uint8]:
    """Sets the EOS bits where the text is complete, and clears them elsewhere."""
    as_bytes, may_end = masks.view(np.uint8), np.array(complete[: len(masks)], bool)
    for eos in vocabulary.eos_ids:
        byte, bit = divmod(eos, 8)
        as_bytes[may_end, byte] |= np.uint8(1 << bit)
        as_bytes[~may_end, byte] &= ~np.uint8(1 << bit)
    return as_bytes


def _check_and_advance(matcher: Matcher, token: int, times_check: bool) -> tuple[bool, float]:
    """Whether the grammar takes the token, and the time that counts."""
    (is_allowed,), check_us = time_call(matcher.allows, [token])
    if not is_allowed and not matcher.fits(token):
        return False, 0
    return True, time_call(matcher.advance, token)[1] + (check_us if times_check else 0)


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


def walk(matcher: Matcher, vocabulary: Vocabulary, seed: int) -> Iterator[int]:
    """A seeded random text of the grammar, for a comparison that was given none."""
    random = np.random.default_rng(seed)
    pieces = vocabulary.text_pieces
    readable = np.array([bool(piece.strip()) and piece.isascii() for piece in pieces])
    punctuation = np.array([piece in b'"\n,]});' and bool(piece) for piece in pieces])
    text = np.array([bool(piece) for piece in pieces])
    mask = np.zeros(vocabulary.mask_words, np.int32)
    for position in range(_LENGTH):
        if position > _LENGTH // 3 and matcher.is_complete() and random.random() < _END_CHANCE:
            return
        matcher.fill_mask(mask)
        allowed = np.unpackbits(mask.view(np.uint8), count=len(pieces), bitorder="little") == 1
        preferred = [readable, text]
        if random.random() < _PUNCTUATION_CHANCE:
            preferred.insert(0, punctuation)
        for kind in preferred:
            if len(choices := np.flatnonzero(allowed & kind)):
                break
        else:
            return
        yield (token := int(random.choice(choices)))
        matcher.advance(token)
