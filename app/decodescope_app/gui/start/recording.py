"""Asks which server to record in front of, and then shows where the application must send."""

from typing import NamedTuple

from PySide6.QtCore import Signal
from PySide6.QtWidgets import (
    QApplication,
    QCheckBox,
    QComboBox,
    QFrame,
    QHBoxLayout,
    QLineEdit,
    QPushButton,
    QSpinBox,
    QVBoxLayout,
)

from decodescope.backends.proxy.addresses import USUAL_PORT, environment, what_is_saved
from decodescope.session.info import RunInfo
from decodescope_app.gui.form.target import TARGETS
from decodescope_app.gui.widgets.basic import label, shrinkable, with_tooltip


class RecordingChoice(NamedTuple):
    server: str
    port: int | None
    keeps_text: bool


class RecordingCard(QFrame):
    chosen = Signal(RecordingChoice)

    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("stage")
        self.server = QLineEdit(placeholderText=f"such as {TARGETS['server'].example}")
        self.server.setAccessibleName("The server that your application uses")
        self.port = with_tooltip(
            QSpinBox(maximum=65535),
            f"The port to listen on. auto is {USUAL_PORT}, or another if that is taken.",
        )
        self.port.setSpecialValueText("auto")
        self.keeps_text = with_tooltip(
            QCheckBox("Save the prompts and the replies"), f"Without it: {what_is_saved(False)}"
        )
        self.keeps_text.setChecked(True)
        self.record = QPushButton("Record my application", autoDefault=True)
        self.record.setObjectName("secondary")
        self.record.clicked.connect(self._choose)
        self.server.returnPressed.connect(self._choose)
        self._lay_out()

    def _choose(self) -> None:
        url, port = self.server.text().strip(), self.port.value() or None
        self.chosen.emit(RecordingChoice(url, port, self.keeps_text.isChecked()))

    def _lay_out(self) -> None:
        purpose = (
            "Stands between your agent or chat and its server, and changes nothing. See what it "
            "really sends, and where its time goes."
        )
        row = QHBoxLayout()
        row.addWidget(label("Server URL", "muted"))
        row.addWidget(self.server, 1)
        for widget in (label("Listen on port", "muted"), self.port, self.keeps_text, self.record):
            row.addWidget(widget)
        column = QVBoxLayout(self)
        column.setContentsMargins(16, 14, 16, 16)
        column.addWidget(label("Your own application", "figure"))
        column.addWidget(label(purpose, wrap=True))
        column.addLayout(row)


class RecordingStrip(QFrame):
    """The line to copy, for as long as the recording lasts."""

    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("progress")
        self.line = with_tooltip(
            QComboBox(), "Each SDK reads its own variable. Elsewhere, enter the base URL."
        )
        self.line.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToContents)
        self.copy = QPushButton("Copy")
        self.copy.clicked.connect(lambda: QApplication.clipboard().setText(self.line.currentText()))
        self.notice = shrinkable(label(look="muted", wrap=True))
        row = QHBoxLayout(self)
        row.setContentsMargins(10, 3, 4, 3)
        for widget in (label("Give your application", "title"), self.line, self.copy):
            row.addWidget(widget)
        row.addWidget(self.notice, 1)
        self.hide()

    def show_for(self, info: RunInfo) -> None:
        if url := info.recorded_at:
            self.line.clear()
            self.line.addItems([f"{name}={value}" for name, value in environment(url).items()])
            self.line.addItems([f"{url}/v1", url])
            self.notice.setText(what_is_saved(info.observed.text))
            self.show()
