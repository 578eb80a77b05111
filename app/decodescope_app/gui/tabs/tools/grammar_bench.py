"""The comparison of grammar engines."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QCheckBox, QFileDialog, QPlainTextEdit, QPushButton

from decodescope.errors import DecodescopeError
from decodescope.formatting import visible
from decodescope.spec.declaration import validated
from decodescope.spec.like import stack_of
from decodescope.spec.run_spec import RunSpec
from decodescope.studies.grammar_bench.client import file_sample, run_grammar_bench, session_samples
from decodescope.studies.grammar_bench.contract import Culprit, GrammarBenchResult, GrammarBenchSpec
from decodescope.studies.grammar_bench.own_run import as_in_session
from decodescope.studies.grammar_bench.wording import (
    BENCH_FIGURES,
    describe_bench,
    describe_optimised,
    engine_remarks,
    format_disagreement,
    format_engine_result,
)
from decodescope_app.gui.panels.studies.grammar_bench_plots import MaskTimePlot, ScalingPlot
from decodescope_app.gui.panels.studies.grammar_change import GrammarChange
from decodescope_app.gui.state.run_thread import Work
from decodescope_app.gui.tabs.tools.tool_tab import ToolTab, choice_box, start_button
from decodescope_app.gui.widgets.basic import Card, label, row_of, split, tooltip, with_tooltip
from decodescope_app.gui.widgets.tables.text_table import TextTable
from decodescope_app.gui.widgets.theme import Theme
from decodescope_app.gui.workbench import Workbench

_MAX_ROWS = 500
_SOURCES = {
    "session": "The session's output",
    "walk": "Random text from the grammar",
    "files": "Text files…",
}
_HINT = (
    "Compare engines feeds the same tokens to every grammar engine, with the grammar and the "
    "tokenizer in Settings. It needs no model weights."
)


class GrammarBenchTab(ToolTab):
    title = "Engines"
    purpose = "Times a grammar on each grammar engine, and makes it faster."
    result_type = GrammarBenchResult

    def __init__(self, theme: Theme) -> None:
        super().__init__(theme)
        self.start = start_button("Compare engines")
        self.optimise = with_tooltip(
            QPushButton("Optimise"),
            "Make the GBNF in Settings faster, without changing the texts that it accepts.",
        )
        self.change = GrammarChange()
        self.source = with_tooltip(
            choice_box(_SOURCES),
            "The text to time the masks on. With no session, it is random text.",
        )
        self.blame = with_tooltip(
            QCheckBox("Find slow keywords"),
            "Remove each keyword of the schema in turn, and time it again.",
        )
        self.scaling = with_tooltip(
            QCheckBox("Scaling"), "Time other vocabulary and grammar sizes."
        )
        self.figures = TextTable({"": ""})
        self.remarks = QPlainTextEdit(readOnly=True, placeholderText=_HINT)
        self.remarks.setFrameShape(QPlainTextEdit.Shape.NoFrame)
        self.plots = MaskTimePlot(theme), ScalingPlot(theme)
        self.disagreements = TextTable({"Token": "", "After": "", "Allowed by": ""}, wide=2)
        figures = Card("Figures", "Hover over a figure's name for its meaning.", self.figures)
        remarks = Card(
            "Results", "Unsupported grammars, rejected texts and slow keywords.", self.remarks
        )
        explanation = "The tokens that only some grammar engines allow."
        self._disputes = Card("Where the masks disagree", explanation, self.disagreements)
        self.controls = row_of(
            self.start, self.optimise, label("Text"), self.source, self.blame, self.scaling, None
        )
        across = Qt.Orientation.Horizontal
        top = split(across, {figures: 1000, remarks: 1000})
        plots = split(across, {self.plots[0]: 1000, self.plots[1]: 1000})
        self._comparison = split(
            Qt.Orientation.Vertical, {top: 2600, plots: 2300, self._disputes: 1500}
        )
        self.lay_out([self.controls], self._comparison, self.change)

    def attach(self, workbench: Workbench) -> None:
        super().attach(workbench)
        self.change.used.connect(workbench.form.grammar.use)
        self.start.clicked.connect(lambda: self._launch(optimize=False))
        self.optimise.clicked.connect(lambda: self._launch(optimize=True))

    def _launch(self, optimize: bool) -> None:
        form = self.workbench.form
        self.workbench.launch(lambda _: self._work(form.spec(needs_prompts=False), optimize))

    def optimise_the_sessions(self) -> None:
        """For a finding: the grammar, the engine and the outputs that it is about."""
        self.source.setCurrentIndex(self.source.findData("session"))
        session = self.workbench.session
        self.workbench.launch(lambda _: self._work(session().info.spec, optimize=True))

    def _work(self, spec: RunSpec, optimize: bool) -> Work | None:
        session = self.workbench.playhead.session
        if not spec.grammar:
            raise DecodescopeError("There is no grammar to time. Choose one in Settings.")
        source = self.source.currentData()
        samples = session_samples(session) if session and source == "session" else []
        if source == "files":
            names, _ = QFileDialog.getOpenFileNames(self, "Texts to feed")
            if not (samples := [file_sample(Path(name)) for name in names]):
                return None
        stack = spec.grammar.stack or stack_of(spec, spec.model.lower().endswith(".gguf"))
        grammar = spec.grammar.model_copy(update={"stack": stack})
        settings = spec.model_dump(include={"revision", "trust_remote_code"}) | {
            "grammar": grammar,
            "tokenizer": spec.model,
            "seed": spec.sampling.seed,
            "samples": samples,
            "blame": self.blame.isChecked() and not optimize,
            "scaling": self.scaling.isChecked() and not optimize,
            "optimize": optimize,
        }
        if session and source == "session":
            settings |= as_in_session(grammar, session)
        return partial(
            run_grammar_bench, self.workbench.engine(), validated(GrammarBenchSpec, settings)
        )

    def show_result(self, bench: GrammarBenchResult | None) -> None:
        optimised = bench.optimised if bench else None
        self.change.setVisible(bool(optimised))
        self._comparison.setVisible(not optimised)
        if bench and optimised:
            caption = "\n".join([*describe_optimised(bench), describe_bench(bench)])
            self.change.show_change(bench.grammar, optimised.after, ".gbnf", caption)
            return
        if bench and (culprit := _first_culprit(bench)) and culprit.patched:
            self.change.show_change(bench.grammar, culprit.patched, ".json", culprit.message)
            self.change.show()
        for plot in self.plots:
            plot.show_frame(bench)
        self._disputes.setVisible(bool(bench and bench.disagreements))
        self.remarks.clear()
        for table in (self.figures, self.disagreements):
            table.clear()
            table.setHeaderHidden(not bench)
        if not bench:
            return
        self.figures.set_columns(dict.fromkeys(["", *bench.engines], ""))
        columns = [format_engine_result(result) for result in bench.engines.values()]
        for name, *cells in zip(BENCH_FIGURES, *columns, strict=True):
            row = self.figures.add_figures([name], cells)
            row.setToolTip(0, tooltip(BENCH_FIGURES[name]))
        lines = [*engine_remarks(bench), describe_bench(bench)]
        self.remarks.setPlainText("\n".join(f"• {visible(line)}" for line in lines))
        self._disputes.title.setText(f"The masks disagree at {len(bench.disagreements):,} steps")
        for disagreement in bench.disagreements[:_MAX_ROWS]:
            text = f"{disagreement.text}:" if len(bench.texts) > 1 else ""
            place = [f"{text}{disagreement.token}", f"{disagreement.after[-24:]}  "]
            self.disagreements.add([*place, format_disagreement(disagreement)])


def _first_culprit(bench: GrammarBenchResult) -> Culprit | None:
    blames = (result.blame for result in bench.engines.values() if result.blame)
    return next((culprit for blame in blames for culprit in blame.culprits), None)
