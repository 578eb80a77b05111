"""Reads the plug-in's logs, and puts their events in order."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from decodescope import __version__
from decodescope.backends.inside.messages import (
    GREETING,
    LENGTH,
    Compiled,
    Dropped,
    EngineReady,
    Event,
    Message,
    Note,
    Pass,
    Step,
    WorkerReady,
)
from decodescope.errors import DecodescopeError

# A worker's half of a step, or another engine's earlier step, is waited for so long.
_PATIENCE_SECONDS, _ORDERING_SECONDS = 2, 0.3
_decode = msgspec.msgpack.Decoder(Message).decode


@dataclass(eq=False)
class EngineLog:
    """One scheduler's events, and its worker's passes, until they are taken."""

    ready: EngineReady
    lane: int
    # Each with the moment at which we read it.
    events: deque[tuple[Event, float]] = field(default_factory=deque)
    # From the start of the work on each request's grammar to its end.
    compiles: dict[str, tuple[float, float]] = field(default_factory=dict)


class Logs:
    def __init__(self) -> None:
        # By the name of its log.
        self.engines: dict[str, EngineLog] = {}
        self.worker: WorkerReady | None = None
        self.notes: dict[str, None] = {}
        # Why the plug-in turned itself off, if it did.
        self.end = ""
        self.absent_stages: set[str] = set()
        self.dropped = 0
        self._unread: dict[str, bytearray] = {}
        self._greeted: set[str] = set()
        self._passes: dict[str, deque[Pass]] = {}
        self._caught_up = -float("inf")

    def read(self, name: str, data: bytes) -> None:
        for message in self._messages(name, data):
            engine = self.engines.get(name)
            match message:
                case EngineReady():
                    self._add_engine(name, message)
                case WorkerReady():
                    self.worker = self.worker or message
                case Note():
                    self.notes[message.text] = None
                    self.end = message.text if message.is_the_end else self.end
                    self.absent_stages.update(message.absent_stages)
                case Pass():
                    self._passes.setdefault(message.engine, deque()).append(message)
                case Compiled():
                    if engine:
                        own = message.start_ms, message.end_ms
                        start, end = engine.compiles.get(message.request, own)
                        engine.compiles[message.request] = min(start, own[0]), max(end, own[1])
                case _:
                    self.dropped += message.count if isinstance(message, Dropped) else 0
                    if engine:
                        engine.events.append((message, time.monotonic()))

    def catch_up(self, for_good: bool = False) -> None:
        """All that the logs held a moment ago has been read."""
        self._caught_up = float("inf") if for_good else time.monotonic()

    def take(self) -> Iterator[tuple[EngineLog, Event, Pass | None]]:
        """The events whose turn has come, each step with its worker's pass."""
        while waiting := [engine for engine in self.engines.values() if engine.events]:
            engine = min(waiting, key=lambda one: getattr(one.events[0][0], "time_ms", 0))
            (event, read_at), seen = engine.events[0], None
            age = self._caught_up - read_at
            if len(waiting) < len(self.engines) and age < _ORDERING_SECONDS:
                return
            if isinstance(event, Step):
                passes = self._passes.get(engine.ready.engine) or deque()
                while passes and passes[0].number < event.number:
                    passes.popleft()
                if not passes and age < _PATIENCE_SECONDS:
                    return
                seen = passes.popleft() if passes and passes[0].number == event.number else None
            engine.events.popleft()
            yield engine, event, seen

    def _add_engine(self, name: str, ready: EngineReady) -> None:
        others = list(self.engines.values())
        if others and (ready.model, ready.pieces) != (
            others[0].ready.model,
            others[0].ready.pieces,
        ):
            raise DecodescopeError(
                f"The logs are of both {others[0].ready.model} and {ready.model}. Give each "
                "server a folder of its own."
            )
        lanes = [other.lane for other in others]
        self.engines[name] = EngineLog(ready, max(lanes) + 1 if ready.rank in lanes else ready.rank)

    def _messages(self, name: str, data: bytes) -> list[Message]:
        """The last one may be cut off, and is then kept until the rest of it comes."""
        unread = self._unread.setdefault(name, bytearray())
        unread += data
        if name not in self._greeted and (b"\n" in unread or len(unread) > 2 * len(GREETING)):
            greeting = GREETING + __version__.encode() + b"\n"
            if not unread.startswith(greeting):
                raise DecodescopeError(
                    f"{name} was not written by the plug-in of decodescope {__version__}. Make "
                    "the plug-in with `decodescope plugin`, and record to an empty folder."
                )
            del unread[: len(greeting)]
            self._greeted.add(name)
        messages, start = [], 0
        while name in self._greeted and len(unread) >= start + LENGTH.size:
            if (end := start + LENGTH.size + LENGTH.unpack_from(unread, start)[0]) > len(unread):
                break
            try:
                messages.append(_decode(unread[start + LENGTH.size : end]))
            except (msgspec.DecodeError, UnicodeError) as error:
                raise DecodescopeError(f"The plug-in's log {name} is damaged.") from error
            start = end
        del unread[:start]
        return messages
