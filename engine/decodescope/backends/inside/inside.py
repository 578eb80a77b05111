"""The back end that records what the plug-in sees inside vLLM."""

import re
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from threading import Event
from typing import Literal

from decodescope import __version__
from decodescope.backends.backend import Backend, Begin, Record
from decodescope.backends.inside.assembler import Assembler
from decodescope.backends.inside.bundle import plug_in_environment, plug_in_files
from decodescope.backends.inside.logs import Logs
from decodescope.backends.launch.keeper import HOME
from decodescope.backends.launch.process import Report, ServerProcess
from decodescope.errors import DecodescopeError, ServerEndedError, StoppedError
from decodescope.formatting import counted
from decodescope.session.info import (
    LoadedModelInfo,
    Observed,
    Outcome,
    Progress,
    RunInfo,
    ServerInfo,
)
from decodescope.session.records import Rows, vocabulary_rows
from decodescope.session.session import Session
from decodescope.spec.declaration import SERVER_BACKEND
from decodescope.spec.recorded import RECORDING_SPEC, WITH_OWN_GRAMMARS
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import with_values

INSIDE_VLLM = "vLLM"
GOES_ON = "The recording has ended, and vLLM goes on."
_ADDRESS = re.compile(r"Starting vLLM (?:API )?server (?:\d+ )?on (https?://[\w.:\[\]-]+)")
_READY = "Application startup complete"
_ENGINES = {"xgrammar": "xgrammar", "guidance": "llguidance", "outlines": "outlines"}
_POLL_SECONDS, _SILENT_SECONDS, _DRAIN_SECONDS = 0.1, 3, 5


class _TurnedOffError(DecodescopeError):
    """The plug-in failed as it started, and vLLM did not."""


