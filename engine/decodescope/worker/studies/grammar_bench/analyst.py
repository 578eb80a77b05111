"""Runs our own analyses of a grammar in a process of their own, and cuts it off at the limits.

A grammar can make a parser, a rewrite or `jsonschema` take any time and memory, as it can an
engine.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from threading import Event
from typing import Generic, Self, TypeVar

import psutil

from decodescope.worker.studies.grammar_bench.child import START_SECONDS, Child

T = TypeVar("T")
# The share of the time limit that an analysis gets, where it only supports the timings.
ANALYSIS_SHARE = 0.25


@dataclass
class Collected(Generic[T]):
    items: list[T]
    # The limit that ended the analysis early, as in "the time limit". Empty if it finished.
    cut_off_by: str = ""


class Analyst:
    def __init__(self, memory_bytes: int, stop: Event) -> None:
        self._memory_bytes, self._stop = memory_bytes, stop
        self._process: Child | None = None
        # Its process's memory before its first analysis.
        self._baseline_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """The next analysis starts a new process."""
        if self._process:
            self._process.end()
            self._process, self._baseline_bytes = None, 0

    def collect(
        self, seconds: float, analysis: Callable[..., Iterator[T]], *arguments: object
    ) -> Collected[T]:
        """What the analysis yields until it ends or is cut off. What it raises is raised here."""
        process = self._process = self._process or Child(_serve)
        process.send((analysis, arguments))
        items: list[T] = []
        if cut_off_by := self._watch(process, seconds, items):
            self.close()
        return Collected(items, cut_off_by)

    def _watch(self, process: Child, seconds: float, items: list[T]) -> str:
        """Adds to `items`, and returns the limit that was passed, if one was."""
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            match process.receive(self._stop):
                case "begun", used_bytes:
                    self._baseline_bytes = self._baseline_bytes or used_bytes
                    deadline = time.monotonic() + seconds
                case "item", item:
                    items.append(item)
                case "failed", error:
                    raise error
                case "crashed", _:
                    return "a crash"
                case "done", _:
                    return ""
            grown_bytes = process.resident_bytes() - self._baseline_bytes
            if self._baseline_bytes and grown_bytes > self._memory_bytes:
                return "the memory limit"
        return "the time limit"


def _serve(pipe: Connection) -> None:
    with suppress(EOFError):
        while True:
            # Receiving an analysis imports its module, which is no part of its time or memory.
            analysis, arguments = pipe.recv()
            pipe.send(("begun", psutil.Process().memory_info().rss))
            try:
                for item in analysis(*arguments):
                    pipe.send(("item", item))
                pipe.send(("done", None))
            except Exception as error:
                pipe.send(("failed", error))
