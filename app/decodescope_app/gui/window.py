"""The main window: wiring only."""

import signal
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import QSettings, QSize, Qt, QTimer, Signal
from PySide6.QtGui import QCloseEvent, QPaintEvent
from PySide6.QtWidgets import (
    QApplication,
    QFileDialog,
    QMainWindow,
    QScrollArea,
    QSplitter,
    QTabWidget,
    QVBoxLayout,
    QWidget,
)

from decodescope.analysis.findings import remarks
from decodescope.comparison import Comparison
from decodescope.errors import DecodescopeError
from decodescope.export.tables import TableName
from decodescope.session.memory import Session
from decodescope.session.reader import read_session
from decodescope_app.exporting import export
from decodescope_app.gui.live_run import LiveRun
from decodescope_app.gui.messages import Banner, StatusBar
from decodescope_app.gui.playhead import Playhead
from decodescope_app.gui.recent import RecentSessions
from decodescope_app.gui.setup_form import SetupForm
from decodescope_app.gui.theme import DARK, LIGHT, Theme, palette, style_sheet
from decodescope_app.gui.toolbar import Toolbar
from decodescope_app.samples import file_sample, session_samples
from decodescope_app.storage import data_folder, new_session_path, sessions_folder

if TYPE_CHECKING:
    from decodescope_app.gui.dashboard import Dashboard


