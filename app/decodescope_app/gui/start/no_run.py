"""Stands in for the views of a run while there is none."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QVBoxLayout, QWidget

from decodescope_app.gui.widgets.basic import label
from decodescope_app.gui.workbench import Workbench


class NoRunView(QWidget):
    def __init__(self, workbench: Workbench) -> None:
        super().__init__()
        hint = label("Press Run, or open a session.", "muted")
        QVBoxLayout(self).addWidget(hint, alignment=Qt.AlignmentFlag.AlignCenter)
