"""Everything recorded about the selected token."""

import math

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QFont, QIcon, QPixmap
from PySide6.QtWidgets import QHeaderView, QTreeWidget, QTreeWidgetItem

from decodescope.analysis.candidates import Candidate, candidates
from decodescope.analysis.machine import MARK_LABELS, marks
from decodescope.analysis.requests import token_indices
from decodescope.analysis.stages import STAGE_LABELS, clock_means, stage_names, stage_times
from decodescope.records import Table
from decodescope.session.memory import Session
from decodescope.text import ABSENT, duration, figure, percent, size, spell_token
from decodescope_app.gui.playhead import Frame
from decodescope_app.gui.theme import STAGE_COLOURS, Theme, fixed_font, tint
from decodescope_app.gui.widgets import Card, label, shrinkable, tooltip

_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
_CANDIDATE_COLUMNS = {
    "Candidate": "The ten likeliest at each stage. One that the grammar masked is struck out.",
    "Model": "The model's own probability.",
    "Grammar": "Model ÷ the probability that the allowed tokens held.",
    "Final": "The probability of being drawn, after the grammar and the sampler.",
}


def token_facts(session: Session, index: int) -> list[tuple[str, str, str]]:
    """Each fact's name, value and formula."""
    token = session.probes[index]
    facts = [
        ("Probability", percent(math.exp(token["logprob"])), "softmax(the model's raw logits)."),
        ("Rank", f"{token['rank']:,}", "1 + the number of tokens that the model found likelier."),
        (
            "Entropy",
            f"{figure(token['entropy'])} bits",
            "−Σ p log₂ p, of the model's probabilities.",
        ),
    ]
    if session.info.spec.grammar:
        count = f"{token['allowed_count']:,} of {session.vocabulary_size:,}"
        held = percent(math.exp(token["allowed_logprob"]))
        facts.append(("Allowed tokens", count, "The tokens that the grammar's mask left."))
        facts.append(("Allowed probability", held, "The model's probability of those, together."))
    facts.append(("Kept by the sampler", f"{token['kept_count']:,}", "Tokens that could be drawn."))
    return facts


