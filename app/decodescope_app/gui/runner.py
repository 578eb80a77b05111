"""What pressing Run does, and how the window shows work that is under way or has failed."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PySide6.QtCore import QObject
from PySide6.QtWidgets import QWidget

from decodescope.errors import DecodescopeError, StoppedError
from decodescope.llama_cpp_build import LLAMA_CPP_MISSING
from decodescope.session.info import Progress
from decodescope.session.session import Session
from decodescope_app.gui.form.remembering import keep_setup
from decodescope_app.gui.start.recording import RecordingChoice, RecordingStrip
from decodescope_app.gui.state.preferences import Preferences
from decodescope_app.gui.state.run_thread import Work
from decodescope_app.gui.viewer import Viewer
from decodescope_app.gui.widgets.basic import plain_question
from decodescope_app.gui.widgets.messages import ProgressStrip
from decodescope_app.gui.workbench import Workbench

if TYPE_CHECKING:
    from decodescope_app.gui.tabs.dashboard import Dashboard


class RunLauncher(QObject):
    def __init__(
        self,
        workbench: Workbench,
        viewer: Viewer,
        preferences: Preferences,
        dashboard: Callable[[], "Dashboard"],
    ) -> None:
        super().__init__(workbench)
        self._workbench, self._viewer, self._preferences = workbench, viewer, preferences
        self._dashboard, self._start = dashboard, workbench.run_start
        self.progress = ProgressStrip()
        self.recording = RecordingStrip()
        # The form as it was when Run was pressed. The user may edit it while the model loads.
        self._contents: object = None
        # The tool that launched the work under way, and the result that it was showing.
        self._tool: tuple[str, object] | None = None
        self.progress.stop.clicked.connect(workbench.live.stop)
        workbench.launched.connect(self._launched)
        workbench.live.progressed.connect(self._show_progress)
        workbench.live.began.connect(self._began)
        workbench.live.ended.connect(self._ended)

    def run(self) -> None:
        workbench, form = self._workbench, self._workbench.form
        if not workbench.is_free():
            return
        self._start.is_recording = False
        try:
            spec, backend = form.spec(), workbench.backend()
        except StoppedError:
            return
        except DecodescopeError as error:
            self._put_the_last_run_away()
            self._start.enter("failed", str(error))
            workbench.settings_wanted.emit()
            return

        def prepare(path: Path) -> Work:
            keep_setup(self._preferences, spec, form)
            self._contents = form.contents()
            self._put_the_last_run_away()
            self._start.enter("loading", form.server.url or spec.model)
            return partial(backend.run, spec, path)

        workbench.launch(prepare)

    def record(self, choice: RecordingChoice) -> None:
        def prepare(path: Path) -> Work:
            def work(**controls: Any) -> Session:
                with backend:
                    return backend.record(path, **controls)

            self._contents = None
            self._put_the_last_run_away()
            self._start.enter("loading")
            return work

        if not self._workbench.is_free():
            return
        self._start.is_recording = True
        try:
            backend = choice()
        except DecodescopeError as error:
            self._put_the_last_run_away()
            self._start.enter("failed", str(error))
            return
        self._workbench.launch(prepare)

    def _put_the_last_run_away(self) -> None:
        """Its figures must not be taken for those of the run that is starting."""
        self._start.earlier = self._workbench.path or self._start.earlier
        self._viewer.close_session()
        self._dashboard().show_the_session()

    def _launched(self, is_for_a_tab: bool) -> None:
        tab = self._dashboard().tab
        result = self._workbench.results.get(tab) if is_for_a_tab else None
        self._tool = (tab, result) if result else None
        self._workbench.status.show_text("")
        self.progress.start_clock()

    def _show_progress(self, progress: Progress) -> None:
        is_loading = self._start.phase == "loading"
        if is_loading:
            self._start.report(progress)
        if is_loading and self._dashboard().no_run.isVisible():
            self.progress.hide()
        else:
            self.progress.show_progress(progress)

    def _began(self, session: Session) -> None:
        self.progress.hide()
        self.recording.show_for(session.info)
        if self._contents:
            self._workbench.form.mark_unedited(self._contents)

    def _ended(self, error: str) -> None:
        workbench = self._workbench
        self.progress.hide()
        self.recording.hide()
        if workbench.live.server:
            workbench.form.server.offer(workbench.live.server)
        if self._start.phase == "loading":
            self._start.enter("failed" if error else "cancelled", error)
            if error:
                self._dashboard().show_the_session()
            if not self._start.is_recording:
                workbench.settings_wanted.emit()
        elif error:
            workbench.banner.show_error(error)
            self._clear_the_tools_last_result()
        if error.startswith(LLAMA_CPP_MISSING):
            self._offer_to_build(workbench.form.window())

    def _clear_the_tools_last_result(self) -> None:
        """Unless the work that failed has replaced it with a part of its own."""
        if self._tool and self._workbench.results.get(self._tool[0]) is self._tool[1]:
            self._dashboard().tools[self._tool[0]].take_result(None)

    def _offer_to_build(self, window: QWidget) -> None:
        def built(message: str) -> None:
            self._start.enter("idle")
            workbench.status.show_text(message)

        workbench = self._workbench
        question = plain_question(
            "Build llama.cpp",
            "This needs llama.cpp, which is not installed. Download and build it now? That "
            "takes a few minutes.",
            window,
        )
        build = partial(workbench.live.engine.ask, "build_llama_cpp")
        question.accepted.connect(lambda: workbench.launch(lambda _: build, built))
        question.open()
