"""The verification of a sampler."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFileDialog, QLineEdit

from decodescope.backends.server.server import Server
from decodescope.errors import DecodescopeError
from decodescope.sampling.stages import STAGES
from decodescope.spec.declaration import validated
from decodescope.spec.run_spec import RunSpec
from decodescope.studies.sampler_check.cases import file_case, session_case
from decodescope.studies.sampler_check.client import run_sampler_check
from decodescope.studies.sampler_check.contract import (
    SERVER_SECONDS,
    SamplerCheckResult,
    SamplerCheckSpec,
    ServerCheck,
)
from decodescope.studies.sampler_check.suite import built_in_cases
from decodescope.studies.sampler_check.wording import (
    CHECK_COLUMNS,
    ROW_COLUMNS,
    describe_verification,
    format_check,
    format_row,
)
from decodescope_app.gui.panels.studies.sampler_check_plots import Shown, sampler_check_plots
from decodescope_app.gui.panels.studies.solution_dialog import ask_for_solution
from decodescope_app.gui.state.run_thread import Work
from decodescope_app.gui.tabs.tools.tool_tab import ToolTab, choice_box, start_button
from decodescope_app.gui.widgets.basic import Card, label, link_button, row_of, split, with_tooltip
from decodescope_app.gui.widgets.labels import FactsCard
from decodescope_app.gui.widgets.tables.text_table import TextTable
from decodescope_app.gui.widgets.theme import STAGE_COLOURS, Theme
from decodescope_app.gui.workbench import Workbench

_SOURCES = {
    "built-in": "Built-in rows and settings",
    "built-in rows": "Built-in rows, your settings",
    "session": "The session's logits",
    "logits": "A .npy file of logits…",
    "probabilities": "A .npy file of probabilities…",
    "solution": "A flashinfer-bench solution…",
}
_HINT = (
    "Verify takes many samples from the sampler in Settings, and checks each row of logits against "
    "a float64 reference. A session or a file is checked with your sampler settings. A server gets "
    "up to 2,000 one-token requests, which also reveal the order of its sampler's stages."
)
_MAX_ROWS = 1000
_INDEX = Qt.ItemDataRole.UserRole + 1


class SamplerCheckTab(ToolTab):
    title = "Sampler"
    purpose = "Checks that a sampler samples from the right distribution."
    result_type = SamplerCheckResult

    def __init__(self, theme: Theme) -> None:
        super().__init__(theme)
        self._verification: SamplerCheckResult | None = None
        self.start = start_button("Verify")
        self.choose = link_button("Choose the sampler…")
        self.source = choice_box(_SOURCES)
        self.draws = with_tooltip(
            QLineEdit(placeholderText="auto"),
            "Samples per row, within a minute. Auto is 500,000, or fewer so that the built-in "
            "checks end in seconds.",
        )
        self.draws.setFixedWidth(90)
        self.facts = FactsCard()
        self.verdict = label(look="figure")
        self._colours = {"pass": STAGE_COLOURS["sampling"], "fail": theme.error}
        self.rows = TextTable(ROW_COLUMNS, selectable=True)
        self.plots = sampler_check_plots(theme)
        rows = Card("Rows", "Failed rows come first. Click one to plot it.", self.rows)
        self.checks = TextTable(CHECK_COLUMNS, wide=2)
        self.checks.long_text_pixels = self.rows.long_text_pixels = 300
        explanation = "The cases that the built-in rows and settings cover."
        self._checks_card = Card("Checks", explanation, self.checks)
        self._checks_card.hide()
        self.rows.itemClicked.connect(lambda row: self._plot(row.data(0, _INDEX)))

        choices = (label("Logits"), self.source, label("Samples"), self.draws, self.choose)
        controls = row_of(self.start, *choices, None, self.verdict)
        across = Qt.Orientation.Horizontal
        top = split(across, {self._checks_card: 2000, self.plots[0]: 2000, self.plots[2]: 1000})
        bottom = split(across, {rows: 2000, self.plots[1]: 1000})
        results = split(Qt.Orientation.Vertical, {top: 1000, bottom: 1000})
        self.lay_out([controls, self.facts], results)

    def attach(self, workbench: Workbench) -> None:
        super().attach(workbench)
        self.start.clicked.connect(lambda: workbench.launch(lambda _: self._work()))
        self.choose.clicked.connect(workbench.sampler_wanted)

    def _draws(self) -> str | None:
        return self.draws.text().strip() or None

    def _work(self) -> Work | None:
        spec, source = self.workbench.form.spec(needs_prompts=False), self.source.currentData()
        asked = spec.sampling.model_dump(include={"sampler", "order", "seed"})
        asked |= {"device": spec.device, "draws": self._draws()}
        if source == "solution":
            return ask_for_solution(self, self.workbench.live.engine, asked)
        if self.workbench.form.server.is_in_use:
            return self._work_on_a_server(spec, source)
        basic = {name: [value] for name, value in spec.sampling.params._asdict().items()}
        names = {name for stage in STAGES.values() for name in stage.settings}
        changed = spec.sampling.model_dump(include=names, exclude_defaults=True)
        settings = basic | {name: [value] for name, value in changed.items()}
        if source.startswith("built-in"):
            cases = built_in_cases({} if source == "built-in" else settings)
            described = "the built-in rows"
        elif source == "session":
            # Its rows are already penalised.
            cases = [session_case(self.workbench.session(), basic)]
            described = "the session's logits"
        else:
            file, _ = QFileDialog.getOpenFileName(self, "Rows to verify on", "", "Arrays (*.npy)")
            if not file:
                return None
            cases = [file_case(Path(file), source == "probabilities", settings)]
            described = f"the rows of {Path(file).name}"
        check = validated(SamplerCheckSpec, asked)
        return partial(run_sampler_check, self.workbench.live.engine, check, cases, described)

    def _work_on_a_server(self, spec: RunSpec, source: str) -> Work:
        # scipy is slow to import, and the first paint does not need it.
        from decodescope.studies.sampler_check.server.black_box import check_server

        if not source.startswith("built-in"):
            raise DecodescopeError(
                "A server samples from its own logits. Choose a built-in source."
            )
        # Without a top-k of the user's, the check sets one that it can predict.
        chosen = spec.sampling.params._asdict()
        if not chosen["top_k"]:
            del chosen["top_k"]
        limits = {"draws": self._draws(), "seconds": SERVER_SECONDS}
        asked = {
            "spec": limits | {"seed": spec.sampling.seed},
            "model": spec.model if "model" in spec.model_fields_set else None,
            "sampling": {} if source == "built-in" else chosen,
        }
        check, server = validated(ServerCheck, asked), self.workbench.backend()
        assert isinstance(server, Server)
        return partial(check_server, server, check)

    def show_result(self, verification: SamplerCheckResult | None) -> None:
        self._verification = verification
        self.rows.clear()
        self.rows.setHeaderHidden(not (verification and verification.rows))
        self.checks.clear()
        self._checks_card.setVisible(bool(verification and verification.checks))
        self.facts.show_facts(describe_verification(verification) if verification else {}, _HINT)
        self.verdict.clear()
        if verification:
            for check in sorted(verification.checks, key=lambda check: check.verdict != "fail"):
                self.checks.add(format_check(check))
            self.verdict.setText(verification.verdict.capitalize())
            colour = self._colours.get(verification.verdict, STAGE_COLOURS["mask_apply"])
            self.verdict.setStyleSheet(f"color: {colour}; padding-right: 8px")
            listed = sorted(enumerate(verification.rows), key=lambda pair: not pair[1].failures)
            for index, result in listed[:_MAX_ROWS]:
                row = self.rows.add(format_row(result))
                row.setData(0, _INDEX, index)
                row.setSelected(index == verification.worst_row)
        self._plot(verification.worst_row if verification else None)

    def _plot(self, index: int | None) -> None:
        result = self._verification
        for plot in self.plots:
            plot.show_frame(
                Shown(result, result.rows[index]) if result and index is not None else None
            )
