"""The worker thread that launches a run and saves it."""

import traceback
from pathlib import Path
from threading import Event

from PySide6.QtCore import QThread

from decodescope.client import Engine
from decodescope.errors import DecodescopeError, first_line
from decodescope.info import Progress
from decodescope.session.memory import Session
from decodescope.spec import RunSpec


class RunThread(QThread):
    """The window reads `latest` when it has time, so that a fast run builds no backlog."""

    def __init__(self, engine: Engine, spec: RunSpec, path: Path) -> None:
        super().__init__()
        self.path = path
        self.stop = Event()
        self.latest: Progress | Session = Progress(text="Starting the engine")
        self.error: str | None = None
        self._engine = engine
        self._spec = spec

    def run(self) -> None:
        try:
            self._engine.run(self._spec, self.path, stop=self.stop, on_update=self._keep)
        except DecodescopeError as error:
            self.error = str(error)
        except Exception as error:
            traceback.print_exc()
            self.error = f"The run failed with {type(error).__name__}: {first_line(error)}"

    def _keep(self, update: Progress | Session) -> None:
        self.latest = update
