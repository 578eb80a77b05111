"""What the tabs work with: the settings, the open session, and the engine."""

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
from decodescope.results.kinds import side_names
from decodescope.session.session import Session
from decodescope_app.gui.form.setup_form import SetupForm
from decodescope_app.gui.state.live_run import LiveRun
from decodescope_app.gui.state.playhead import Playhead
from decodescope_app.gui.state.run_start import RunStart
from decodescope_app.gui.state.run_thread import Prepare
from decodescope_app.gui.widgets.messages import Banner, StatusBar
from decodescope_app.storage import new_session_path, sessions_folder


class Workbench(QObject):
    # With whether a tab is to get its result.
    launched = Signal(bool)
    settings_wanted = Signal()
    sampler_wanted = Signal()
    # One of the open session's, to be put in Settings.
    request_wanted = Signal(int)
    # What a tool's work gave, and where to save it.
    study_done = Signal(object, object)
    # One that needed no engine, for its tab to show.
    result_ready = Signal(object)
    # With its path.
    session_opened = Signal(object, object)

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.playhead = Playhead(self)
        self.live = LiveRun(self)
        self.run_start = RunStart(self)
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
        # What the user last typed to start a server. It may hold a key, so it is not saved.
        self.server_command = self.server_host = ""
        # What the user calls a saved result, or else "". The list of sessions knows.
        self.name_of: Callable[[Path], str] = lambda path: ""
        self._on_result: Callable[[Any], None] | None = None
        self.live.produced.connect(self._deliver)

    def session(self) -> Session:
        if not self.playhead.session:
            raise DecodescopeError("This needs a run to start from. Press Run, or open a session.")
        return self.playhead.session

    def side_names(self, first: Path, second: Path) -> tuple[str, str]:
        return side_names(first, second, (self.name_of(first), self.name_of(second)))

    def is_free(self) -> bool:
        """If work is under way, the status bar says so."""
        if self.live.busy:
            self.status.showMessage("Something is still running. Wait, or press Stop.", 4000)
        return not self.live.busy

    def backend(self) -> Backend:
        """The one that the settings name. Raises StoppedError if the user will not have it used."""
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
                "This needs the model's own files, which a server does not provide. Choose Model "
                "or GGUF in Settings."
            )
        return self.live.engine

    def launch(self, prepare: Prepare, on_result: Callable[[Any], None] | None = None) -> None:
        """Without `on_result`, a result is shown in its tab and saved."""
        if not self.is_free():
            return
        with self.banner.catching(), suppress(StoppedError):
            if work := prepare(path := new_session_path()):
                self.live.engine.move_to(self.form.location())
                self._on_result = on_result
                self.live.start(work, path)
                self.banner.hide()
                self.launched.emit(on_result is None)

    def ask_for_session(self, title: str) -> Path | None:
        folder = str(self.path.parent if self.path else sessions_folder())
        name, _ = QFileDialog.getOpenFileName(self.form.window(), title, folder, "Sessions (*.h5)")
        return Path(name) if name else None

    def _deliver(self, result: object, path: Path) -> None:
        if self._on_result:
            self._on_result(result)
        else:
            self.study_done.emit(result, path)
