"""How the grammar and each sampler stage narrowed the selected token's choices."""

import math
from typing import Any

from PySide6.QtCore import QModelIndex, QPersistentModelIndex, QPointF, QSignalBlocker, Qt
from PySide6.QtGui import QColor, QPainter
from PySide6.QtWidgets import QGridLayout, QSlider, QStyleOptionViewItem, QVBoxLayout, QWidget

from decodescope.analysis.tokens.funnel import (
    Funnel,
    FunnelStage,
    FunnelToken,
    funnel,
    tokens_with_logits,
)
from decodescope.formatting import (
    counted,
    format_duration,
    format_narrow_percent,
    format_percent,
    format_token,
)
from decodescope.sampling.samplers import SamplingParams
from decodescope.sampling.stages import STAGES
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.widgets.basic import label, link_button, tooltip
from decodescope_app.gui.widgets.labels import Paragraph
from decodescope_app.gui.widgets.tables.text_table import TextTable
from decodescope_app.gui.widgets.theme import Theme, fixed_font, tint

# Each slider's name, its steps in one unit, and its range in steps.
_SLIDERS = {
    "temperature": ("Temperature", 100, 0, 300),
    "top_k": ("Top-k", 1, 0, 200),
    "top_p": ("Top-p", 100, 1, 100),
    "min_p": ("Min-p", 100, 0, 100),
}
_STAGE_COLUMNS = {
    "After": "In the order that the sampler declares, with the grammar's mask first.",
    "Tokens": "The tokens that are left, or those whose logits the stage changed.",
    "Prob.": "The model's total probability of the tokens that are left.",
}
_TIME_COLUMN = {"Time": "The stage's CPU time at this token, under the run's own settings."}
_FATE_COLUMNS = {
    "Candidate": "The model's most likely tokens, and the most likely allowed ones.",
    "Model": "The model's own probability.",
    "Final": "The probability of being sampled, or the stage that removed it.",
}
_CHANGE_COLUMN = {"Logit": "What logit bias, the penalties and DRY added to its logit."}


class FunnelTable(TextTable):
    """Behind its rows is the funnel. Its width is the tokens that are left, on a log scale."""

    def __init__(self, theme: Theme) -> None:
        super().__init__(_STAGE_COLUMNS)
        self._colour = tint(theme.accent, 0.25)
        self.counts: list[int] = []

    def drawRow(
        self,
        painter: QPainter,
        option: QStyleOptionViewItem,
        index: QModelIndex | QPersistentModelIndex,
    ) -> None:
        row, box = index.row(), option.rect.toRectF()
        middle = self.viewport().width() / 2
        above, below = (
            middle * math.log1p(self.counts[at]) / math.log1p(self.counts[0])
            for at in (max(row - 1, 0), row)
        )
        edge = [(above, box.top()), (below, box.center().y()), (below, box.bottom())]
        corners = [QPointF(middle - half, y) for half, y in edge]
        corners += [QPointF(middle + half, y) for half, y in reversed(edge)]
        painter.save()
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(self._colour)
        painter.drawPolygon(corners)
        painter.restore()
        super().drawRow(painter, option, index)


