"""What every back end is: it takes a spec and yields records, which are saved the same way."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import ClassVar, NamedTuple, Self, TypeAlias

from decodescope.errors import DecodescopeError, LinkLostError
from decodescope.session.info import Outcome, Progress, RunInfo
from decodescope.session.recording import Recording
from decodescope.session.records import Rows
from decodescope.session.session import Session
from decodescope.session.target import claimed
from decodescope.session.writer import SessionWriter
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import check_honoured

COMMIT_SECONDS = 0.6


class Begin(NamedTuple):
    """The run is ready. Its clock starts when the next record is asked for."""

    # This also says what the back end can observe.
    info: RunInfo
    # The requests, and whatever else is known before the first step.
    rows: Rows


class Save:
    """What has come is to be saved at once, since the back end is about to check it."""


# A `RunInfo` replaces the one that the run began with. None says only that nothing has arrived for
# a while, so that what did can be saved.
Record: TypeAlias = Progress | Begin | Rows | RunInfo | Save | Outcome | None


class Backend(ABC):
    """One run at a time. Close it, or use `with`."""

    # As the settings' declarations name it.
    name: ClassVar[str]
    # Without it, memory stays flat, and only the first and the last session are handed on. They
    # have no rows to read, which are in the file.
    keeps_rows = True

    @property
    def return_seconds(self) -> float:
        """What its next run would take longer, if another back end ran in between."""
        return 0

    def check_alive(self) -> None:  # noqa: B027 (most back ends have nothing to check)
        """Raises if a server that it started has ended."""

    @abstractmethod
    def records(self, spec: RunSpec, stop: Event) -> Generator[Record]:
        """Progress, then Begin and rows if the run gets so far, and last its Outcome.

        It ends soon after `stop` is set. If it is closed early, it gives up the run.
        """

    @abstractmethod
    def close(self) -> None:
        """Let go of what is kept between runs."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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

        The file is made once the run is ready. Before that a failure raises and a stop returns
        None; after it, the session's outcome tells of either.
        """
        check_honoured(spec, self.name)
        with claimed(path, overwrite), closing(self.records(spec, stop or Event())) as records:
            for record in records:
                match record:
                    case Progress():
                        on_update(record)
                    case Begin(info, rows):
                        recording = Recording(info, path.parent)
                        recording.append(rows)
                        writer = SessionWriter(path, recording.session, overwrite)
                        on_update(recording.session)
                        return _save(records, recording, writer, on_update, self.keeps_rows)
                    case Outcome(status="failed"):
                        raise DecodescopeError(record.message)
        return None


def _save(
    records: Iterator[Record],
    recording: Recording,
    writer: SessionWriter,
    on_update: Callable[[Progress | Session], None],
    keeps_rows: bool,
) -> Session:
    outcome, next_commit = Outcome(status="interrupted"), 0.0
    # The session as it is on disk, and then as it stood after each later record.
    states = [recording.session]
    try:
        for record in records:
            match record:
                case Outcome():
                    outcome = record
                    break
                case Progress():
                    on_update(record)
                case dict():
                    recording.append(record)
                case RunInfo():
                    recording.session = replace(recording.session, info=record)
            if recording.session is not states[-1]:
                states.append(recording.session)
                if keeps_rows:
                    on_update(recording.session)
            if isinstance(record, Save) or time.monotonic() >= next_commit:
                next_commit = time.monotonic() + COMMIT_SECONDS
                writer.commit(recording.session)
                if not keeps_rows and len(states) > 1:
                    writer.forget_rows()
                    recording.forget_rows()
                states = [recording.session]
    except DecodescopeError as error:
        lost = isinstance(error, LinkLostError)
        outcome = Outcome(status="interrupted" if lost else "failed", message=str(error))
    finally:
        session = _finish(writer, states, outcome)
    on_update(session)
    return session


def _finish(writer: SessionWriter, states: list[Session], outcome: Outcome) -> Session:
    """Saves the latest state that there is room for, and returns that one."""
    for session in reversed(states):
        try:
            writer.commit(session)
            break
        except DecodescopeError as error:
            outcome = Outcome(status="failed", message=str(error))
    writer.close(outcome)
    return replace(session, outcome=outcome)