class Inspector(Card):
    def __init__(self, theme: Theme) -> None:
        super().__init__("Token", "The selected token. Click a bar or a word to select another.")
        self.setMinimumWidth(300)
        self._theme = theme
        self.piece = shrinkable(label("Select a token to inspect it."))
        self.piece.setFont(fixed_font())
        self.piece.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self._id = label(look="muted")
        self.heading.addWidget(self.piece, 1)
        self.heading.addWidget(self._id)
        self.facts = _table([0, 120])
        self.facts.setHeaderHidden(True)
        self.facts.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.candidates = _table([0, 62, 62, 56])
        self.candidates.setHeaderLabels(list(_CANDIDATE_COLUMNS))
        for column, explanation in enumerate(_CANDIDATE_COLUMNS.values()):
            self.candidates.headerItem().setToolTip(column, tooltip(explanation))
            if column:
                self.candidates.headerItem().setTextAlignment(column, _RIGHT)
        self.body.addWidget(self.facts)
        self.body.addWidget(self.candidates, 1)
        self._swatches = {stage: _swatch(colour) for stage, colour in STAGE_COLOURS.items()}

    def show_frame(self, frame: Frame | None) -> None:
        self.facts.clear()
        self.candidates.clear()
        if not frame or frame.selected is None:
            self.title.setText("Token")
            self.piece.setText("none selected")
            self._id.clear()
            self.candidates.setHeaderHidden(True)
            return
        session, index = frame.session, frame.selected
        token, probed = session.tokens[index], len(session.probes) > 0
        self.title.setText(f"Token {token_indices(session, frame.request).searchsorted(index):,}")
        self.piece.setText(spell_token(session.piece(token["id"])))
        self._id.setText(f"id {token['id']}")
        for name, value, formula in token_facts(session, index) if probed else []:
            _add_row(self.facts, [name, value]).setToolTip(0, tooltip(formula))
        self._show_times(session, int(token["step"]))
        self.facts.setFixedHeight(self.facts.sizeHintForRow(0) * self.facts.topLevelItemCount() + 6)
        self.candidates.setHeaderHidden(not probed)
        self.candidates.setColumnHidden(2, session.info.spec.grammar is None)
        for candidate in candidates(session, index) if probed else []:
            self._add_candidate(candidate, spell_token(session.piece(candidate.token_id)))

    def _show_times(self, session: Session, index: int) -> None:
        step = session.steps[index : index + 1]
        name = "Prefill step" if step["prefill"][0] else "Decode step"
        if len(session.requests) > 1:
            name += f", batch {step['batch'][0]}"
        row = _add_row(self.facts, [name, duration(step["total_ms"][0])])
        bold = QFont()
        bold.setBold(True)
        for column in (0, 1):
            row.setFont(column, bold)
        for stage in stage_names(session):
            row = _add_row(self.facts, [STAGE_LABELS[stage], duration(stage_times(step, stage)[0])])
            row.setIcon(0, self._swatches[stage])
            row.setToolTip(1, tooltip(_by_clock(step, stage)))
        if (hidden := step["grammar_hidden_ms"][0]) > 0:
            _add_row(self.facts, ["Mask time hidden", duration(hidden)])
        for cause, marked in marks(step).items():
            if marked[0]:
                name = f"▾ {MARK_LABELS[cause].capitalize()}"
                _add_row(self.facts, [name, duration(step[f"{cause}_ms"][0])])
        _add_row(self.facts, ["KV cache", f"{step['cached_tokens'][0]:,} tokens"])
        memory = session.tables["memory"]
        for sample in memory[memory["step"] <= index][-1:]:
            row = _add_row(self.facts, ["Memory", size(sample["used_bytes"])])
            cache = f"{size(sample['cache_bytes'])} of {size(sample['cache_reserved_bytes'])}"
            row.setToolTip(1, tooltip(f"At step {sample['step']:,}. KV cache: {cache}."))

    def _add_candidate(self, candidate: Candidate, text: str) -> None:
        shares = (candidate.probability, candidate.grammar_probability, candidate.final_probability)
        row = _add_row(self.candidates, [text, *map(_narrow_percent, shares)])
        row.setToolTip(0, tooltip(f"{text}\nid {candidate.token_id}"))
        font = fixed_font()
        font.setStrikeOut(candidate.grammar_probability is None)
        row.setFont(0, font)
        for column, share in enumerate((None, *shares)):
            if share:
                row.setToolTip(column, figure(share))
            if candidate.chosen:
                row.setBackground(column, tint(self._theme.accent, 0.22))
            elif candidate.final_probability == 0:
                row.setForeground(column, QColor(self._theme.muted))


def _by_clock(step: Table, stage: str) -> str:
    clocks = zip(
        ("Host wall", "Thread CPU", "Device"), clock_means(step, stage).values(), strict=True
    )
    return "\n".join(f"{name}: {duration(time)}" for name, time in clocks)


def _narrow_percent(share: float | None) -> str:
    if not share:
        return ABSENT if share is None else "0"
    return percent(share) if share >= 0.001 else "<0.1%"


def _table(widths: list[int]) -> QTreeWidget:
    """The first column takes the room that the others leave."""
    table = QTreeWidget(columnCount=len(widths))
    table.setRootIsDecorated(False)
    table.setUniformRowHeights(True)
    table.setFrameShape(QTreeWidget.Shape.NoFrame)
    table.setSelectionMode(QTreeWidget.SelectionMode.NoSelection)
    table.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    table.header().setStretchLastSection(False)
    table.header().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
    for column, width in enumerate(widths):
        table.setColumnWidth(column, width)
    return table


def _add_row(table: QTreeWidget, cells: list[str]) -> QTreeWidgetItem:
    row = QTreeWidgetItem(table, cells)
    for column in range(1, len(cells)):
        row.setTextAlignment(column, _RIGHT)
    return row


def _swatch(colour: str) -> QIcon:
    pixmap = QPixmap(9, 9)
    pixmap.fill(QColor(colour))
    return QIcon(pixmap)
