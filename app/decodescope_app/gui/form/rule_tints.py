"""Tints a grammar's lines in its editor by what a rewrite of each rule was measured to save."""

from PySide6.QtCore import QObject, Signal
from PySide6.QtGui import QTextCursor, QTextFormat
from PySide6.QtWidgets import QTextEdit

from decodescope.analysis.tokens.rule_costs import RuleCost
from decodescope_app.gui.widgets.text_editor import TextEditor
from decodescope_app.gui.widgets.theme import STAGE_COLOURS, tint

_STRONGEST = 0.55


class RuleTints(QObject):
    # The cursor was put in a rule that the run used.
    rule_chosen = Signal(object)

    def __init__(self, editor: TextEditor, parent: QObject) -> None:
        super().__init__(parent)
        self._editor = editor
        self._text = ""
        self._rules: list[RuleCost] = []
        self._chosen: RuleCost | None = None
        editor.textChanged.connect(self._paint)
        editor.cursorPositionChanged.connect(self._choose)

    def show_costs(self, text: str, rules: list[RuleCost]) -> None:
        """They show whenever the editor holds that very text."""
        self._text, self._rules, self._chosen = text, rules, None
        self._paint()

    def go_to(self, rule: RuleCost) -> None:
        if rule.name in (own.name for own in self._in_sight()):
            self._editor.setTextCursor(self._cursor_at(rule.lines[0]))
            self._editor.centerCursor()

    def _in_sight(self) -> list[RuleCost]:
        return self._rules if self._rules and self._editor.value() == self._text else []

    def _cursor_at(self, line: int) -> QTextCursor:
        return QTextCursor(self._editor.document().findBlockByNumber(line - 1))

    def _paint(self) -> None:
        selections = []
        for rule in self._in_sight():
            if not (share := rule.saved_share):
                continue
            for line in range(rule.lines[0], rule.lines[1] + 1):
                selection = QTextEdit.ExtraSelection()
                selection.cursor = self._cursor_at(line)
                colour = tint(STAGE_COLOURS["grammar_mask"], _STRONGEST * share**0.5)
                selection.format.setBackground(colour)
                selection.format.setProperty(QTextFormat.Property.FullWidthSelection, True)
                selections.append(selection)
        self._editor.setExtraSelections(selections)

    def _choose(self) -> None:
        if not self._editor.hasFocus():
            return
        line = self._editor.textCursor().blockNumber() + 1
        rule = next((own for own in self._in_sight() if own.lines[0] <= line <= own.lines[1]), None)
        if rule and rule is not self._chosen:
            self.rule_chosen.emit(rule)
        self._chosen = rule
