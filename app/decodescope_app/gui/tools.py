"""The work that the tabs can ask of the engine, and the result that each is showing."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtWidgets import QFileDialog

from decodescope.analysis.findings import Finding
from decodescope.errors import DecodescopeError
from decodescope.results.kinds import Result
from decodescope.session.reader import read_session
from decodescope.session.session import Session
from decodescope.studies.experiment import plans
from decodescope.studies.experiment.result import ExperimentResult
from decodescope.studies.grammar_bench.result import GrammarBenchResult
from decodescope.studies.model_info.result import ModelInfo
from decodescope.studies.sampler_check.result import SamplerCheckResult
from decodescope_app.gui.launchers import comparing, verifying
from decodescope_app.storage import sessions_folder

if TYPE_CHECKING:
    from decodescope_app.gui.tabs.dashboard import Dashboard
    from decodescope_app.gui.window import Window

_TABS = {
    ExperimentResult: "Compare",
    GrammarBenchResult: "Engines",
    SamplerCheckResult: "Sampler",
    ModelInfo: "Model",
}


class Tools:
    def __init__(self, window: "Window") -> None:
        self._window = window
        self.results: dict[str, Result | ModelInfo] = {}
        # The two sessions that the Compare tab is showing, if it is showing two.
        self._pair: dict[str, Session] = {}

    def attach(self, dashboard: "Dashboard") -> None:
        buttons = {
            dashboard.engines.start: self.compare_engines,
            dashboard.verification.start: self.verify_sampler,
            dashboard.verification.choose: self._window.show_the_sampler,
            dashboard.model.start: lambda: self.inspect(with_prompts=False),
            dashboard.model.preview: lambda: self.inspect(with_prompts=True),
            dashboard.contrast.choose: self._ask_to_compare,
            dashboard.contrast.again: self._run_both_again,
            dashboard.contrast.sweep: self._sweep,
            dashboard.speculation.check: self._check_draft_lengths,
        }
        for button, action in buttons.items():
            button.clicked.connect(lambda _=False, it=action: it())
        dashboard.findings.tried.connect(self.try_it)
        dashboard.contrast.again.setEnabled(bool(self._pair))
        for tab, view in dashboard.tools.items():
            view.show_result(self.results.get(tab))

    def show(self, result: Result | ModelInfo) -> None:
        tab, dashboard = _TABS[type(result)], self._window.dashboard
        self.results[tab] = result
        if isinstance(result, ExperimentResult):
            self._pair = {}
            dashboard.contrast.again.setEnabled(False)
        dashboard.show_tab(tab)
        dashboard.tools[tab].show_result(result)

    def compare_engines(self) -> None:
        window, view = self._window, self._window.dashboard.engines
        window.launch(
            lambda _: comparing(
                window.live.engine, window.form.spec(), view, window.playhead.session
            )
        )

    def verify_sampler(self) -> None:
        window, view = self._window, self._window.dashboard.verification
        window.launch(
            lambda _: verifying(
                window.live.engine, window.form.spec(), view, window.playhead.session
            )
        )

    def inspect(self, with_prompts: bool) -> None:
        window = self._window
        window.launch(
            lambda _: partial(window.live.engine.inspect, window.form.spec(), with_prompts)
        )

    def compare_with(self, path: Path) -> None:
        # scipy is slow to import, and the first paint does not need it.
        from decodescope.studies.experiment.ratios import compare_sessions

        with self._window.banner.catching():
            session, own = self._session(), self._window.path
            names = f"A ({own and own.name})", f"B ({path.name})"
            self.show(compare_sessions(session, other := read_session(path), names))
            self._pair = dict(zip(names, (session, other), strict=True))
            self._window.dashboard.contrast.again.setEnabled(True)

    def try_it(self, finding: Finding) -> None:
        variants, free = finding.variants or {}, finding.changes_text
        self._experiment(
            lambda trust: plans.vary(self._session(), variants, free, trust), 1 if free else None
        )

    def _sweep(self) -> None:
        options = self._window.dashboard.contrast.variants.currentText().split() or [""]
        self._experiment(
            lambda trust: plans.vary(self._session(), plans.parse_variants(options), trust=trust)
        )

    def _check_draft_lengths(self) -> None:
        self._experiment(lambda trust: plans.draft_lengths(self._session(), trust))

    def _run_both_again(self) -> None:
        self._experiment(lambda trust: plans.both_again(self._pair, trust))

    def _experiment(
        self, plan: Callable[[plans.Trust], plans.Plan], repeats: int | None = None
    ) -> None:
        from decodescope.studies.experiment.running import run_experiment

        window, form = self._window, self._window.form
        repeats = repeats or window.dashboard.contrast.repeats.value() or None
        # The tick is for the model that is named beside it, and for no other.
        sessions = [*self._pair.values(), window.playhead.session]
        models = {session.info.spec.model for session in sessions if session}
        remote_code = form.trust.isChecked() and models == {form.model.text().strip()}
        trust = plans.Trust((form.engine.text("sampling.sampler"),), remote_code)
        window.launch(lambda _: partial(run_experiment, window.live.engine, plan(trust), repeats))

    def _session(self) -> Session:
        if not (session := self._window.playhead.session):
            raise DecodescopeError("There is no session to start from. Run one, or open one.")
        return session

    def _ask_to_compare(self) -> None:
        folder = str(self._window.path.parent if self._window.path else sessions_folder())
        if name := QFileDialog.getOpenFileName(
            self._window, "Compare with", folder, "Sessions (*.h5)"
        )[0]:
            self.compare_with(Path(name))
