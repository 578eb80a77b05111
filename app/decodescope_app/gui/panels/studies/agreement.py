"""Where two models differ on the same tokens: the KL divergence at each, as a plot and as text."""

from bisect import bisect_right

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Signal
from PySide6.QtGui import QMouseEvent, QTextCursor
from PySide6.QtWidgets import QPushButton

from decodescope.formatting import format_number, show_spaces, visible
from decodescope.studies.answers.result import Agreement
from decodescope.studies.answers.wording import describe_token
from decodescope_app.gui.panels.studies.answers import TintedText
from decodescope_app.gui.widgets.basic import with_tooltip
from decodescope_app.gui.widgets.labels import Paragraph
from decodescope_app.gui.widgets.plot import Axis, PlotCard, format_count
from decodescope_app.gui.widgets.theme import SIDE_COLOURS, Theme, tint

_SAME_TOP, _OTHER_TOP = SIDE_COLOURS[1], SIDE_COLOURS[2]


class _ClickableText(TintedText):
    # The number of the stretch.
    clicked = Signal(int)

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        super().mouseReleaseEvent(event)
        if self.ends and not self.textCursor().hasSelection():
            self.clicked.emit(bisect_right(self.ends[:-1], self.textCursor().position()))


class AgreementView(PlotCard[Agreement]):
    # The request, and the token's position in its output.
    token_chosen = Signal(int, int)

    def __init__(self, theme: Theme) -> None:
        explanation = (
            "KL(baseline ‖ variant) between the two models' own distributions, before any "
            "grammar or sampler, at each token of the baseline's outputs."
        )
        x = Axis("bottom", theme, format_count, finest=1)
        y = Axis("left", theme, lambda nats: f"{nats:.3g}")
        super().__init__("", explanation, theme, x, y)
        self.selected = 0
        self._kl = np.empty(0)
        self.worst = QPushButton("Worst token")
        self.next_worst = with_tooltip(
            QPushButton("Next worst"), "Go to the next largest divergence."
        )
        self.readout = Paragraph()
        self.text = _ClickableText()
        self.end_heading_with(self.worst)
        self.heading.addWidget(self.next_worst)
        self.body.addWidget(self.readout)
        self.body.addWidget(self.text, 1)
        self._bars = {True: self.add_bars(_SAME_TOP), False: self.add_bars(_OTHER_TOP)}
        # With an outline, a bar that is narrower than a pixel still shows.
        for same_top, colour in ((True, _SAME_TOP), (False, _OTHER_TOP)):
            self._bars[same_top].setOpts(pen=pg.mkPen(colour))
        self._marker = self.plot.plot(symbol="t", symbolBrush=theme.text, symbolPen=None)
        self.view.clicked.connect(lambda x, _: self.choose(self._tallest_near(x)))
        self.worst.clicked.connect(lambda: self.choose(int(self._kl.argmax())))
        self.next_worst.clicked.connect(self._choose_next_worst)
        self.text.clicked.connect(lambda position: self.choose(self._start() + position))

    def draw(self, agreement: Agreement) -> str | None:
        is_bound = agreement.mean_kl is None
        self.title.setText(f"KL divergence{', at least' if is_bound else ''} (nats), by token")
        self.set_legend([(_SAME_TOP, "Same top token"), (_OTHER_TOP, "Different top token")])
        self._kl = np.array([token.divergence for token in agreement.per_token])
        same = np.array([token.same_top for token in agreement.per_token])
        for same_top, bars in self._bars.items():
            places = np.flatnonzero(same == same_top)
            bars.setOpts(
                x0=places - 0.4, x1=places + 0.4, y0=np.zeros(len(places)), y1=self._kl[places]
            )
        top = self._kl.max() * 1.15 or 1
        self.view.setRange(xRange=(-1, len(self._kl)), yRange=(0, top), padding=0)
        self._select(int(self._kl.argmax()))
        return None

    def choose(self, index: int) -> None:
        assert self.frame
        self._select(index)
        token = self.frame.per_token[index]
        self.token_chosen.emit(token.request, token.position)

    def _select(self, index: int) -> None:
        assert self.frame
        self.selected, chosen = index, self.frame.per_token[index]
        self._marker.setData([index], [self._kl[index] + 0.07 * (self._kl.max() or 1)])
        self.readout.setText(visible(describe_token(self.frame, chosen)))
        most = self._kl.max() or 1
        self.text.show_stretches(
            (
                token.text,
                tint(
                    _SAME_TOP if token.same_top else _OTHER_TOP,
                    0.7 * (token.divergence / most) ** 0.5,
                ),
            )
            for token in self.frame.per_token
            if token.request == chosen.request
        )
        cursor = self.text.textCursor()
        cursor.setPosition([0, *self.text.ends][chosen.position])
        cursor.setPosition(self.text.ends[chosen.position], QTextCursor.MoveMode.KeepAnchor)
        self.text.setTextCursor(cursor)

    def _start(self) -> int:
        """Where the selected token's request begins."""
        assert self.frame
        return self.selected - self.frame.per_token[self.selected].position

    def read_out(self, agreement: Agreement, x: float, _: float) -> list[str]:
        token = agreement.per_token[self._tallest_near(x)]
        bound = "at least " if agreement.mean_kl is None else ""
        return [
            f"Request {token.request:,}, token {token.position:,}: {show_spaces(token.text)}",
            f"KL divergence: {bound}{format_number(token.divergence)} nats",
        ]

    def _tallest_near(self, x: float) -> int:
        """Within a few pixels."""
        reach, last = int(3 * self.view.viewPixelSize()[0]), len(self._kl) - 1
        pointed_at = min(max(round(x), 0), last)
        first = max(pointed_at - reach, 0)
        return first + int(self._kl[first : pointed_at + reach + 1].argmax())

    def _choose_next_worst(self) -> None:
        order = np.argsort(-self._kl, kind="stable").tolist()
        self.choose(order[(order.index(self.selected) + 1) % len(order)])