class InsideVllm(Backend):
    """Starts the user's vLLM with the plug-in, or reads the folder that a copy of it writes to.

    1. A keeper runs the command, here or over ssh, and passes on the plug-in's logs.
    2. `Logs` puts their events in order, and `Assembler` makes them rows.
    3. If the recording fails, vLLM goes on until the stop. `close` ends it.
    """

    name = SERVER_BACKEND

    def __init__(
        self,
        command: Sequence[str] = (),
        *,
        detail: Literal["timing", "full"] = "timing",
        ssh: str | None = None,
        folder: str | None = None,
        follows: bool = True,
        on_output: Callable[[str], None] = lambda line: None,
    ) -> None:
        """Unless it `follows` a folder, the recording ends with what is there now."""
        self._command, self._detail, self._ssh, self._folder = command, detail, ssh, folder
        self._follows, self.on_output = follows or not folder, on_output
        self._process: ServerProcess | None = None
        # From vLLM's own output: where it listens, and since when it has taken requests.
        self.url = ""
        self._ready_since: float | None = None
        self.request_count = 0

    @property
    def is_ready(self) -> bool:
        return self._ready_since is not None

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.close()

    def record(
        self,
        path: Path,
        *,
        overwrite: bool = False,
        stop: Event,
        on_update: Callable[[Progress | Session], None] = lambda update: None,
    ) -> Session:
        """Until `stop`, or until vLLM ends."""
        try:
            session = self.run(
                RECORDING_SPEC, path, overwrite=overwrite, stop=stop, on_update=on_update
            )
        except _TurnedOffError as error:
            self._let_vllm_go_on(str(error), stop, on_update)
            raise
        if not session:
            raise StoppedError("It was stopped before vLLM had started, so nothing was saved.")
        if session.outcome.status == "failed":
            self._let_vllm_go_on(session.outcome.message, stop, on_update)
        return session

    def _let_vllm_go_on(
        self, problem: str, stop: Event, on_update: Callable[[Progress], None]
    ) -> None:
        process = self._process
        if process and self._command and process.is_running and not stop.is_set():
            process.forget_the_logs()
            on_update(Progress(text=f"{GOES_ON} {problem}"))
            while process.is_running and not stop.wait(_POLL_SECONDS):
                pass

    def records(self, spec: RunSpec, stop: Event) -> Generator[Record]:
        self._process = process = ServerProcess(
            self._command,
            self._ssh,
            environment=plug_in_environment(f"{HOME}/logs", self._detail),
            files=plug_in_files() if self._command else {},
            folder=self._folder,
            on_output=self._read_output,
        )
        logs, started = Logs(), datetime.now(UTC)
        turns = self._read(process, logs, stop)
        for _ in turns:
            if logs.engines:
                break
            yield self._describe_the_wait(process, logs)
        if not logs.engines:
            if stop.is_set():
                return
            raise self._why_nothing_came(process, logs)
        assembler = Assembler(logs, probes=bool(logs.worker and logs.worker.probes))
        info = self._info(logs, assembler, started)
        yield Begin(info, vocabulary_rows(next(iter(logs.engines.values())).ready.pieces))
        known, said = self._facts(logs, assembler), ""
        for is_last in _marking_the_last(turns):
            rows, self.request_count = _rows(assembler, is_last), assembler.count
            if (facts := self._facts(logs, assembler)) != known:
                known = facts
                yield self._info(logs, assembler, started)
            yield rows or None
            if (text := logs.end or self._describe(assembler)) != said:
                yield Progress(text=(said := text))
        losses = _losses(logs, assembler)
        if process.status:
            yield Outcome(status="failed", message=f"{_describe_the_end(process)} {losses}".strip())
        elif logs.end:
            yield Outcome(status="failed", message=f"{logs.end} {losses}".strip())
        else:
            yield Outcome(status="finished", message=losses)

    def _read(self, process: ServerProcess, logs: Logs, stop: Event) -> Iterator[None]:
        """Yields whenever each log has had its turn."""
        deadline = None
        while deadline is None or time.monotonic() < deadline:
            if deadline is None and (stop.is_set() or process.status is not None):
                deadline = time.monotonic() + _DRAIN_SECONDS
                process.drain()
            report = process.report(_POLL_SECONDS) or Report("silence")
            if report.kind == "log":
                logs.read(report.name, report.data)
                # A backlog is read to its end, however long that takes.
                deadline = deadline and time.monotonic() + _DRAIN_SECONDS
                continue
            if report.kind == "drained" or (report.kind == "caught_up" and not self._follows):
                break
            if report.kind == "caught_up":
                logs.catch_up()
            yield
        logs.catch_up(for_good=True)

    def _read_output(self, line: str) -> None:
        self.on_output(line)
        if not self.url and (found := _ADDRESS.search(line)):
            self.url = found[1].replace("//0.0.0.0", "//127.0.0.1")
        if _READY in line and not self.is_ready:
            self._ready_since = time.monotonic()

    def _describe_the_wait(self, process: ServerProcess, logs: Logs) -> Progress:
        if self._ready_since and time.monotonic() - self._ready_since > _SILENT_SECONDS:
            raise self._why_nothing_came(process, logs)
        if self._folder:
            return Progress(text=f"Waiting for the plug-in's first log in {self._folder}")
        return Progress(text=f"Starting vLLM: {process.end_of_output(1)[-120:]}".rstrip(": "))

    def _why_nothing_came(self, process: ServerProcess, logs: Logs) -> DecodescopeError:
        if process.status:
            return DecodescopeError(_describe_the_end(process))
        if logs.notes:
            return _TurnedOffError(" ".join(logs.notes))
        if self._folder:
            return DecodescopeError(f"{self._folder} holds no log of the plug-in's.")
        return DecodescopeError(
            "No vLLM loaded the plug-in. The command must start vLLM, and pass PYTHONPATH on to "
            "it. For a container, use `decodescope plugin`. To record another server, give its "
            "URL instead."
        )

    def _describe(self, assembler: Assembler) -> str:
        if assembler.count:
            under_way = f", {assembler.under_way:,} under way" if assembler.under_way else ""
            return f"{counted(assembler.count, 'request')} recorded{under_way}"
        if self._command and not self.is_ready:
            return "vLLM has loaded the model, and is still starting"
        return "Waiting for the first request" + (f" at {self.url}" if self.url else "")

    def _facts(self, logs: Logs, assembler: Assembler) -> object:
        """All that `_info` learns late."""
        return self.url, assembler.grammar_engine, len(logs.engines), len(logs.notes), logs.worker

    def _info(self, logs: Logs, assembler: Assembler, started: datetime) -> RunInfo:
        engine, worker = next(iter(logs.engines.values())).ready, logs.worker
        spec, grammar_engine = RECORDING_SPEC, _ENGINES.get(assembler.grammar_engine or "")
        if assembler.grammar_engine:
            how = {"grammar.engine": grammar_engine or "auto", "grammar.strategy": "mask-first"}
            spec = WITH_OWN_GRAMMARS.model_copy(update={"replay": False})
            spec = with_values(spec, how).model_copy(update={"replay": True})
        detail = "full" if assembler.probes else "timing"
        return RunInfo(
            started=started,
            spec=spec.model_copy(update={"model": _name_of(engine.model), "detail": detail}),
            model=LoadedModelInfo(
                revision=None,
                architecture=engine.architecture,
                parameters=None,
                device=worker.device if worker else None,
                dtype=engine.dtype,
                context_length=engine.context_length,
                eos_ids=tuple(engine.eos_ids),
            ),
            runtime=worker.runner if worker else INSIDE_VLLM,
            grammar_engine=grammar_engine or assembler.grammar_engine,
            draft=None,
            clock="CUDA events" if worker and worker.is_on_cuda else "host clock",
            observed=Observed(stage_times=bool(worker), engine_steps=True, decisions=False),
            server=ServerInfo(
                kind="vllm",
                title=INSIDE_VLLM,
                url=self.url,
                version=engine.version,
                slots=engine.slots * len(logs.engines),
                speculates=engine.speculates,
                parses_reasoning=engine.parses_reasoning,
            ),
            recorded_at=INSIDE_VLLM,
            hardware=None,
            versions={"decodescope": __version__, "vllm": engine.version},
            setup=None,
            compile_ms=None,
            checks=(),
            notes=tuple(logs.notes),
        )


def _name_of(model: str) -> str:
    """Offline, vLLM's engine knows a model of the hub only by its folder in the cache."""
    cached = re.search(r"models--([^/]+)/snapshots/\w+$", model)
    return cached[1].replace("--", "/") if cached else model


def _marking_the_last(turns: Iterator[None]) -> Iterator[bool]:
    for _ in turns:
        yield False
    yield True


def _rows(assembler: Assembler, is_last: bool) -> Rows:
    try:
        return assembler.rows(is_last)
    except (ValueError, LookupError, OverflowError, TypeError, AttributeError) as error:
        raise DecodescopeError(f"The plug-in's logs could not be read: {error!r:.200}") from error


def _describe_the_end(process: ServerProcess) -> str:
    return str(
        ServerEndedError(f"vLLM ended with status {process.status}.", process.end_of_output())
    )


def _losses(logs: Logs, assembler: Assembler) -> str:
    losses = {
        f"The plug-in dropped {counted(logs.dropped, 'record')}, as its buffer was full.": (
            logs.dropped
        ),
        f"No worker timed the stages of {counted(assembler.untimed_steps, 'step')}.": (
            assembler.untimed_steps
        ),
        f"The probabilities of {counted(assembler.unprobed_tokens, 'token')} are missing.": (
            assembler.unprobed_tokens
        ),
    }
    return " ".join(text for text, count in losses.items() if count)
