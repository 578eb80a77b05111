"""How much load the server or the model in Settings can take."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QComboBox, QLineEdit, QPushButton

from decodescope.errors import DecodescopeError
from decodescope.formatting import visible
from decodescope.results.kinds import read_result
from decodescope.results.load_sweep import overlaid, sweep_and_save
from decodescope.session.reader import read_session
from decodescope.spec.settings import with_values
from decodescope.studies.load_sweep.decision import decide_between
from decodescope.studies.load_sweep.result import LoadResult, point_path, points_folder
from decodescope.studies.load_sweep.spec import INPUT_TOKENS, LoadSpec, make_load_spec
from decodescope.studies.load_sweep.wording import (
    POINT_COLUMNS,
    describe_sweep,
    format_point,
    in_order,
    sweep_notes,
)
from decodescope_app.gui.panels.studies.decision import DecisionView
from decodescope_app.gui.panels.studies.load_plots import load_plots
from decodescope_app.gui.state.run_thread import Work
from decodescope_app.gui.tabs.tools.tool_tab import ToolTab, choice_box, start_button
from decodescope_app.gui.widgets.basic import Card, label, row_of, split, with_tooltip
from decodescope_app.gui.widgets.labels import FactsCard
from decodescope_app.gui.widgets.tables.text_table import TextTable
from decodescope_app.gui.widgets.theme import Theme
from decodescope_app.gui.workbench import Workbench

_POINT = Qt.ItemDataRole.UserRole + 1
_MODES = {
    "search": "Find the capacity",
    "rates": "Fixed rates",
    "concurrencies": "Fixed concurrencies",
}
_HINT = (
    "A sweep sends the prompts in Settings at several loads. It finds the capacity, and the "
    "highest rate that meets the latency limits in Settings. A file with timestamps is replayed at "
    "its own pace."
)


class LoadSweepTab(ToolTab):
    title = "Load"
    purpose = "How many requests per second a server or a model can take."
    result_type = LoadResult

    def __init__(self, theme: Theme) -> None:
        super().__init__(theme)
        self._result: LoadResult | None = None
        self.start = start_button("Start the sweep")
        self.mode = with_tooltip(
            choice_box(_MODES), "Search for the capacity, or run only the loads that you list."
        )
        self.loads = QLineEdit(placeholderText="1, 2, 4")
        self.source = with_tooltip(
            QComboBox(),
            "Synthetic prompts share no prefix, and each output runs to the token limit.",
        )
        self.source.addItems(["From Settings", "Synthetic"])
        self.input_tokens = QLineEdit(str(INPUT_TOKENS))
        self.seconds = QLineEdit(f"{LoadSpec().time_limit:g}")
        self._tokens_unit = label("tokens")
        for field, width in ((self.loads, 90), (self.input_tokens, 54), (self.seconds, 48)):
            field.setFixedWidth(width)
        self.overlay = with_tooltip(
            QPushButton("Compare with…"), "Set another saved sweep against this one."
        )
        self.controls = row_of(
            self.start,
            label("Loads"),
            self.mode,
            self.loads,
            label("Prompts"),
            self.source,
            self.input_tokens,
            self._tokens_unit,
            label("Time limit"),
            self.seconds,
            label("s"),
            None,
            self.overlay,
        )
        self.facts = FactsCard()
        self.plots = load_plots(theme)
        self.table = TextTable(POINT_COLUMNS, selectable=True)
        points = Card("Loads", "Click a row to open its session.", self.table)
        plots = split(Qt.Orientation.Horizontal, dict.fromkeys(self.plots, 1000))
        results = split(Qt.Orientation.Vertical, {plots: 1300, points: 1000})
        self.decision = DecisionView(theme)
        self.lay_out([self.controls, self.facts, self.decision], results)
        for choice in (self.mode, self.source):
            choice.currentIndexChanged.connect(self._show_what_applies)
        self._show_what_applies()

    def attach(self, workbench: Workbench) -> None:
        super().attach(workbench)
        self.start.clicked.connect(lambda: workbench.launch(self._work))
        workbench.launched.connect(self._show_whether_free)
        workbench.live.ended.connect(self._show_whether_free)
        self._show_whether_free()
        self.overlay.clicked.connect(self._ask_for_another)
        self.table.itemClicked.connect(lambda row: self.open_point(*row.data(0, _POINT)))
        for plot in self.plots:
            plot.point_clicked.connect(self.open_point)

    def _show_whether_free(self) -> None:
        is_busy = self.workbench.live.busy
        self.start.setEnabled(not is_busy)
        for plot in self.plots:
            plot.empty_hint = "No load has finished yet." if is_busy else type(plot).empty_hint
            plot.redraw()

    def _show_what_applies(self) -> None:
        self.loads.setVisible(self.mode.currentData() != "search")
        for widget in (self.input_tokens, self._tokens_unit):
            widget.setVisible(bool(self.source.currentIndex()))

    def _work(self, path: Path) -> Work:
        is_made_up = bool(self.source.currentIndex())
        spec = self.workbench.form.spec(needs_prompts=not is_made_up)
        given = {"time_limit": self.seconds.text().strip()}
        if (mode := self.mode.currentData()) != "search":
            given[mode] = self.loads.text()
        if is_made_up:
            given["input_tokens"] = self.input_tokens.text().strip()
            spec = with_values(spec, {"min_tokens": spec.min_tokens or spec.max_tokens})
        asked, backend = make_load_spec(given, not is_made_up), self.workbench.backend()
        return partial(sweep_and_save, backend, spec, asked, path)

    def lay_over(self, path: Path) -> None:
        with self.workbench.banner.catching():
            if not isinstance(other := read_result(path), LoadResult) or not self._result:
                raise DecodescopeError(f"{path} holds no load sweep.")
            self.workbench.saved_at[other.started] = path
            name = self._result.name.rpartition(": ")[2]
            first = self._result.model_copy(update={"name": name})
            names = self.workbench.side_names(
                self.workbench.saved_at.get(first.started, path), path
            )
            self.take_result(overlaid(dict(zip(names, (first, other), strict=True))))

    def open_point(self, is_other: bool, index: int) -> None:
        sweep = self._result and (self._result.other if is_other else self._result)
        if not sweep or not self.workbench.is_free():
            return
        with self.workbench.banner.catching():
            saved = self.workbench.saved_at.get(sweep.started)
            path = saved and point_path(points_folder(saved), index)
            session = read_session(path) if path and path.is_file() else None
            if not session or session.info.started != sweep.points[index].started:
                raise DecodescopeError(
                    "This load's session was not found. Keep the .points folder beside the sweep."
                )
            self.workbench.session_opened.emit(session, path)

    def _ask_for_another(self) -> None:
        if path := self.workbench.ask_for_session("Another load sweep"):
            self.lay_over(path)

    def show_result(self, result: LoadResult | None) -> None:
        self._result = result
        self.overlay.setEnabled(bool(result))
        self.table.clear()
        self.table.setHeaderHidden(not result)
        for plot in self.plots:
            plot.show_frame(result)
        other = result.other if result else None
        for sweep in filter(None, (result, other)):
            mark = f"{sweep.name.partition(': ')[0]}: " if other else ""
            for index in in_order(sweep):
                name, *cells = format_point(sweep, index)
                row = self.table.add_figures([visible(mark + name)], cells)
                row.setData(0, _POINT, (sweep is other, index))
        self.decision.show_decision(decide_between(result, other) if result and other else None, {})
        self.facts.setVisible(not other)
        facts = describe_sweep(result) | {"Notes": " ".join(sweep_notes(result))} if result else {}
        facts = {name: text for name, text in facts.items() if text}
        self.facts.show_facts(facts, _HINT, lead=next(iter(facts), ""))
