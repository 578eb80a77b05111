"""The main window: wiring only."""

import signal
from collections.abc import Callable
from functools import cached_property, partial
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
from decodescope.inspection import Inspection
from decodescope.session.memory import Session
from decodescope.spec import RunSpec
from decodescope.verification.file import read_saved, write_verification
from decodescope.verification.results import Verification
from decodescope_app.exporting import export
from decodescope_app.gui.launchers import comparing, verifying
from decodescope_app.gui.live_run import LiveRun
from decodescope_app.gui.messages import Banner, StatusBar
from decodescope_app.gui.playhead import Playhead
from decodescope_app.gui.recent import RecentSessions
from decodescope_app.gui.run_thread import Work
from decodescope_app.gui.setup_form import SetupForm
from decodescope_app.gui.theme import DARK, LIGHT, Theme, palette, style_sheet
from decodescope_app.gui.toolbar import Toolbar
from decodescope_app.storage import data_folder, new_session_path, sessions_folder

if TYPE_CHECKING:
    from decodescope_app.gui.dashboard import Dashboard


def show_window(app: QApplication, session: Path | None) -> int:
    opened = (read_saved(session), session) if session else None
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
        self.path: Path | None = None
        self.comparison: Comparison | None = None
        self.verification: Verification | None = None
        self.inspection: Inspection | None = None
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

        self.toolbar.set_theme(self._theme)
        dashboard = Dashboard(self._theme, self.playhead)
        dashboard.engines.start.clicked.connect(self.compare_engines)
        dashboard.engines.show_comparison(self.comparison)
        dashboard.verification.start.clicked.connect(self.verify_sampler)
        dashboard.verification.show_verification(self.verification)
        dashboard.model.start.clicked.connect(lambda: self.inspect(with_prompts=False))
        dashboard.model.preview.clicked.connect(lambda: self.inspect(with_prompts=True))
        dashboard.model.show_inspection(self.inspection)
        dashboard.tabs.currentChanged.connect(self.draw)
        self._results.insertWidget(0, dashboard, 1)
        return dashboard

    def draw(self) -> None:
        self.dashboard.draw()
        self.toolbar.export.setEnabled(self._exportable() is not None)
        self.toolbar.export_menu.offer(verification=self.dashboard.tab == "Sampler")

    def run(self) -> None:
        self._launch(lambda spec, path: partial(self.live.engine.run, spec, path))

    def compare_engines(self) -> None:
        view, session = self.dashboard.engines, self.playhead.session
        self._launch(lambda spec, _: comparing(self.live.engine, spec, view, session))

    def verify_sampler(self) -> None:
        view, session = self.dashboard.verification, self.playhead.session
        self._launch(lambda spec, _: verifying(self.live.engine, spec, view, session))

    def inspect(self, with_prompts: bool) -> None:
        self.dashboard.show_tab("Model")
        self._launch(lambda spec, _: partial(self.live.engine.inspect, spec, with_prompts))

    def open(self, path: Path) -> None:
        try:
            self.show_saved(read_saved(path), path)
        except DecodescopeError as error:
            self.banner.show_error(str(error))

    def show_saved(self, saved: Session | Verification, path: Path) -> None:
        if isinstance(saved, Session):
            self.form.fill(saved.info.spec_to_repeat())
            self._load(saved, path)
            return
        self.verification = saved
        self.dashboard.verification.show_verification(saved)
        self.dashboard.show_tab("Sampler")
        self.recent.add(path, saved)
        self.status.end_progress("")
        self.status.show_text(f"Saved in {path}")
        self.draw()

    def export(self, path: Path, table: TableName) -> None:
        shown = self._exportable()
        assert shown
        try:
            # The file dialog has asked about replacing a file.
            export(shown, path, table, overwrite=True)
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
        self.form.failed.connect(self.banner.show_error)
        self.recent.chosen.connect(self.open)
        self.playhead.changed.connect(self.draw)
        self.live.progressed.connect(self.status.show_progress)
        self.live.began.connect(self._load)
        self.live.grew.connect(self._grow)
        self.live.produced.connect(self._take)
        self.form.prompt.preview.clicked.connect(lambda: self.inspect(with_prompts=True))
        self.live.ended.connect(self._end)

    def _set_theme(self, theme: Theme) -> None:
        self._theme = theme
        QApplication.setPalette(palette(theme))
        self.setStyleSheet(style_sheet(theme))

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

    def _launch(self, prepare: Callable[[RunSpec, Path], Work | None]) -> None:
        if self.live.busy:
            self.status.show_text("The engine is busy. Wait for it, or press Stop.")
            return
        try:
            work = prepare(self.form.spec(), path := new_session_path())
        except DecodescopeError as error:
            self.banner.show_error(str(error))
            return
        if work:
            self.live.start(work, path)
            self.banner.hide()
            self._set_running(True)

    def _exportable(self) -> Session | Verification | None:
        return self.verification if self.dashboard.tab == "Sampler" else self.playhead.session

    def _take(self, result: Verification | Comparison | Inspection, path: Path) -> None:
        if isinstance(result, Verification):
            try:
                write_verification(result, path)
            except DecodescopeError as error:
                self.banner.show_error(str(error))
            self.show_saved(result, path)
        elif isinstance(result, Comparison):
            self.comparison = result
            self.dashboard.engines.show_comparison(result)
        else:
            self.inspection = result
            self.dashboard.model.show_inspection(result)
        self.status.end_progress("Done.")

    def _set_running(self, running: bool) -> None:
        self.toolbar.set_running(running)
        self.recent.list.setEnabled(not running)

    def _load(self, session: Session, path: Path) -> None:
        self.path = path
        self.toolbar.export_menu.stem = path.stem
        self.setWindowTitle(f"{path.name} – decodescope")
        self.dashboard.plots[0].fit()
        if not self.dashboard.shows_the_session:
            self.dashboard.show_tab("Timing")
        self.playhead.load(session)
        if (tints := self.dashboard.output.tint).value in ("surprise", "drafts"):
            tints.choose("drafts" if session.info.draft else "surprise")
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
