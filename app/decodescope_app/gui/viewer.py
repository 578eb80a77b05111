"""Which session or result the window shows, and what follows from opening or closing one."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import QObject, Signal

from decodescope.analysis.requests.changes import spec_for_one
from decodescope.errors import DecodescopeError
from decodescope.presentation.notes import notes
from decodescope.presentation.setup import session_title
from decodescope.results.kinds import kind_of, read_result, write_result
from decodescope.session.session import Session
from decodescope.spec.run_spec import RunSpec
from decodescope.studies.load_sweep.result import LoadResult
from decodescope_app.gui.side_bar import SideBar
from decodescope_app.gui.state.run_start import Phase
from decodescope_app.gui.workbench import Workbench

if TYPE_CHECKING:
    from decodescope_app.gui.tabs.dashboard import Dashboard


class Viewer(QObject):
    # The open session's name, or else its title. Empty while there is none.
    titled = Signal(str)

    def __init__(
        self, workbench: Workbench, side_bar: SideBar, dashboard: Callable[[], "Dashboard"]
    ) -> None:
        super().__init__(workbench)
        self._workbench, self._side_bar, self._dashboard = workbench, side_bar, dashboard
        self._sessions = side_bar.sessions
        # The open session as it was when its findings were worked out.
        self.described: Session | None = None
        workbench.live.began.connect(side_bar.fold_settings)
        workbench.live.began.connect(self._load)
        workbench.live.grew.connect(self._grow)
        workbench.live.advanced.connect(self._show_result)
        workbench.result_ready.connect(self._show_result)
        workbench.study_done.connect(self._save_result)
        workbench.session_opened.connect(self.show_saved)
        workbench.run_start.earlier_wanted.connect(self.open)
        side_bar.use_session.clicked.connect(self._use_the_sessions_settings)
        self._sessions.chosen.connect(self.open)
        self._sessions.compared.connect(self.compare)
        self._sessions.renamed.connect(self._retitle)
        self._sessions.deleted.connect(self._let_go_of)
        self._sessions.failed.connect(workbench.banner.show_error)

    def open(self, path: Path) -> bool:
        """If it cannot be opened, the window says why."""
        if self._workbench.is_free():
            with self._workbench.banner.catching():
                self.show_saved(read_result(path), path)
                return True
        return False

    def compare(self, baseline: Path, variant: Path) -> None:
        if not self.open(baseline):
            return
        if not isinstance(self._dashboard().exportable, Session | LoadResult):
            self._workbench.banner.show_error("Only two runs, or two load sweeps, can be compared.")
            return
        self._dashboard().compare_with(variant)

    def show_saved(self, saved: object, path: Path) -> None:
        if not isinstance(saved, Session):
            self._workbench.saved_at[kind_of(saved).headline(saved).started] = path
            self._show_result(saved)
            self._sessions.add(path, saved)
            self._workbench.status.show_text(f"Saved in {path}")
            return
        keeps_edits = self._workbench.form.is_edited
        if not keeps_edits:
            # A session that cannot be sent again can still be read.
            with suppress(DecodescopeError):
                self._fill_form(saved, saved.spec_to_repeat())
        self._load(saved, path)
        self._side_bar.edits_kept.setVisible(keeps_edits)
        # Run would use those edits, so they stay in sight.
        if not keeps_edits:
            self._side_bar.fold_settings()

    def close_session(self) -> None:
        workbench = self._workbench
        workbench.path = self.described = None
        workbench.playhead.load(None)
        if workbench.run_start.phase == "empty":
            workbench.run_start.enter("idle")
        self._dashboard().rule_tints.show_costs("", [])
        workbench.status.forget_session()
        workbench.banner.hide()
        self._side_bar.edits_kept.hide()
        self._retitle()

    def profile_request(self, request: int) -> None:
        def fill() -> None:
            self._fill_form(session, spec)
            self._side_bar.show_settings()
            workbench.status.show_text(f"Settings now holds request {request}. Press Run.")

        workbench = self._workbench
        with workbench.banner.catching():
            spec = spec_for_one(session := workbench.session(), request)
            workbench.form.unless_edits_are_kept(fill, self._side_bar)

    def _use_the_sessions_settings(self) -> None:
        with self._workbench.banner.catching():
            session = self._workbench.session()
            self._fill_form(session, session.spec_to_repeat())

    def _fill_form(self, session: Session, spec: RunSpec) -> None:
        form = self._workbench.form
        if server := session.info.server:
            form.fill_for_server(spec, server.url, spec.model, is_confirmed=False)
            form.server.show_defaults(dict(session.info.model.recommended))
        else:
            form.fill(spec)
        form.mark_unedited()
        self._side_bar.edits_kept.hide()

    def _show_result(self, result: object) -> None:
        self._dashboard().show_result(result)

    def _save_result(self, result: object, path: Path) -> None:
        self._show_result(result)
        if self._dashboard().exportable:
            with self._workbench.banner.catching():
                # A load sweep has been saving itself there as it went.
                write_result(result, path, overwrite=True)
                self.show_saved(result, path)

    def _load(self, session: Session, path: Path) -> None:
        self._workbench.path = path
        self._show_whether_it_waits(session)
        self._dashboard().begin_session(session)
        self._describe(session, path)
        self._workbench.playhead.load(session)
        self._dashboard().show_the_session()

    def _grow(self, session: Session) -> None:
        assert self._workbench.path
        # A recording learns of its server and its model only from its requests.
        is_revised = self.described and self.described.info is not session.info
        if is_revised or session.outcome.status != "running":
            self._show_whether_it_waits(session)
            self._describe(session, self._workbench.path)
        form = self._workbench.form
        if session.info.recorded_at and session.outcome.status != "running" and not form.is_edited:
            with suppress(DecodescopeError):
                self._fill_form(session, session.spec_to_repeat())
                # The user has just typed it.
                form.server.is_unconfirmed = False
        self._workbench.playhead.grow(session)

    def _show_whether_it_waits(self, session: Session) -> None:
        phase: Phase = "waiting" if session.outcome.status == "running" else "empty"
        server, detail = session.info.server, ""
        if server and session.info.is_inside_a_server:
            where = f" at {server.url}" if server.url else ""
            detail = (
                f"Send requests to vLLM{where}, as you always do. Each shows here as it is served."
                "\n\nPress Stop to end the recording."
            )
        self._workbench.run_start.enter("idle" if len(session.requests) else phase, detail)

    def _describe(self, session: Session, path: Path) -> None:
        self._sessions.add(path, session)
        self._workbench.status.show_session(session, path)
        # A recording's notes count its requests, and would soon be out of date.
        is_early = session.info.recorded_at and session.outcome.status == "running"
        remarks = [] if is_early else notes(session)
        self._workbench.banner.show_lines(remarks, failed=session.outcome.status == "failed")
        self.described = session
        self._retitle()
        self._workbench.form.show_what_auto_was(session.info)
        self._dashboard().show_conclusions(session)

    def _retitle(self) -> None:
        if (path := self._workbench.path) and self.described:
            name = self._sessions.catalog.annotation_of(path).name
            self.titled.emit(name or session_title(self.described))
        else:
            self.titled.emit("")

    def _let_go_of(self, deleted: Path) -> None:
        workbench = self._workbench
        if workbench.path and workbench.path.absolute() == deleted:
            self.close_session()
        if (earlier := workbench.run_start.earlier) and earlier.absolute() == deleted:
            workbench.run_start.earlier = None
            workbench.run_start.changed.emit()
