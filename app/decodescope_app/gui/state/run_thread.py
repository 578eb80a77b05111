"""The worker thread that launches the engine's work."""

import traceback
from collections.abc import Callable
from pathlib import Path
from threading import Event
from typing import Any, TypeAlias

from PySide6.QtCore import QThread, Signal

from decodescope.errors import DecodescopeError, StoppedError, first_line
from decodescope.session.info import Progress
from decodescope.session.session import Session

# Called with `stop` and `on_update`, as the client's methods are.
Work: TypeAlias = Callable[..., object]
# Gets the path at which the result is saved, and may cancel by giving None.
Prepare: TypeAlias = Callable[[Path], Work | None]
# Starts work, and says what is to be done with its result.
Launch: TypeAlias = Callable[[Prepare, Callable[[Any], None]], None]


class RunThread(QThread):
    """The window reads the latest state when it has time, so that a fast run builds no backlog."""

    # The findings are due, and must not wait for the next frame.
    further_passes_began = Signal()

    def __init__(self, work: Work) -> None:
        super().__init__()
        self.stop = Event()
        self.progress: Progress | None = Progress(text="Starting")
        self.session: Session | None = None
        # So far, of work that gives it piece by piece; and in the end.
        self.early_result: object = None
        self.result: object = None
        self.error: str | None = None
        self._work = work

    def run(self) -> None:
        try:
            self.result = self._work(stop=self.stop, on_update=self._keep)
        except StoppedError:
            pass
        except DecodescopeError as error:
            self.error = str(error)
        except Exception as error:
            traceback.print_exc()
            self.error = f"The run failed with {type(error).__name__}: {first_line(error)}"

    def _keep(self, update: object) -> None:
        if isinstance(update, Progress):
            is_first_since_the_tokens = self.session and not self.progress
            self.progress = update
            if is_first_since_the_tokens:
                self.further_passes_began.emit()
        elif not isinstance(update, Session):
            self.early_result = update
        elif self.session is None or update.outcome.status != "running":
            self.progress, self.session = None, update
        else:
            self.session = update
