"""Runs a spec in the engine process and records what comes back."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from threading import Event
from typing import Any, Self

from decodescope.backends.local.location import Location
from decodescope.backends.local.process import EngineProcess
from decodescope.backends.local.wire import Message
from decodescope.errors import DecodescopeError, LinkLostError
from decodescope.sampling.samplers import is_sampler_file
from decodescope.session.info import Outcome, Progress, RunInfo
from decodescope.session.recording import Recording
from decodescope.session.session import Session
from decodescope.session.writer import SessionWriter, check_session_target
from decodescope.spec.run_spec import RunSpec
from decodescope.studies.grammar_bench.result import GrammarBenchResult
from decodescope.studies.grammar_bench.spec import GrammarBenchSpec
from decodescope.studies.model_info.result import ModelInfo
from decodescope.studies.sampler_check.cases import Case, pack_cases
from decodescope.studies.sampler_check.result import SamplerCheckResult
from decodescope.studies.sampler_check.spec import SamplerCheckSpec

COMMIT_SECONDS = 0.6
# A step that does not end this soon after Stop is stuck or slow, and its process is killed.
STOP_GRACE_SECONDS = 0.6
# A stopped verification still judges the draws that it has made.
_JUDGING_SECONDS = 10
_POLL_SECONDS = 0.05


class Engine:
    """Keeps one engine process, and so one loaded model, between runs. One run at a time."""

    def __init__(self, ssh: str | None = None, python: str | None = None) -> None:
        """By default it runs in this Python. `ssh` names another host, and `python` another one."""
        self.location = Location(ssh, python)
        self._process: EngineProcess | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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

    def describe(self) -> dict[str, Any]:
        """The devices and library versions that the engine process sees."""
        return dict(self._ask("describe", None, None, lambda update: None))

    def run(
        self,
        spec: RunSpec,
        path: Path,
        *,
        overwrite: bool = False,
        stop: Event | None = None,
        on_update: Callable[[Progress | Session], None] = lambda update: None,
    ) -> Session | None:
        """Run to the end, saving to `path`.

        The file is made once the model is loaded and the grammar compiled. Before that a failure
        raises and a stop returns None; after it, the session's outcome tells of either.
        """
        check_session_target(path, overwrite)
        spec = spec if self.location.ssh else _with_absolute_paths(spec)
        process = self._running_process()
        process.send("run", spec.model_dump(mode="json"))
        messages = self._messages(process, stop or Event(), on_update)
        try:
            for message in filter(None, messages):
                if message.kind == "begin":
                    recording = Recording(RunInfo.model_validate(message.body), path.parent)
                    recording.append(message.rows)
                    writer = SessionWriter(path, recording.session, overwrite)
                    on_update(recording.session)
                    # The clock starts only now, so making the file does not slow the prefill.
                    process.send("go")
                    return self._record(messages, recording, writer, on_update)
        except BaseException:
            self.close()
            raise
        _raise_if_failed(message)
        return None

    def compare(
        self,
        spec: GrammarBenchSpec,
        *,
        stop: Event | None = None,
        on_update: Callable[[Progress], None] = lambda update: None,
    ) -> GrammarBenchResult | None:
        """Compare the grammar engines. None if it was stopped."""
        result = self._ask("compare", spec.model_dump_json(), stop, on_update)
        return result and GrammarBenchResult.model_validate(result)

    def inspect(
        self,
        spec: RunSpec,
        with_prompts: bool = False,
        *,
        stop: Event | None = None,
        on_update: Callable[[Progress], None] = lambda update: None,
    ) -> ModelInfo | None:
        """Look at the spec's model without its weights. None if it was stopped."""
        result = self._ask("inspect", [spec.model_dump(mode="json"), with_prompts], stop, on_update)
        return result and ModelInfo.model_validate(result)

    def verify(
        self,
        spec: SamplerCheckSpec,
        cases: list[Case],
        source: str,
        *,
        stop: Event | None = None,
        on_update: Callable[[Progress], None] = lambda update: None,
    ) -> SamplerCheckResult | None:
        """Try a sampler on rows from `source`. None if it was stopped too soon to be judged."""
        asked = {
            "spec": spec,
            "source": source,
            "rule": str(spec.rule),
            "started": datetime.now(UTC),
        }
        process, (shapes, rows) = self._running_process(), pack_cases(cases)
        process.send("verify", {"spec": spec.model_dump(), "cases": shapes}, rows)
        found, drawing, heard = None, False, time.monotonic()
        try:
            for message in self._messages(process, stop or Event(), on_update):
                if message:
                    heard, ending = time.monotonic(), message
                    drawing = {"drawing": True, "judging": False}.get(message.kind, drawing)
                    found = message.body if message.kind == "result" else found
                # A built-in sampler may take minutes to compile its kernels.
                elif (
                    drawing
                    and is_sampler_file(spec.sampler)
                    and time.monotonic() - heard > spec.call_seconds
                ):
                    raise DecodescopeError(
                        f"It did not return within {spec.call_seconds:g} s, so it hangs."
                    )
        except BaseException as error:
            self.close()
            if not (drawing and isinstance(error, DecodescopeError)):
                raise
            found = {"verdict": "fail", "message": f"The sampler gave no result. {error}"}
            return SamplerCheckResult.model_validate(asked | found)
        _raise_if_failed(ending)
        return found and SamplerCheckResult.model_validate(asked | found)

    def _ask(
        self, kind: str, body: Any, stop: Event | None, on_update: Callable[[Progress], None]
    ) -> Any:
        process, result = self._running_process(), None
        process.send(kind, body)
        try:
            for message in filter(None, self._messages(process, stop or Event(), on_update)):
                if message.kind == "result":
                    result = message.body
        except BaseException:
            self.close()
            raise
        _raise_if_failed(message)
        return result

    def _record(
        self,
        messages: Iterator[Message | None],
        recording: Recording,
        writer: SessionWriter,
        on_update: Callable[[Session], None],
    ) -> Session:
        outcome = Outcome(status="interrupted")
        next_commit = 0.0
        try:
            for message in messages:
                if message and message.kind == "rows":
                    recording.append(message.rows)
                    on_update(recording.session)
                elif message and message.kind == "end":
                    outcome = Outcome.model_validate(message.body)
                if outcome.status == "interrupted" and time.monotonic() >= next_commit:
                    next_commit = time.monotonic() + COMMIT_SECONDS
                    writer.commit(recording.session)
        except DecodescopeError as error:
            self.close()
            lost = isinstance(error, LinkLostError)
            outcome = Outcome(status="interrupted" if lost else "failed", message=str(error))
        finally:
            session = replace(recording.session, outcome=outcome)
            session = replace(session, outcome=writer.close(session))
        on_update(session)
        return session

    def _messages(
        self, process: EngineProcess, stop: Event, on_progress: Callable[[Progress], None]
    ) -> Iterator[Message | None]:
        """One run's messages up to its "end", with None now and then while there are none."""
        deadline, broken = None, False
        while True:
            if deadline is None and stop.is_set():
                process.send("stop")
                deadline = time.monotonic() + STOP_GRACE_SECONDS
            message = process.receive(_POLL_SECONDS)
            ended = message is not None and message.kind == "end"
            if message and message.kind == "progress":
                on_progress(Progress.model_validate(message.body))
            if message and message.kind == "broken":
                message, broken = None, True
            if deadline is not None and message and message.kind == "judging":
                deadline += _JUDGING_SECONDS
            if ended and broken:
                self.close()
            yield message
            if ended:
                return
            if deadline is not None and time.monotonic() > deadline:
                self.close()
                reason = "The step under way did not end in time, so the model was unloaded."
                yield Message("end", {"status": "stopped", "message": reason}, {})
                return

    def _running_process(self) -> EngineProcess:
        if self._process is None or not self._process.alive:
            self.close()
            self._process = EngineProcess(self.location)
        return self._process


def _raise_if_failed(end: Message) -> None:
    if (outcome := Outcome.model_validate(end.body)).status == "failed":
        raise DecodescopeError(outcome.message)


def _with_absolute_paths(spec: RunSpec) -> RunSpec:
    """A session must name the same models when it is run again from another folder."""

    def absolute(model: str) -> str:
        # Path.exists raises on a name that is too long.
        return str(Path(model).absolute()) if os.path.exists(model) else model  # noqa: PTH110

    changes: dict[str, object] = {"model": absolute(spec.model)}
    if (speculation := spec.speculation) and speculation.draft not in ("ngram", "mtp"):
        changes["speculation"] = speculation.model_copy(
            update={"draft": absolute(speculation.draft)}
        )
    return spec.model_copy(update=changes)
