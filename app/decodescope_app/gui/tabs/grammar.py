"""Where in the output a grammar spent its time, and what it changed."""

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QPushButton, QTabWidget, QTreeWidgetItem, QWidget

from decodescope.analysis.tokens.distortion import by_place
from decodescope.analysis.tokens.rule_costs import MAX_TOKENS, RuleCost, by_rule
from decodescope.presentation.costs import describe_grammar_costs
from decodescope.presentation.grammar import (
    PLACE_COLUMNS,
    RULE_COLUMNS,
    format_place,
    format_rule,
    hidden_place_columns,
    overrides,
)
from decodescope.session.session import Session
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.widgets.basic import Card, column, with_tooltip
from decodescope_app.gui.widgets.labels import FactsCard
from decodescope_app.gui.widgets.tables.text_table import TextTable
from decodescope_app.gui.widgets.theme import fixed_font

_MAX_ROWS = 500
_TOKEN = Qt.ItemDataRole.UserRole + 1
_OVERRIDE_COLUMNS = {
    "Generated": "The token that was generated.",
    "Model wanted": "The model's top token, which the grammar masked.",
    "Location": next(iter(PLACE_COLUMNS.values())),
    "Distortion (bits)": "−log₂ of the probability that the grammar allowed.",
}


class GrammarTab(QWidget):
    token_clicked = Signal(int)
    rule_clicked = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self._shown: Session | None = None
        self._rule_costs: list[RuleCost] = []
        self.measure = with_tooltip(
            QPushButton("Measure its overhead"),
            "Time the same requests with and without the grammar. It takes a minute or more.",
        )
        self.facts = FactsCard(self.measure)
        self.places = TextTable(PLACE_COLUMNS, selectable=True)
        self.places.setSortingEnabled(True)
        self.places.sortByColumn(2, Qt.SortOrder.DescendingOrder)
        self.overrides = TextTable(_OVERRIDE_COLUMNS, wide=2, selectable=True)
        self.rules = TextTable(RULE_COLUMNS, selectable=True)
        self.rules.itemClicked.connect(
            lambda row: self.rule_clicked.emit(self._rule_costs[row.data(0, _TOKEN)])
        )
        for table in (self.places, self.overrides):
            table.itemClicked.connect(self._click)
        self.tables = QTabWidget()
        for table, title in (
            (self.rules, "By rule"),
            (self.places, "By location"),
            (self.overrides, "What the model wanted instead"),
        ):
            self.tables.addTab(table, title)
        card = Card(
            "Mask time and distortion",
            "Where the time was spent need not be its cause. Click a rule for its tokens and its "
            "lines in Settings. Click a location's time for its slowest token, or its distortion "
            "for its most distorted token.",
        )
        card.body.addWidget(self.tables)
        column(self, self.facts, card)

    def show_frame(self, frame: Frame | None) -> None:
        # Selecting a token changes nothing here, and must not move the rows under the pointer.
        if frame and frame.part is self._shown:
            return
        self._shown = frame.part if frame else None
        self.places.clear()
        self.overrides.clear()
        self.rules.clear()
        info = frame.session.info if frame else None
        is_untimed = info and info.spec.grammar and not info.observed.stage_times
        self.measure.setVisible(bool(is_untimed))
        hidden = hidden_place_columns(frame.session) if frame else []
        for index in range(self.places.columnCount()):
            self.places.setColumnHidden(index, index in hidden)
        if self.places.sortColumn() in hidden:
            self.places.sortByColumn(4, Qt.SortOrder.DescendingOrder)
        if frame:
            self._fill(frame)
        has_rules = bool(self.rules.topLevelItemCount())
        if has_rules != self.tables.isTabVisible(0):
            self.tables.setTabVisible(0, has_rules)
            self.tables.setCurrentWidget(self.rules if has_rules else self.places)

    def _fill(self, frame: Frame) -> None:
        facts, tokens = describe_grammar_costs(frame.part), frame.part_tokens
        if tokens.stop - tokens.start > MAX_TOKENS:
            tokens = slice(tokens.start, tokens.start + MAX_TOKENS)
            facts = facts | {
                "Tables": f"They cover the first {MAX_TOKENS:,} tokens. Select a range for others"
            }
        self.facts.show_facts(facts)
        self._rule_costs = by_rule(frame.session, tokens)[:_MAX_ROWS]
        for rule in self._rule_costs:
            row = self.rules.add(format_rule(rule, frame.session))
            row.setFont(0, fixed_font())
            row.setData(0, _TOKEN, self.rules.topLevelItemCount() - 1)
        for place in by_place(frame.session, tokens)[:_MAX_ROWS]:
            keys = [*place[:4], place.least_bits, place.overridden, place.forced]
            row = self.places.add(format_place(place), keys)
            row.setFont(0, fixed_font())
            for section in range(len(keys)):
                distorted = (
                    place.most_distorted_token if section > 3 or place.mask_ms is None else None
                )
                row.setData(
                    section, _TOKEN, place.slowest_token if distorted is None else distorted
                )
        for index, (where, got, wanted, bits) in overrides(
            frame.session, _MAX_ROWS, tokens
        ).items():
            row = self.overrides.add([f"{got[:24]}  ", f"{wanted[:24]}  ", where, bits])
            for section in range(row.columnCount()):
                row.setData(section, _TOKEN, index)
                row.setFont(section, fixed_font())

    def _click(self, row: QTreeWidgetItem, section: int) -> None:
        self.token_clicked.emit(row.data(section, _TOKEN))
