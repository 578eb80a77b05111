"""The main window: wiring only."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import QSize, Qt, Signal
from PySide6.QtGui import (
    QCloseEvent,
    QContextMenuEvent,
    QDragEnterEvent,
    QDropEvent,
    QPaintEvent,
)
from PySide6.QtWidgets import QApplication, QMainWindow, QStackedWidget, QVBoxLayout, QWidget

from decodescope.errors import DecodescopeError
from decodescope.formatting import visible
from decodescope.spec.pasted.reading import is_pasted
from decodescope_app.gui.exports import Exports
from decodescope_app.gui.form.queries import connect_queries
from decodescope_app.gui.form.remembering import keep_setup, restore_setup
from decodescope_app.gui.importing.dropping import use_of
from decodescope_app.gui.importing.filling import ask_for_run_file, take_run_file
from decodescope_app.gui.importing.pasting import Pasting
from decodescope_app.gui.runner import RunLauncher
from decodescope_app.gui.side_bar import WIDTH, SideBar
from decodescope_app.gui.start.preloading import Preloader
from decodescope_app.gui.start.recording import RecordingChoice
from decodescope_app.gui.start.start_view import Chooser, StartView
from decodescope_app.gui.state.preferences import Preferences
from decodescope_app.gui.toolbar import Toolbar
from decodescope_app.gui.viewer import Viewer
from decodescope_app.gui.widgets.basic import split
from decodescope_app.gui.widgets.theme import frame_style, palette, style_sheet
from decodescope_app.gui.workbench import Workbench

if TYPE_CHECKING:
    from decodescope_app.gui.tabs.dashboard import Dashboard

_USUAL_SIZE = QSize(1440, 900)
# Left for the title bar and the borders, whose size is not known before the window shows.
_FRAME = QSize(0, 40)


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
        self.start = StartView()
        self.side_bar = SideBar(self.form, self._preferences)
        self.sessions = self.side_bar.sessions
        workbench.name_of = self.sessions.catalog.name_of
        self.viewer = Viewer(workbench, self.side_bar, lambda: self.dashboard)
        self.runner = RunLauncher(workbench, self.viewer, self._preferences, lambda: self.dashboard)
        self.exports = Exports(self, workbench)
        self.pasting = Pasting(self, self.form)
        self._preloader = Preloader(workbench)
        self._chooser = Chooser(self.start, self.form)
        self._lay_out()
        self._set_theme()
        self._connect()
        self._set_running(False)
        self._is_first_start = not restore_setup(self._preferences, self.form)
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
        if described := self.viewer.described:
            dashboard.begin_session(described)
            dashboard.show_conclusions(described)
        dashboard.tabs.currentChanged.connect(self.draw)
        self._results.addWidget(dashboard, 1)
        dashboard.show()
        return dashboard

    def draw(self) -> None:
        # The wide tables are read only now, from a file that may have been damaged since.
        with self.banner.catching():
            self.dashboard.draw()

    def greet(self) -> None:
        """For a user who has not come to see a session."""
        self._show_start(self._is_first_start)
        self._preloader.start()

    def run(self) -> None:
        self._show_start(False)
        self.runner.run()

    def record(self, choice: RecordingChoice) -> None:
        if command := self.start.vllm.command.text():
            self.workbench.server_command = command
            self.workbench.server_host = self.start.vllm.ssh.text()
        self._show_start(False)
        self.side_bar.fold_settings()
        self.runner.record(choice)

    def open(self, path: Path) -> None:
        self._show_start(False)
        self.viewer.open(path)

    def take_files(self, paths: list[Path]) -> None:
        """Of two sessions, the first is opened and compared with the second."""
        self._show_start(False)
        uses: dict[str, Callable[[Path], None]] = {
            "session": self.open,
            "model": lambda path: self.form.picker.use_model(str(path)),
            "grammar": self.form.grammar.load,
            "run file": partial(take_run_file, self.form),
            "prompts": self.form.prompt.load,
            "tools": self.form.prompt.load_tools,
        }
        for path in paths:
            if (use := use_of(path)) != "session":
                self.side_bar.show_settings()
            elif not self.workbench.is_free():
                continue
            uses[use](path)
            if use == "session":
                uses[use] = self.dashboard.compare_with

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
            if self.form.is_edited or not (self._is_first_start and self.start.isVisible()):
                keep_setup(self._preferences, self.form.spec(), self.form)
        super().closeEvent(event)

    def _lay_out(self) -> None:
        self.addToolBar(self.toolbar)
        self.setStatusBar(self.status)
        # Its key works in the start view too, where the toolbar is hidden.
        self.addAction(self.toolbar.open)
        results = QWidget()
        self._results = QVBoxLayout(results)
        self._results.setContentsMargins(3, 2, 6, 0)
        self._results.setSpacing(5)
        self._results.addWidget(self.banner)
        self._results.addWidget(self.runner.recording)
        self._results.addWidget(self.runner.progress)
        self._columns = split(Qt.Orientation.Horizontal, {self.side_bar: WIDTH, results: 1000})
        self._columns.setStretchFactor(1, 1)
        self._pages = QStackedWidget()
        self._pages.addWidget(self._columns)
        self._pages.addWidget(self.start)
        self.setCentralWidget(self._pages)
        self.resize((self.screen().availableSize() - _FRAME).boundedTo(_USUAL_SIZE))
        self._preferences.restore_window(self, self._columns)
        self._columns.setChildrenCollapsible(False)

    def _connect(self) -> None:
        toolbar, form, workbench = self.toolbar, self.form, self.workbench
        toolbar.run.triggered.connect(self.run)
        toolbar.record.triggered.connect(self._offer_to_record)
        for answer in (self.start.recording, self.start.vllm):
            answer.chosen.connect(self.record)
        workbench.run_start.start_view_wanted.connect(lambda: self._show_start(True))
        toolbar.stop.triggered.connect(self.live.stop)
        toolbar.new.triggered.connect(lambda: self._show_start(True))
        toolbar.open.triggered.connect(self._ask_to_open)
        for page, action in toolbar.side_pages.items():
            action.triggered.connect(lambda _=False, own=page: self.side_bar.toggle(own))
        toolbar.show_side_page(self.side_bar.page)
        self.side_bar.changed.connect(toolbar.show_side_page)
        workbench.settings_wanted.connect(self.side_bar.show_settings)
        toolbar.switch_theme.triggered.connect(self._switch_theme)
        toolbar.export_menu.aboutToShow.connect(self._fill_export_menu)
        self._chooser.applied.connect(self._begin)
        self._chooser.run_wanted.connect(self.run)
        # The keys then move about the run, and do not type in the prompt.
        self._chooser.run_wanted.connect(self.setFocus)
        self.start.flags.clicked.connect(self._show_the_flags)
        self.start.open.clicked.connect(self._ask_to_open)
        self.start.skip.clicked.connect(lambda: self._show_start(False))
        self.start.skip.clicked.connect(self.side_bar.show_settings)
        form.failed.connect(self.banner.show_error)
        form.prompt.mended.connect(self.banner.withdraw)
        form.grammar.mended.connect(self.banner.withdraw)
        form.pasted.connect(self._show_pasted)
        form.prompt.preview.clicked.connect(lambda: self.dashboard.preview_prompt())
        form.prompt.menu.addAction("A run file or a Modelfile…", partial(ask_for_run_file, form))
        connect_queries(form, workbench.launch, workbench.backend, self.status.show_text)
        self.playhead.changed.connect(self.draw)
        self.live.ended.connect(lambda: self._set_running(False))
        workbench.launched.connect(lambda: self._set_running(True))
        workbench.run_start.run_wanted.connect(self.run)
        workbench.sampler_wanted.connect(self.side_bar.show_the_sampler)
        workbench.request_wanted.connect(self.viewer.profile_request)
        self.viewer.titled.connect(self._set_title)

    def _set_running(self, running: bool) -> None:
        self.toolbar.set_running(running)
        self.sessions.set_running(running)

    def _show_start(self, shown: bool) -> None:
        self._pages.setCurrentWidget(self.start if shown else self._columns)
        self.toolbar.setVisible(not shown)
        self.status.setVisible(not shown)
        if shown:
            self.start.suggested.setFocus()

    def _offer_to_record(self) -> None:
        self._show_start(True)
        if (session := self.playhead.session) and session.info.is_inside_a_server:
            self.start.show_answer(self.start.vllm)
            return
        field = self.start.recording.server
        if not field.text() and not self.form.server.is_unconfirmed:
            field.setText(self.form.server.url)
        self.start.show_answer(self.start.recording)

    def _begin(self, wants_capacity: bool) -> None:
        """With the settings that the user has just chosen in the start view."""
        self.viewer.close_session()
        self.workbench.run_start.enter("idle")
        self._show_start(False)
        self.side_bar.show_settings()
        self.dashboard.show_tab("Load" if wants_capacity else "Timing")
        (self.form.prompt.text if self.form.model.text() else self.form.model).setFocus()
        self._preloader.start()

    def _show_the_flags(self) -> None:
        self._show_start(False)
        self.side_bar.show_page("")
        self.dashboard.show_tab("Flags")

    def _show_pasted(self, notes: list[str]) -> None:
        self._show_start(False)
        self.side_bar.show_settings()
        self.banner.show_lines([" ".join(notes)], failed=False)

    def _set_title(self, session: str) -> None:
        self.setWindowTitle(visible(f"{session} – decodescope") if session else "decodescope")

    def _fill_export_menu(self) -> None:
        self.exports.fill_menu(
            self.toolbar.export_menu, self.dashboard.exportable, self.dashboard.page
        )

    def _set_theme(self) -> None:
        QApplication.setPalette(palette(theme := self._preferences.theme()))
        self.setStyleSheet(style_sheet(theme) + frame_style(theme))

    def _switch_theme(self) -> None:
        # The views hold no state of the session, so new ones are simpler than repainted ones.
        (old := self.dashboard).remember(self._preferences)
        self._preferences.switch_theme()
        old.hide()
        old.deleteLater()
        del self.dashboard
        self._set_theme()
        self.dashboard.take_inputs_of(old)
        self.dashboard.show_tab(old.tab)
        self.draw()

    def _ask_to_open(self) -> None:
        if path := self.workbench.ask_for_session("Open a session"):
            self.open(path)