class FunnelView(QWidget):
    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self._theme = theme
        self._frame: Frame | None = None
        # What the user has moved. The rest is as in the run.
        self._moved: dict[str, Any] = {}
        self.note = Paragraph(look="muted")
        self.stages, self.fates = FunnelTable(theme), TextTable(_FATE_COLUMNS)
        self.sliders = {name: QSlider(Qt.Orientation.Horizontal) for name in _SLIDERS}
        self._values = {name: label() for name in _SLIDERS}
        self.reset = link_button("Reset to the run's settings")
        grid = QGridLayout()
        grid.setVerticalSpacing(1)
        grid.setColumnMinimumWidth(2, 36)
        for row, (name, (title, _, least, most)) in enumerate(_SLIDERS.items()):
            self.sliders[name].setRange(least, most)
            self.sliders[name].valueChanged.connect(lambda steps, key=name: self._move(key, steps))
            for column, widget in enumerate([label(title), self.sliders[name], self._values[name]]):
                grid.addWidget(widget, row, column)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(3)
        layout.addWidget(self.note)
        layout.addWidget(self.stages)
        layout.addLayout(grid)
        layout.addWidget(self.reset, alignment=Qt.AlignmentFlag.AlignRight)
        layout.addWidget(self.fates, 1)
        self.reset.clicked.connect(self._reset)

    def show_frame(self, frame: Frame | None) -> None:
        if not (frame and self._frame and frame.session.info is self._frame.session.info):
            self._moved = {}
        self._frame = frame
        self.stages.clear()
        self.fates.clear()
        self.reset.setVisible(bool(self._moved))
        if not frame or frame.selected is None:
            self.note.setText("Select a token.")
            return
        own = frame.session.spec_at(frame.selected).sampling.params
        params = SamplingParams(**own._asdict() | self._moved)
        for name, value in params._asdict().items():
            with QSignalBlocker(self.sliders[name]):
                self.sliders[name].setValue(round(value * _SLIDERS[name][1]))
            self._values[name].setText(f"{value:g}")
        narrowing = funnel(frame.session, frame.selected, params)
        self.note.setText(_exactness(narrowing, frame))
        if narrowing:
            self._fill_stages(narrowing, frame)
            self._fill_fates(narrowing.fates, frame)

    def _fill_stages(self, narrowing: Funnel, frame: Frame) -> None:
        about = "" if narrowing.exact else "≈ "
        is_timed = any(stage.time_ms is not None for stage in narrowing.stages)
        self.stages.set_columns(_STAGE_COLUMNS | (_TIME_COLUMN if is_timed else {}))
        self.stages.counts = [stage.tokens for stage in narrowing.stages]
        for stage in narrowing.stages:
            mark = "" if stage.name in ("model", "grammar") else about
            cells = [f"{mark}{stage.tokens:,}", f"{mark}{format_percent(stage.probability)}"]
            if stage.changed and not stage.removed:
                cells[0] = f"{'≥ ' if mark else ''}{stage.changed:,} changed"
            if is_timed:
                cells.append("" if stage.time_ms is None else format_duration(stage.time_ms))
            row = self.stages.add([_label(stage.name), *cells])
            if stage.name != "model":
                effect = tooltip(_effect(stage, mark, frame))
                for column in range(row.columnCount()):
                    row.setToolTip(column, effect)
        self.stages.fit_height()

    def _fill_fates(self, fates: list[FunnelToken], frame: Frame) -> None:
        has_changes = any(fate.changes for fate in fates)
        self.fates.set_columns(_FATE_COLUMNS | (_CHANGE_COLUMN if has_changes else {}))
        for fate in fates:
            text = format_token(frame.session.piece(fate.token_id))
            final = _label(fate.removed_by or format_narrow_percent(fate.final_probability))
            cells = [text, format_narrow_percent(fate.probability), f"  {final}"]
            if fate.changes:
                cells.append(_signed(sum(fate.changes.values())))
            row = self.fates.add(cells)
            if fate.changes:
                parts = (f"{_label(name)} {_signed(part)}" for name, part in fate.changes.items())
                row.setToolTip(3, tooltip(", ".join(parts)))
            font = fixed_font()
            font.setStrikeOut(bool(fate.removed_by))
            row.setFont(0, font)
            row.setBackground(2, tint(self._theme.accent, 0.7 * fate.final_probability))
            if fate.removed_by:
                for column in range(len(cells)):
                    row.setForeground(column, QColor(self._theme.muted))

    def _move(self, name: str, steps: int) -> None:
        self._moved[name] = steps if name == "top_k" else steps / _SLIDERS[name][1]
        self.show_frame(self._frame)

    def _reset(self) -> None:
        self._moved = {}
        self.show_frame(self._frame)


def _signed(change: float) -> str:
    return f"−{-change:.3g}" if change < 0 else f"{change:+.3g}"


def _label(stage: str) -> str:
    return STAGES[stage].label if stage in STAGES else stage


def _effect(stage: FunnelStage, about: str, frame: Frame) -> str:
    done = []
    if stage.removed:
        done.append(f"removed {about}{counted(stage.removed, 'token')}")
    if stage.changed:
        done.append(f"changed {'at least ' if about else ''}{counted(stage.changed, 'logit')}")
    nothing = "changed no listed token" if about else "changed nothing here"
    examples = ", ".join(format_token(frame.session.piece(token)) for token in stage.examples)
    likeliest = f" The most likely: {examples}" if examples else ""
    return f"It {' and '.join(done) or nothing}.{likeliest}"


def _exactness(narrowing: Funnel | None, frame: Frame) -> str:
    if narrowing and narrowing.exact:
        return "Exact: this token's full logits were saved."
    first_request = frame.session.tokens_by_request[0]
    positions = first_request.searchsorted(tokens_with_logits(frame.session))
    saved = (
        f" Full logits were saved at tokens {', '.join(map(str, positions[:8]))}."
        if len(positions)
        else ""
    )
    if narrowing:
        return f"Approximate: only the top candidates and a histogram were saved here.{saved}"
    return f"Too little was recorded here.{saved}"
