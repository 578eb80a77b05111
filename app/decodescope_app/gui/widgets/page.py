"""A report as one PNG page, made of the window's own views."""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QImage
from PySide6.QtWidgets import QApplication, QHBoxLayout, QVBoxLayout, QWidget

from decodescope.formatting import visible
from decodescope_app.gui.widgets.basic import fact_grid, label, shrinkable
from decodescope_app.gui.widgets.pictures import save_png
from decodescope_app.gui.widgets.plot import PlotCard
from decodescope_app.gui.widgets.theme import LIGHT, palette, style_sheet

_WIDTH = 1100
_SCALE = 1.5


class Page(QWidget):
    def __init__(self, title: str, started: datetime, state: str, facts: dict[str, str]) -> None:
        super().__init__(autoFillBackground=True)
        self.setPalette(palette(LIGHT))
        self.setStyleSheet(style_sheet(LIGHT) + f"QLabel {{ color: {LIGHT.text}; }}")
        self.body = QVBoxLayout(self)
        self.body.setContentsMargins(20, 16, 20, 16)
        self.body.setSizeConstraint(QVBoxLayout.SizeConstraint.SetNoConstraint)
        self.body.addWidget(shrinkable(label(visible(title), "headline")))
        self.body.addWidget(
            label(f"decodescope report · {started:%Y-%m-%d %H:%M %Z} · {state}", "muted")
        )
        self.body.addLayout(fact_grid(facts))

    def add_plots(self, plots: Iterable[PlotCard[Any]], shown: object, height: int) -> None:
        """Side by side."""
        self.body.addLayout(row := QHBoxLayout())
        for plot in plots:
            row.addWidget(plot, 1)
            plot.setFixedHeight(height)
            plot.show_frame(shown)

    def save(self, path: Path, overwrite: bool) -> None:
        """This uses the page up."""
        self.setAttribute(Qt.WidgetAttribute.WA_DontShowOnScreen)
        # Only a page with wrapped text has a height that depends on its width.
        height = (
            self.heightForWidth(_WIDTH) if self.hasHeightForWidth() else self.sizeHint().height()
        )
        self.resize(_WIDTH, height)
        self.show()
        # The plots take their sizes, and so their number of bars, from queued events.
        QApplication.sendPostedEvents()
        image = QImage(QSize(self.size() * _SCALE), QImage.Format.Format_RGB32)
        image.setDevicePixelRatio(_SCALE)
        self.render(image)
        self.close()
        self.deleteLater()
        save_png(image, path, overwrite)
