"""The main window: wiring only."""

import signal
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import QSize, Qt, QTimer, Signal
from PySide6.QtGui import (
    QCloseEvent,
    QContextMenuEvent,
    QDragEnterEvent,
    QDropEvent,
    QIcon,
    QPaintEvent,
)
from PySide6.QtWidgets import (
    QApplication,
    QMainWindow,
    QScrollArea,
    QTabWidget,
    QVBoxLayout,
    QWidget,
)

from decodescope.backends.server.server import Server
from decodescope.errors import DecodescopeError
from decodescope.llama_cpp_build import LLAMA_CPP_MISSING
from decodescope.presentation.notes import notes
from decodescope.results.kinds import kind_of, read_result, write_result
from decodescope.session.session import Session
from decodescope.spec.pasted.reading import is_pasted
from decodescope.spec.run_spec import RunSpec
from decodescope.studies.model_info.running import ask_for_recommended
from decodescope_app.gui.exports import Exports
from decodescope_app.gui.form.dropping import use_of
from decodescope_app.gui.form.pasting import Pasting
from decodescope_app.gui.recent import RecentSessions
from decodescope_app.gui.state.preferences import Preferences
from decodescope_app.gui.state.run_thread import Work
from decodescope_app.gui.toolbar import Toolbar
from decodescope_app.gui.widgets.basic import plain_question, split
from decodescope_app.gui.widgets.theme import palette, style_sheet
from decodescope_app.gui.workbench import Workbench
from decodescope_assets import ICON

if TYPE_CHECKING:
    from decodescope_app.gui.tabs.dashboard import Dashboard


def show_window(app: QApplication, session: Path | None) -> int:
    opened = (read_result(session), session) if session else None
    app.setDesktopFileName("decodescope")
    app.setWindowIcon(QIcon(str(ICON)))
    window = Window()
    # The plots' library is slow to import, so the window paints before they are made.
    fill = (lambda: window.show_saved(*opened)) if opened else window.draw
    window.painted.connect(
        lambda: QTimer.singleShot(0, fill), Qt.ConnectionType.SingleShotConnection
    )
    window.show()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: QTimer.singleShot(0, app.closeAllWindows))
    # Python handles a signal only when it next runs.
    heartbeat = QTimer(window, interval=300)
    heartbeat.timeout.connect(lambda: None)
    heartbeat.start()
    return app.exec()