def show_window(app: QApplication, session: Path | None) -> int:
    opened = (read_session(session), session) if session else None
    window = Window()
    # The plots' library is slow to import, so the window paints before they are made.
    fill = (lambda: window.show_session(*opened)) if opened else window.draw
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
        self.path: Path | None = None
        self.comparison: Comparison | None = None
        self._settings = QSettings(str(data_folder() / "window.ini"), QSettings.Format.IniFormat)
        self.playhead = Playhead(self)
        self.live = LiveRun(self)
        self.toolbar = Toolbar(self.playhead)
        self.form = SetupForm()
        self.recent = RecentSessions(self._settings)
        self.banner = Banner()
        self.status = StatusBar()
        self._lay_out()
        system_is_dark = QApplication.styleHints().colorScheme() == Qt.ColorScheme.Dark
        self._set_theme(DARK if self._settings.value("dark", system_is_dark, bool) else LIGHT)
        self._connect()
        self._set_running(False)

    @cached_property
    def dashboard(self) -> "Dashboard":
        from decodescope_app.gui.dashboard import Dashboard

        dashboard = Dashboard(self._theme, self.playhead)
        dashboard.engines.start.clicked.connect(self.compare_engines)
        dashboard.engines.show_comparison(self.comparison)
        self._results.insertWidget(0, dashboard, 1)
        return dashboard

    def draw(self) -> None:
        self.dashboard.draw()

    def run(self) -> None:
        self._launch(lambda: self.live.start(self.form.spec(), new_session_path()))

    def compare_engines(self) -> None:
        view, session = self.dashboard.engines, self.playhead.session
        source, files = view.source.currentData(), []
        if source == "files" and not (
            files := QFileDialog.getOpenFileNames(self, "Texts to feed")[0]
        ):
            return

        def start() -> None:
            samples = session_samples(session) if session and source == "session" else []
            samples += [file_sample(Path(name)) for name in files]
            experiments = {"blame": view.blame.isChecked(), "scaling": view.scaling.isChecked()}
            self.live.compare(self.form.comparison_spec({"samples": samples, **experiments}))

        self._launch(start)

    def open(self, path: Path) -> None:
        try:
            self.show_session(read_session(path), path)
        except DecodescopeError as error:
            self.banner.show_error(str(error))

    def show_session(self, session: Session, path: Path) -> None:
        self.form.fill(session.info.spec_to_repeat())
        self._load(session, path)

    def export(self, path: Path, table: TableName) -> None:
        assert self.playhead.session
        try:
            # The file dialog has asked about replacing a file.
            export(self.playhead.session, path, table, overwrite=True)
        except DecodescopeError as error:
            self.banner.show_error(str(error))
        else:
            self.status.show_text(f"Wrote {path}")

    def paintEvent(self, event: QPaintEvent) -> None:
        self.painted.emit()

    def closeEvent(self, event: QCloseEvent) -> None:
        self.live.close()
        super().closeEvent(event)

    def _lay_out(self) -> None:
        self.addToolBar(self.toolbar)
        self.setStatusBar(self.status)
        scrolled_form = QScrollArea(widgetResizable=True)
        scrolled_form.setFrameShape(QScrollArea.Shape.NoFrame)
        scrolled_form.setWidget(self.form)
        self.tabs = QTabWidget()
        self.tabs.addTab(scrolled_form, "Set-up")
        self.tabs.addTab(self.recent, "Recent sessions")
        results = QWidget()
        self._results = QVBoxLayout(results)
        self._results.setContentsMargins(0, 0, 6, 0)
        self._results.setSpacing(5)
        self._results.addWidget(self.banner)
        splitter = QSplitter()
        splitter.addWidget(self.tabs)
        splitter.addWidget(results)
        splitter.setStretchFactor(1, 1)
        splitter.setSizes([310, 1000])
        self.setCentralWidget(splitter)
        self.resize(self.screen().availableSize().boundedTo(QSize(1440, 900)))

    def _connect(self) -> None:
        self.toolbar.run.triggered.connect(self.run)
        self.toolbar.stop.triggered.connect(self.live.stop)
        self.toolbar.open.triggered.connect(self._ask_to_open)
        self.toolbar.switch_theme.triggered.connect(self._switch_theme)
        self.toolbar.export_menu.chosen.connect(self.export)
        self.form.grammar.failed.connect(self.banner.show_error)
        self.form.prompt.failed.connect(self.banner.show_error)
        self.recent.chosen.connect(self.open)
        self.playhead.changed.connect(self.draw)
        self.live.progressed.connect(self.status.show_progress)
        self.live.began.connect(self._load)
        self.live.grew.connect(self._grow)
        self.live.compared.connect(self._show_comparison)
        self.live.ended.connect(self._end)

    def _set_theme(self, theme: Theme) -> None:
        self._theme = theme
        QApplication.setPalette(palette(theme))
        self.setStyleSheet(style_sheet(theme))
        self.toolbar.set_theme(theme)

    def _switch_theme(self) -> None:
        self._settings.setValue("dark", self._theme is LIGHT)
        # The views hold no state of the session, so new ones are simpler than repainted ones.
        tab = self.dashboard.tabs.currentIndex()
        self.dashboard.hide()
        self.dashboard.deleteLater()
        del self.dashboard
        self._set_theme(DARK if self._theme is LIGHT else LIGHT)
        self.dashboard.tabs.setCurrentIndex(tab)
        self.draw()

    def _launch(self, start: Callable[[], None]) -> None:
        if self.live.busy:
            self.status.show_text("The engine is busy. Wait for it, or press Stop.")
            return
        try:
            start()
        except DecodescopeError as error:
            self.banner.show_error(str(error))
            return
        self.banner.hide()
        self._set_running(True)

    def _show_comparison(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.dashboard.engines.show_comparison(comparison)
        self.status.end_progress("The engines are compared.")

    def _set_running(self, running: bool) -> None:
        self.toolbar.set_running(running)
        self.recent.list.setEnabled(not running)

    def _load(self, session: Session, path: Path) -> None:
        self.path = path
        self.toolbar.export_menu.stem = path.stem
        self.setWindowTitle(f"{path.name} – decodescope")
        self.dashboard.plots[0].fit()
        self.playhead.load(session)
        self._describe(session, path)

    def _grow(self, session: Session) -> None:
        assert self.path
        self.playhead.grow(session)
        if session.outcome.status != "running":
            self._describe(session, self.path)

    def _describe(self, session: Session, path: Path) -> None:
        self.recent.add(path, session)
        self.status.show_session(session, path)
        self.banner.show_lines(remarks(session), failed=session.outcome.status == "failed")

    def _end(self, error: str) -> None:
        self._set_running(False)
        self.status.end_progress("Failed." if error else "Stopped.")
        if error:
            self.banner.show_error(error)

    def _ask_to_open(self) -> None:
        folder = str(self.path.parent if self.path else sessions_folder())
        if name := QFileDialog.getOpenFileName(self, "Open", folder, "Sessions (*.h5)")[0]:
            self.open(Path(name))
