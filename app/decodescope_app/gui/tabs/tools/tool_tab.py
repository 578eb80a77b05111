"""What a tab is that shows a result of its own, and not the session."""

from typing import Any, ClassVar

from PySide6.QtWidgets import QComboBox, QPushButton, QVBoxLayout, QWidget

from decodescope_app.gui.widgets.basic import WheelGuard
from decodescope_app.gui.widgets.theme import Theme
from decodescope_app.gui.workbench import Workbench


class ToolTab(QWidget):
    title: ClassVar[str]
    purpose: ClassVar[str]
    result_type: ClassVar[type]
    reads_settings: ClassVar[bool] = True

    def __init__(self, theme: Theme) -> None:
        super().__init__()

    def lay_out(self, above: list[QWidget], *filling: QWidget) -> None:
        layout = QVBoxLayout(self)
        layout.setSpacing(5)
        layout.setContentsMargins(0, 0, 0, 0)
        for widget in (*above, *filling):
            layout.addWidget(widget, int(widget in filling))
        WheelGuard(self)

    def attach(self, workbench: Workbench) -> None:
        """Gives its controls their work."""
        self.workbench = workbench

    def take_result(self, result: Any) -> None:
        self.workbench.results[self.title] = result
        self.show_result(result)

    def show_result(self, result: Any) -> None:
        """None clears it."""
        raise NotImplementedError


def start_button(text: str) -> QPushButton:
    button = QPushButton(text)
    button.setObjectName("primary")
    return button


def choice_box(titles: dict[str, str]) -> QComboBox:
    """`currentData` gives the chosen title's key."""
    box = QComboBox()
    for key, title in titles.items():
        box.addItem(title, key)
    return box
