"""The comparison of two sessions, or of a session's variants."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QComboBox, QPushButton, QSpinBox, QTabBar, QTreeWidgetItem, QWidget

from decodescope.analysis.findings.finding import Finding
from decodescope.backends.backend import Backend
from decodescope.backends.launch.launcher import Launcher
from decodescope.errors import DecodescopeError, StoppedError
from decodescope.formatting import visible
from decodescope.grammar.formats import JSON_FORMATS
from decodescope.session.reader import read_session
from decodescope.session.session import Session
from decodescope.spec.trust import Trust
from decodescope.studies.answers.wording import describe_grammar_change
from decodescope.studies.experiment import plans
from decodescope.studies.experiment.cures import try_cure
from decodescope.studies.experiment.decision import decide
from decodescope.studies.experiment.result import ExperimentResult
from decodescope.studies.experiment.wording import (
    RATIO_COLUMNS,
    RATIO_LABELS,
    describe_class_edits,
    describe_differences,
    describe_how,
    describe_variant,
    format_ratio,
    shown_agreement,
    shown_ratios,
)
from decodescope_app.gui.panels.studies.agreement import AgreementView
from decodescope_app.gui.panels.studies.answers import AnswersView, SharesView
from decodescope_app.gui.panels.studies.decision import DecisionView
from decodescope_app.gui.panels.studies.experiment_plots import Chosen, experiment_plots
from decodescope_app.gui.panels.studies.grammar_change import GrammarChange
from decodescope_app.gui.state.run_thread import Work
from decodescope_app.gui.tabs.tools.launch import CommandDialog
from decodescope_app.gui.tabs.tools.tool_tab import ToolTab
from decodescope_app.gui.widgets.basic import (
    Card,
    column,
    label,
    row_of,
    show_tab,
    split,
    with_tooltip,
)
from decodescope_app.gui.widgets.labels import FactsCard
from decodescope_app.gui.widgets.tables.text_table import TextTable
from decodescope_app.gui.widgets.theme import ACCEPTED_COLOUR, Theme
from decodescope_app.gui.widgets.waiting import wait_for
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
    "Compare the open session with another one, or vary one of its settings. Compare speed runs "
    "the session's own tokens under each value, interleaved. Compare answers lets each value "
    "generate its own text."
)


class ExperimentTab(ToolTab):
    title = "Compare"
    purpose = "Compares two sessions, or one session under other settings."
    result_type = ExperimentResult
    reads_settings = False

    def __init__(self, theme: Theme) -> None:
        super().__init__(theme)
        self._result: ExperimentResult | None = None
        self._colours = {"slower": theme.error, "faster": ACCEPTED_COLOUR}
        self.choose = with_tooltip(QPushButton("Compare with…"), "Choose a second session.")
        self.again = with_tooltip(
            QPushButton("Run both again"),
            "Run both sessions again, interleaved, for narrower intervals.",
        )
        self.variants = with_tooltip(
            QComboBox(editable=True),
            "A setting and the values to try, as in the list. Separate several with spaces.",
        )
        self.variants.addItems(_SWEEPS)
        self.variants.setMinimumWidth(200)
        self.sweep = with_tooltip(
            QPushButton("Compare speed"), "Time the session's own tokens under each value."
        )
        self.answer = with_tooltip(
            QPushButton("Compare answers"), "Generate an answer to every prompt under each value."
        )
        self.repeats = with_tooltip(
            QSpinBox(maximum=1000, suffix=" repeats"),
            "More repeats give narrower intervals. auto is a minute's worth, and at least five. "
            "A finding's Try it uses this too.",
        )
        self.repeats.setSpecialValueText("Repeats: auto")
        self.controls = row_of(
            self.choose,
            self.again,
            None,
            label("Vary"),
            self.variants,
            self.repeats,
            self.sweep,
            self.answer,
        )
        self.decision, self.facts = DecisionView(theme), FactsCard()
        self.table = TextTable(
            {"Configuration": "The variant that is compared with the baseline."} | RATIO_COLUMNS,
            wide=1,
            selectable=True,
        )
        self.plots = experiment_plots(theme)
        ratios = Card("Ratios", "Click a row to plot it.", self.table)
        top = split(Qt.Orientation.Horizontal, {ratios: 2200, self.plots[0]: 1000})
        plots = split(Qt.Orientation.Horizontal, dict.fromkeys(self.plots[1:], 1000))
        self.answers, self.agreement = AnswersView(theme), AgreementView(theme)
        self.shares, self.grammar_change = SharesView(), GrammarChange()
        outputs = split(Qt.Orientation.Horizontal, {self.answers: 2000, self.grammar_change: 1000})
        self.pages: dict[str, QWidget] = {
            "Decision": self.decision,
            "Speed": split(Qt.Orientation.Vertical, {top: 1200, plots: 1000}),
            "Answers": column(QWidget(), self.shares, outputs),
            "Tokens": self.agreement,
        }
        self.page_bar = QTabBar(drawBase=False, expanding=False, usesScrollButtons=False)
        for title in self.pages:
            self.page_bar.addTab(title)
        self.shown_variant = QComboBox(sizeAdjustPolicy=QComboBox.SizeAdjustPolicy.AdjustToContents)
        self.page_controls = row_of(self.page_bar, None, self.shown_variant)
        self.lay_out([self.controls, self.page_controls, self.facts], *self.pages.values())
        self.page_bar.currentChanged.connect(self._show_page)
        self.shown_variant.activated.connect(self._show_variant)
        self.table.itemClicked.connect(self._show_row)
        self.show_result(None)

    def attach(self, workbench: Workbench) -> None:
        super().attach(workbench)
        self.choose.clicked.connect(self._ask_to_compare)
        self.again.clicked.connect(self._run_both_again)
        self.sweep.clicked.connect(lambda: self._sweep(answers=False))
        self.answer.clicked.connect(lambda: self._sweep(answers=True))
        self.agreement.token_chosen.connect(self._select_in_the_session)
        self.grammar_change.used.connect(workbench.form.grammar.use)
        self.again.setEnabled(bool(workbench.compared))

    def compare_with(self, path: Path) -> None:
        # scipy is slow to import, and the first paint does not need it.
        from decodescope.studies.experiment.ratios import compare_sessions

        workbench = self.workbench
        with workbench.banner.catching(), suppress(StoppedError):
            base = workbench.session()
            sessions = base, wait_for(self, f"Reading {path.name}", lambda _: read_session(path))
            names = workbench.side_names(workbench.path or path, path)
            result = wait_for(
                self, "Comparing the sessions", lambda _: compare_sessions(*sessions, names)
            )
            workbench.result_ready.emit(result)
            workbench.compared = dict(zip(names, sessions, strict=True))
            self.again.setEnabled(True)

    def try_finding(self, finding: Finding) -> None:
        from decodescope.studies.experiment.trials import run_launched

        def launch(words: list[str], launcher: Launcher) -> None:
            def prepare(_: Path) -> Work:
                plan = try_cure(session, finding, words)
                return partial(run_launched, launcher, plan, self.repeats.value() or None)

            self.workbench.launch(prepare)

        session = self.workbench.session()
        if finding.variants:
            self._launch(lambda session, trust: plans.try_finding(session, finding, trust))
        # A vLLM that was recorded from inside has ended with the recording.
        elif finding.flags or session.info.is_inside_a_server:
            CommandDialog(self, self.workbench, launch).open()
        else:
            self._launch(lambda session, _: try_cure(session, finding))

    def fix_grammar(self) -> None:
        from decodescope.studies.experiment.fixing import fix_grammar

        def prepare(_: Path) -> Work:
            session, form = self.workbench.session(), self.workbench.form
            return partial(fix_grammar, self._backend_of([session]), session, form.trust())

        self.workbench.launch(prepare)

    def measure_grammar_overhead(self) -> None:
        variants = {"no grammar": {"grammar": None}}
        self._launch(lambda session, trust: plans.vary(session, variants, trust=trust))

    def check_draft_lengths(self) -> None:
        self._launch(lambda session, trust: plans.draft_lengths(session, trust=trust))

    def _sweep(self, answers: bool) -> None:
        options = self.variants.currentText().split() or [""]
        self._launch(
            lambda session, trust: plans.vary(
                session, plans.parse_variants(options), trust=trust, answers=answers
            )
        )

    def _run_both_again(self) -> None:
        compared = self.workbench.compared
        self._launch(lambda _, trust: plans.both_again(compared, trust), sessions=compared.values())

    def _launch(
        self,
        make_plan: Callable[[Session, Trust], plans.Plan],
        sessions: Collection[Session] = (),
    ) -> None:
        from decodescope.studies.experiment.trials import run_experiment

        def prepare(_: Path) -> Work:
            plan = make_plan(workbench.session(), workbench.form.trust())
            backend = self._backend_of(sessions or [workbench.session()])
            return partial(run_experiment, backend, plan, self.repeats.value() or None)

        workbench = self.workbench
        workbench.launch(prepare)

    def _backend_of(self, sessions: Collection[Session]) -> Backend:
        urls = {session.info.server.url if session.info.server else "" for session in sessions}
        if len(urls) > 1:
            raise DecodescopeError(
                "These sessions ran in different places, and only the command line can run both "
                "again."
            )
        if not (url := urls.pop()):
            return self.workbench.live.engine
        if self.workbench.form.server.url != url:
            raise DecodescopeError(
                f"The session ran on {url}. Enter that URL under Server in Settings."
            )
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
        self.table.setColumnHidden(0, bool(result and len(result.variants) == 1))
        self.table.setHeaderHidden(not result)
        self.page_controls.setVisible(bool(result))
        for plot in self.plots:
            plot.show_frame(None)
        if not result:
            self.decision.show_decision(None, {})
            self.facts.show_facts({}, _HINT)
            self.show_page("Decision")
            return
        self.decision.show_decision(decide(result), describe_how(result))
        self.shown_variant.clear()
        self.shown_variant.addItems([visible(variant.name) for variant in result.variants])
        rows: list[tuple[bool, int, QTreeWidgetItem]] = []
        # A stage's variants stand together, with the metrics first.
        for stage in RATIO_LABELS:
            for index, variant in enumerate(result.variants):
                if ratio := shown_ratios(variant).get(stage):
                    names = [f"{visible(variant.name)}  ", RATIO_LABELS[stage]]
                    row = self.table.add_figures(names, format_ratio(ratio))
                    row.setData(0, _ROW, (index, stage))
                    if colour := self._colours.get(ratio.verdict or ""):
                        row.setForeground(len(RATIO_COLUMNS), QColor(colour))
                    rows.append((not colour, len(rows), row))
        if rows:
            self.table.setCurrentItem(first_claim := min(rows)[2])
            self._show_row(first_claim)
        if not rows or result.is_about_answers:
            self._show_variant(0)
        self.show_page("Answers" if result.is_about_answers else "Decision")

    def show_page(self, title: str) -> None:
        self.page_bar.setCurrentIndex(list(self.pages).index(title))
        self._show_page()

    def _show_page(self) -> None:
        for index, page in enumerate(self.pages.values()):
            page.setVisible(index == self.page_bar.currentIndex())
        is_in_detail = self.page_bar.currentIndex() > 0
        self.facts.setVisible(is_in_detail or not self._result)
        self.shown_variant.setVisible(is_in_detail and self.shown_variant.count() > 1)

    def _show_row(self, row: QTreeWidgetItem) -> None:
        assert self._result
        index, stage = row.data(0, _ROW)
        self._show_variant(index)
        for plot in self.plots:
            plot.show_frame(Chosen(self._result, stage))

    def _show_variant(self, index: int) -> None:
        result = self._result
        assert result
        variant = result.variants[index]
        facts = describe_variant(result, variant) | {"What differs": describe_differences(variant)}
        self.facts.show_facts(facts)
        self.shown_variant.setCurrentIndex(index)
        self.shares.show_shares(variant.answers.shares if variant.answers else {})
        self.answers.setVisible(bool(variant.answers))
        if variant.answers:
            self.answers.show_answers(variant.answers, (result.base.name, variant.name))
        self.grammar_change.setVisible(bool(variant.grammar_change))
        if change := variant.grammar_change:
            caption = describe_grammar_change(change)
            suffix = "json" if change.format in JSON_FORMATS else change.format
            self.grammar_change.show_change(change.before, change.after, suffix, caption)
            self.grammar_change.show_class_edits(describe_class_edits(variant))
        self.agreement.show_frame(agreement := shown_agreement(variant))
        has_content = {"Answers": variant.answers or change, "Tokens": agreement}
        for page, title in enumerate(self.pages):
            show_tab(self.page_bar, page, bool(has_content.get(title, True)))

    def _select_in_the_session(self, request: int, position: int) -> None:
        """If the one that is open is the one whose tokens were compared."""
        playhead, agreement = self.workbench.playhead, self.agreement.frame
        session = playhead.session
        if session and agreement and session.info.started == agreement.session_started:
            playhead.select(int(session.tokens_by_request[request][position]))
