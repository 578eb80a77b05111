"""The client of an engine process."""

import os
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import Any

from decodescope.backends.backend import Backend, Begin, Record
from decodescope.backends.local.location import Location
from decodescope.backends.local.process import EngineProcess
from decodescope.backends.local.wire import Message
from decodescope.errors import DecodescopeError
from decodescope.session.info import Outcome, Progress, RunInfo
from decodescope.session.records import Rows
from decodescope.spec.declaration import LOCAL_BACKEND
from decodescope.spec.run_spec import RunSpec

# A step that does not end this soon after Stop is stuck or slow, and its process is killed.
STOP_GRACE_SECONDS = 0.6
# A stopped check of a sampler still judges the draws that it has made.
_JUDGING_SECONDS = 10
_POLL_SECONDS = 0.1


class Engine(Backend):
    """Keeps one engine process, and so one loaded model, between jobs. One job at a time.

    `records` has it decode a run, and `ask` has it do a study. Either starts the process if need
    be, passes Stop on, and kills a process that does not stop in time.
    """

    name = LOCAL_BACKEND

    def __init__(self, ssh: str | None = None, python: str | None = None) -> None:
        """By default it runs in this Python. `ssh` names another host, and `python` another one."""
        self.location = Location(ssh, python)
        self._process: EngineProcess | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process = None

    def move_to(self, location: Location) -> None:
        if location != self.location:
            self.close()
            self.location = location

    def preload(self) -> None:
        """Starts the process, which imports its libraries while it waits. Returns at once."""
        if self._process is None:
            self._process = EngineProcess(self.location)
            self._process.send("preload")

    def records(self, spec: RunSpec, stop: Event) -> Generator[Record]:
        spec = spec if self.location.ssh else _with_absolute_paths(spec)
        # An Ollama model may bring its own limit, which counts only if the user gave none.
        settings = spec.model_dump(mode="json", exclude={"max_tokens"} - spec.model_fields_set)
        with self._job("run", settings) as process:
            for message in self._messages(process, stop):
                match message:
                    case None:
                        yield None
                    case Message("progress", body):
                        yield Progress.model_validate(body)
                    case Message("begin", body, rows):
                        yield Begin(RunInfo.model_validate(body), rows)
                        # The clock starts only now, so making the file does not slow the prefill.
                        process.send("go")
                    case Message("rows", _, rows):
                        yield rows
                    case Message("end", body):
                        outcome = Outcome.model_validate(body)
        yield outcome

    def ask(
        self,
        kind: str,
        body: Any = None,
        rows: Rows | None = None,
        *,
        stop: Event | None = None,
        on_update: Callable[[Progress], None] = lambda update: None,
        watch: Callable[[Message | None], None] = lambda message: None,
    ) -> Any:
        """The result of a study, as JSON, or None if it was stopped first.

        `watch` gets every message, and None now and then. If it raises, the process is ended.
        """
        result = None
        with self._job(kind, body, rows) as process:
            for message in self._messages(process, stop or Event()):
                watch(message)
                match message:
                    case Message("progress", progress):
                        on_update(Progress.model_validate(progress))
                    case Message("result", answer):
                        result = answer
                    case Message("end", ending):
                        outcome = Outcome.model_validate(ending)
        if outcome.status == "failed":
            raise DecodescopeError(outcome.message)
        return result

    @contextmanager
    def _job(self, kind: str, body: Any, rows: Rows | None = None) -> Iterator[EngineProcess]:
        if self._process is None or not self._process.alive:
            self.close()
            self._process = EngineProcess(self.location)
        self._process.send(kind, body, rows)
        try:
            yield self._process
        except BaseException:
            # The next job would be given this one's messages.
            self.close()
            raise

    def _messages(self, process: EngineProcess, stop: Event) -> Iterator[Message | None]:
        """One job's messages up to its "end", with None now and then while there are none."""
        deadline, broken = None, False
        while deadline is None or time.monotonic() < deadline:
            if deadline is None and stop.is_set():
                process.send("stop")
                deadline = time.monotonic() + STOP_GRACE_SECONDS
            message = process.receive(_POLL_SECONDS)
            yield message
            match message:
                case Message("broken"):
                    broken = True
                case Message("judging") if deadline is not None:
                    deadline += _JUDGING_SECONDS
                case Message("end"):
                    if broken:
                        self.close()
                    return
        self.close()
        reason = "The current step did not stop in time, so the model was unloaded."
        yield Message("end", {"status": "stopped", "message": reason}, {})


def _with_absolute_paths(spec: RunSpec) -> RunSpec:
    """A session must name the same models when it is run again from another folder."""

    def absolute(model: str) -> str:
        # Path.exists raises on a name that is too long.
        return str(Path(model).absolute()) if os.path.exists(model) else model  # noqa: PTH110

    changes: dict[str, object] = {"model": absolute(spec.model)}
    if (speculation := spec.speculation) and speculation.has_draft_model:
        changes["speculation"] = speculation.model_copy(
            update={"draft": absolute(speculation.draft)}
        )
    return spec.model_copy(update=changes)