class Window(QMainWindow):
    painted = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.setWindowTitle("decodescope")
        self.setAcceptDrops(True)
        # A click on anything but a field gives the keys back to the plots.
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self._preferences = Preferences()
        self.workbench = workbench = Workbench(self)
        self.playhead, self.live, self.form = workbench.playhead, workbench.live, workbench.form
        self.banner, self.status = workbench.banner, workbench.status
        self.toolbar = Toolbar(self.playhead)
        self.recent = RecentSessions(self._preferences)
        self.exports = Exports(self, workbench)
        self.pasting = Pasting(self, self.form)
        self._described: Session | None = None
        self._lay_out()
        self._set_theme()
        self._connect()
        self._set_running(False)
        last, server = self._preferences.last_setup(), self._preferences.server()
        if last and server[0]:
            self.form.fill_for_server(last, *server)
        elif last:
            self.form.fill(last)
        self.form.set_location(self._preferences.location())
        self.setFocus()

    @cached_property
    def dashboard(self) -> "Dashboard":
        from decodescope_app.gui.keys import add_keys
        from decodescope_app.gui.tabs.dashboard import Dashboard

        self.toolbar.set_theme(theme := self._preferences.theme())
        dashboard = Dashboard(theme, self.workbench)
        dashboard.restore(self._preferences)
        add_keys(self.workbench, dashboard)
        if self._described:
            dashboard.show_conclusions(self._described)
        dashboard.tabs.currentChanged.connect(self.draw)
        self._results.insertWidget(0, dashboard, 1)
        return dashboard

    def draw(self) -> None:
        # The wide tables are read only now, from a file that may have been damaged since.
        with self.banner.catching():
            self.dashboard.draw()

    def run(self) -> None:
        def prepare(path: Path) -> Work:
            spec, backend = self.form.spec(), self.workbench.backend()
            self._keep_setup(spec)
            return partial(backend.run, spec, path)

        self.workbench.launch(prepare)

    def open(self, path: Path) -> None:
        with self.banner.catching():
            self.show_saved(read_result(path), path)

    def show_saved(self, saved: object, path: Path) -> None:
        if isinstance(saved, Session):
            spec = saved.info.spec_to_repeat()
            if server := saved.info.server:
                self.form.fill_for_server(spec, server.url, spec.model, is_confirmed=False)
            else:
                self.form.fill(spec)
            self._load(saved, path)
            return
        self.workbench.saved_at[kind_of(saved).headline(saved).started] = path
        self.dashboard.show_result(saved)
        self.recent.add(path, saved)
        self.status.show_text(f"Saved in {path}")

    def _keep_setup(self, spec: RunSpec) -> None:
        server = self.form.server
        self._preferences.keep_setup(spec)
        self._preferences.keep_server(
            server.url, server.model.currentText(), not server.is_unconfirmed
        )

    def _take_recommended(self) -> None:
        workbench = self.workbench
        workbench.launch(
            lambda _: partial(ask_for_recommended, workbench.backend(), self.form.spec())
        )

    def _list_models(self) -> None:
        def prepare(_: Path) -> Work:
            server = self.workbench.backend()
            assert isinstance(server, Server)
            return lambda stop, on_update: server.describe(stop)

        self.workbench.launch(prepare)

    def _show_the_sampler(self) -> None:
        self.tabs.setCurrentWidget(self._scrolled_form)
        (field := self.form.reveal_sampler()).setFocus()
        # Once the form has been laid out again.
        QTimer.singleShot(50, self, lambda: self._scrolled_form.ensureWidgetVisible(field))

    def _show_pasted(self, notes: list[str]) -> None:
        self.tabs.setCurrentWidget(self._scrolled_form)
        self.banner.show_lines([" ".join(notes)], failed=False)

    def take_files(self, paths: list[Path]) -> None:
        """Of two sessions, the first is opened and compared with the second."""
        uses: dict[str, Callable[[Path], None]] = {
            "session": self.open,
            "model": lambda path: self.form.model.setText(str(path)),
            "grammar": self.form.grammar.load,
            "run file": self.form.load,
            "prompts": self.form.prompt.load,
            "tools": self.form.prompt.load_tools,
        }
        for path in paths:
            if (use := use_of(path)) == "session" and not self.workbench.is_free():
                continue
            uses[use](path)
            if use == "session":
                uses[use] = self._compare_with

    def paintEvent(self, event: QPaintEvent) -> None:
        self.painted.emit()

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        dragged = event.mimeData()
        has_files = any(url.isLocalFile() for url in dragged.urls())
        event.setAccepted(has_files or is_pasted(dragged.text()))

    def dropEvent(self, event: QDropEvent) -> None:
        urls = event.mimeData().urls()
        if paths := [Path(url.toLocalFile()) for url in urls if url.isLocalFile()]:
            self.take_files(paths)
        else:
            self.pasting.take(event.mimeData().text())

    def contextMenuEvent(self, event: QContextMenuEvent) -> None:
        if menu := self.exports.panel_menu(event.pos()):
            menu.exec(event.globalPos())
            menu.deleteLater()

    def closeEvent(self, event: QCloseEvent) -> None:
        self.live.close()
        self._preferences.keep_location(self.form.location())
        self._preferences.keep_window(self, self._columns)
        self.dashboard.remember(self._preferences)
        # A form that is half filled in leaves the last one that ran.
        with suppress(DecodescopeError):
            self._keep_setup(self.form.spec())
        super().closeEvent(event)

    def _lay_out(self) -> None:
        self.addToolBar(self.toolbar)
        self.setStatusBar(self.status)
        self._scrolled_form = QScrollArea(widgetResizable=True)
        self._scrolled_form.setFrameShape(QScrollArea.Shape.NoFrame)
        self._scrolled_form.setWidget(self.form)
        self.tabs = QTabWidget()
        self.tabs.addTab(self._scrolled_form, "Set-up")
        self.tabs.addTab(self.recent, "Recent sessions")
        results = QWidget()
        self._results = QVBoxLayout(results)
        self._results.setContentsMargins(0, 0, 6, 0)
        self._results.setSpacing(5)
        self._results.addWidget(self.banner)
        self._columns = split(Qt.Orientation.Horizontal, {self.tabs: 320, results: 1000})
        self._columns.setStretchFactor(1, 1)
        self.setCentralWidget(self._columns)
        self.resize(self.screen().availableSize().boundedTo(QSize(1440, 900)))
        self._preferences.restore_window(self, self._columns)

    def _connect(self) -> None:
        self.toolbar.run.triggered.connect(self.run)
        self.toolbar.stop.triggered.connect(self.live.stop)
        self.toolbar.open.triggered.connect(self._ask_to_open)
        self.toolbar.switch_theme.triggered.connect(self._switch_theme)
        self.form.failed.connect(self.banner.show_error)
        self.form.pasted.connect(self._show_pasted)
        self.form.recommended.clicked.connect(self._take_recommended)
        self.form.server.list_models.clicked.connect(self._list_models)
        self.form.prompt.preview.clicked.connect(lambda: self.dashboard.preview_prompt())
        self.recent.chosen.connect(self.open)
        self.recent.compared.connect(self._compare_with)
        self.playhead.changed.connect(self.draw)
        self.live.progressed.connect(self.status.show_progress)
        self.live.began.connect(self._load)
        self.live.grew.connect(self._grow)
        self.live.advanced.connect(lambda result: self.dashboard.show_result(result))
        self.workbench.session_opened.connect(self.show_saved)
        self.live.produced.connect(self._take)
        self.live.ended.connect(self._end)
        self.workbench.launched.connect(lambda: self._set_running(True))
        self.workbench.sampler_wanted.connect(self._show_the_sampler)
        self.workbench.result_ready.connect(lambda result: self.dashboard.show_result(result))
        self.toolbar.export_menu.aboutToShow.connect(self._fill_export_menu)

    def _fill_export_menu(self) -> None:
        self.exports.fill_menu(
            self.toolbar.export_menu, self.dashboard.exportable, self.dashboard.page
        )

    def _compare_with(self, path: Path) -> None:
        self.dashboard.compare_with(path)

    def _set_theme(self) -> None:
        QApplication.setPalette(palette(theme := self._preferences.theme()))
        self.setStyleSheet(style_sheet(theme))

    def _switch_theme(self) -> None:
        # The views hold no state of the session, so new ones are simpler than repainted ones.
        tab = self.dashboard.tab
        self.dashboard.remember(self._preferences)
        self._preferences.switch_theme()
        self.dashboard.hide()
        self.dashboard.deleteLater()
        del self.dashboard
        self._set_theme()
        self.dashboard.show_tab(tab)
        self.draw()

    def _take(self, result: object, path: Path) -> None:
        if isinstance(result, str):
            self.status.end_progress(result)
            return
        self.status.end_progress("Done.")
        if isinstance(result, dict):
            self.form.set_sampler(result)
            return
        self.dashboard.show_result(result)
        if self.dashboard.exportable:
            with self.banner.catching():
                write_result(result, path)
                self.show_saved(result, path)

    def _set_running(self, running: bool) -> None:
        self.toolbar.set_running(running)
        self.recent.list.setEnabled(not running)

    def _load(self, session: Session, path: Path) -> None:
        self.workbench.path = path
        self.setWindowTitle(f"{path.name} – decodescope")
        self.dashboard.begin_session(session)
        self._describe(session, path)
        self.playhead.load(session)
        self.dashboard.show_the_session()

    def _grow(self, session: Session) -> None:
        assert self.workbench.path
        if session.outcome.status != "running":
            self._describe(session, self.workbench.path)
        self.playhead.grow(session)

    def _describe(self, session: Session, path: Path) -> None:
        self.recent.add(path, session)
        self.status.show_session(session, path)
        self.banner.show_lines(notes(session), failed=session.outcome.status == "failed")
        self._described = session
        self.dashboard.show_conclusions(session)

    def _end(self, error: str) -> None:
        self._set_running(False)
        if self.live.server:
            self.form.server.offer(self.live.server)
        self.status.end_progress("Failed." if error else "Stopped.")
        if error:
            self.banner.show_error(error)
        if error.startswith(LLAMA_CPP_MISSING):
            self._offer_to_build()

    def _offer_to_build(self) -> None:
        question = plain_question(
            "Build llama.cpp",
            "This needs llama.cpp, which is not installed. Download and build it now? That "
            "takes a few minutes.",
            self,
        )
        question.accepted.connect(
            lambda: self.workbench.launch(
                lambda _: partial(self.live.engine.ask, "build_llama_cpp")
            )
        )
        question.open()

    def _ask_to_open(self) -> None:
        if path := self.workbench.ask_for_session("Open"):
            self.open(path)
