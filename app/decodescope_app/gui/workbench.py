"""What the tabs work with: the set-up, the open session, and the engine."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from PySide6.QtCore import QObject, Signal
from PySide6.QtWidgets import QFileDialog

from decodescope.backends.backend import Backend
from decodescope.backends.local.engine import Engine
from decodescope.errors import DecodescopeError, StoppedError
from decodescope.session.session import Session
from decodescope_app.gui.form.setup_form import SetupForm
from decodescope_app.gui.state.live_run import LiveRun
from decodescope_app.gui.state.playhead import Playhead
from decodescope_app.gui.state.run_thread import Work
from decodescope_app.gui.widgets.messages import Banner, StatusBar
from decodescope_app.storage import new_session_path, sessions_folder


class Workbench(QObject):
    launched = Signal()
    sampler_wanted = Signal()
    # One that needed no engine, for its tab to show.
    result_ready = Signal(object)
    # With its path.
    session_opened = Signal(object, object)

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.playhead = Playhead(self)
        self.live = LiveRun(self)
        self.form = SetupForm()
        self.banner = Banner()
        self.status = StatusBar()
        # Of the open session.
        self.path: Path | None = None
        # These outlive the tabs, which are made anew for another theme: each one's result by its
        # title, and the two sessions that are compared, if two are.
        self.results: dict[str, Any] = {}
        self.compared: dict[str, Session] = {}
        # Where each result is, by the moment that it started.
        self.saved_at: dict[datetime, Path] = {}

    def session(self) -> Session:
        if not self.playhead.session:
            raise DecodescopeError("There is no session to start from. Run one, or open one.")
        return self.playhead.session

    def is_free(self) -> bool:
        """If the engine is not, the status bar says so."""
        if self.live.busy:
            self.status.show_text("The engine is busy. Wait for it, or press Stop.")
        return not self.live.busy

    def backend(self) -> Backend:
        """The one that Set-up names. Raises StoppedError if the user will not have it used."""
        if not self.form.server.is_in_use:
            return self.live.engine
        if not (server := self.form.server.server()):
            raise StoppedError
        if self.live.server:
            self.live.server.close()
        self.live.server = server
        return server

    def engine(self) -> Engine:
        """For work that reads the model's own files."""
        if self.form.server.is_in_use:
            raise DecodescopeError(
                "This needs the model's own files, which a server does not give. Put its hub id, "
                "folder or GGUF in the Model field."
            )
        return self.live.engine

    def launch(self, prepare: Callable[[Path], Work | None]) -> None:
        """`prepare` gets the path at which the result is saved, and may cancel by giving None."""
        if not self.is_free():
            return
        with self.banner.catching(), suppress(StoppedError):
            if work := prepare(path := new_session_path()):
                self.live.engine.move_to(self.form.location())
                self.live.start(work, path)
                self.banner.hide()
                self.launched.emit()

    def ask_for_session(self, title: str) -> Path | None:
        folder = str(self.path.parent if self.path else sessions_folder())
        name, _ = QFileDialog.getOpenFileName(self.form.window(), title, folder, "Sessions (*.h5)")
        return Path(name) if name else None
