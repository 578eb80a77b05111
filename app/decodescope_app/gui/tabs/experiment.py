"""The comparison of two sessions, or of a session's variants."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import (
    QComboBox,
    QPushButton,
    QSpinBox,
    QTreeWidgetItem,
    QVBoxLayout,
)

from decodescope.analysis.findings.finding import Finding
from decodescope.backends.backend import Backend
from decodescope.errors import DecodescopeError
from decodescope.formatting import visible
from decodescope.session.reader import read_session
from decodescope.session.session import Session
from decodescope.spec.trust import Trust
from decodescope.studies.experiment import plans
from decodescope.studies.experiment.result import ExperimentResult
from decodescope.studies.experiment.wording import (
    RATIO_COLUMNS,
    RATIO_LABELS,
    describe_method,
    describe_overall,
    describe_variant,
    format_ratio,
    shown_ratios,
)
from decodescope_app.gui.panels.experiment_plots import Chosen, experiment_plots
from decodescope_app.gui.state.run_thread import Work
from decodescope_app.gui.tabs.tool_tab import ToolTab
from decodescope_app.gui.widgets.basic import Card, FactsCard, row_of, split, with_tooltip
from decodescope_app.gui.widgets.page import Page
from decodescope_app.gui.widgets.text_table import TextTable
from decodescope_app.gui.widgets.theme import ACCEPTED_COLOUR, LIGHT, Theme
from decodescope_app.gui.workbench import Workbench

_ROW = Qt.ItemDataRole.UserRole + 1
_SWEEPS = (
    "grammar=none",
    "grammar-engine=llguidance,xgrammar",
    "grammar-strategy=sample-first,truncate-first",
    "sampler=transformers",
    "draft=ngram",
    "batch-size=2,4,8",
)
_HINT = (
    "Compare the session that is open with another, or sweep a setting: the session's own tokens "
    "are then forced through each value, with the repeats taking turns."
)


class ExperimentTab(ToolTab):
    title = "Compare"
    result_type = ExperimentResult

    def __init__(self, theme: Theme) -> None:
        super().__init__(theme)
        self._result: ExperimentResult | None = None
        self._colours = {"slower": theme.error, "faster": ACCEPTED_COLOUR}
        self.choose = QPushButton("Compare with a session…")
        self.again = with_tooltip(QPushButton("Run both again"), "In turns, for narrow intervals.")
        self.variants = with_tooltip(
            QComboBox(editable=True),
            "Options of `decodescope run` and their values, with spaces between.",
        )
        self.variants.addItems(_SWEEPS)
        self.variants.setMinimumWidth(260)
        self.sweep = QPushButton("Sweep")
        self.repeats = with_tooltip(
            QSpinBox(maximum=1000, suffix=" repeats"),
            "For every experiment, also Try it. More repeats give narrower intervals.",
        )
        self.repeats.setSpecialValueText("A minute of repeats")
        self.controls = row_of(
            self.choose, self.again, None, self.repeats, self.variants, self.sweep
        )
        self.facts = FactsCard()
        self.table = TextTable({"Set-up": "The variant."} | RATIO_COLUMNS, wide=1, selectable=True)
        self.plots = experiment_plots(theme)
        ratios = Card("Ratios", "Click a row to plot its stage.")
        ratios.body.addWidget(self.table, 1)
        ratios.body.addStretch()
        top = split(Qt.Orientation.Horizontal, {ratios: 2200, self.plots[0]: 1000})
        plots = split(Qt.Orientation.Horizontal, dict.fromkeys(self.plots[1:], 1000))
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(5)
        layout.addWidget(self.controls)
        layout.addWidget(self.facts)
        layout.addWidget(split(Qt.Orientation.Vertical, {top: 1200, plots: 1000}), 1)
        self.table.itemClicked.connect(self._show_row)
        self.show_result(None)

    def attach(self, workbench: Workbench) -> None:
        super().attach(workbench)
        self.choose.clicked.connect(self._ask_to_compare)
        self.again.clicked.connect(self._run_both_again)
        self.sweep.clicked.connect(self._sweep)
        self.again.setEnabled(bool(workbench.compared))

    def compare_with(self, path: Path) -> None:
        # scipy is slow to import, and the first paint does not need it.
        from decodescope.studies.experiment.ratios import compare_sessions

        workbench = self.workbench
        with workbench.banner.catching():
            sessions = workbench.session(), read_session(path)
            names = f"A ({workbench.path.name if workbench.path else ''})", f"B ({path.name})"
            workbench.result_ready.emit(compare_sessions(*sessions, names))
            workbench.compared = dict(zip(names, sessions, strict=True))
            self.again.setEnabled(True)

    def try_finding(self, finding: Finding) -> None:
        variants, free = finding.variants or {}, finding.changes_text
        self._launch(
            lambda session, trust: plans.vary(session, variants, free, trust), 1 if free else None
        )

    def measure_grammar_overhead(self) -> None:
        variants = {"no grammar": {"grammar": None}}
        self._launch(lambda session, trust: plans.vary(session, variants, trust=trust))

    def check_draft_lengths(self) -> None:
        self._launch(lambda session, trust: plans.draft_lengths(session, trust=trust))

    def _sweep(self) -> None:
        options = self.variants.currentText().split() or [""]
        self._launch(
            lambda session, trust: plans.vary(session, plans.parse_variants(options), trust=trust)
        )

    def _run_both_again(self) -> None:
        compared = self.workbench.compared
        self._launch(lambda _, trust: plans.both_again(compared, trust), sessions=compared.values())

    def _launch(
        self,
        make_plan: Callable[[Session, Trust], plans.Plan],
        repeats: int | None = None,
        sessions: Collection[Session] = (),
    ) -> None:
        from decodescope.studies.experiment.running import run_experiment

        def prepare(_: Path) -> Work:
            plan = make_plan(workbench.session(), workbench.form.trust())
            backend = self._backend_of(sessions or [workbench.session()])
            return partial(run_experiment, backend, plan, repeats or self.repeats.value() or None)

        workbench = self.workbench
        workbench.launch(prepare)

    def _backend_of(self, sessions: Collection[Session]) -> Backend:
        urls = {session.info.server.url if session.info.server else "" for session in sessions}
        if len(urls) > 1:
            raise DecodescopeError(
                "These sessions ran in different places. Run them again with `decodescope compare "
                "--again`, and name each server with --server."
            )
        if not (url := urls.pop()):
            return self.workbench.live.engine
        if self.workbench.form.server.url != url:
            raise DecodescopeError(f"The session ran on {url}. Put that URL in the Model field.")
        return self.workbench.backend()

    def _ask_to_compare(self) -> None:
        if path := self.workbench.ask_for_session("Compare with"):
            self.compare_with(path)

    def take_result(self, result: ExperimentResult) -> None:
        self.workbench.compared = {}
        self.again.setEnabled(False)
        super().take_result(result)

    def show_result(self, result: ExperimentResult | None) -> None:
        self._result = result
        self.table.clear()
        self.table.setHeaderHidden(not result)
        if not result:
            self.facts.show_facts({}, _HINT)
            for plot in self.plots:
                plot.show_frame(None)
            return
        rows: list[tuple[bool, int, QTreeWidgetItem]] = []
        # A stage's variants stand together, with the metrics first.
        for stage in RATIO_LABELS:
            for index, variant in enumerate(result.variants):
                if ratio := shown_ratios(variant).get(stage):
                    cells = [f"   {cell}" for cell in format_ratio(ratio)]
                    row = self.table.add(
                        [f"{visible(variant.name)}  ", RATIO_LABELS[stage], *cells]
                    )
                    row.setData(0, _ROW, (index, stage))
                    if colour := self._colours.get(ratio.verdict or ""):
                        row.setForeground(len(cells) + 1, QColor(colour))
                    rows.append((not colour, len(rows), row))
        self.table.setCurrentItem(first_claim := min(rows)[2])
        self._show_row(first_claim)

    def _show_row(self, row: QTreeWidgetItem) -> None:
        assert self._result
        index, stage = row.data(0, _ROW)
        facts = describe_variant(self._result, self._result.variants[index])
        self.facts.show_facts(
            describe_overall(self._result) | facts | {"Method": describe_method(self._result)}
        )
        for plot in self.plots:
            plot.show_frame(Chosen(self._result, stage))


TAB = ExperimentTab


def report_page(result: ExperimentResult) -> Page:
    title = f"{', '.join(variant.name for variant in result.variants)} against {result.base.name}"
    page = Page(title, result.started, "comparison", result.base.setup)
    page.body.addWidget(tab := ExperimentTab(LIGHT))
    tab.controls.hide()
    tab.show_result(result)
    tab.table.fit_height()
    tab.setFixedHeight(tab.table.height() + 440)
    return page
