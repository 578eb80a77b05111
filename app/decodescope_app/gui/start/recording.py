"""Asks where to record, and then shows where an application must send."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, TypeAlias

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
)

from decodescope.backends.launch.command import split_command
from decodescope.backends.proxy.addresses import USUAL_PORT, environment, what_is_saved
from decodescope.errors import DecodescopeError
from decodescope.session.info import RunInfo
from decodescope_app.gui.form.target import TARGETS
from decodescope_app.gui.start.answer import Answer, answer_button
from decodescope_app.gui.widgets.basic import label, row_of, shrinkable, with_tooltip

if TYPE_CHECKING:
    from decodescope.backends.inside.inside import InsideVllm
    from decodescope.backends.proxy.proxy import Proxy

# It makes the back end, in the click's own time, since those are slow to import.
RecordingChoice: TypeAlias = Callable[[], "Proxy | InsideVllm"]


class ProxyAnswer(Answer):
    chosen = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self.server = QLineEdit(placeholderText=f"such as {TARGETS['server'].example}")
        self.port = with_tooltip(
            QSpinBox(maximum=65535),
            f"The port to listen on. auto is {USUAL_PORT}, or another if that is taken.",
        )
        self.port.setSpecialValueText(f"auto ({USUAL_PORT})")
        self.keeps_text = with_tooltip(
            QCheckBox("Save the prompts and the replies"), f"Without it: {what_is_saved(False)}"
        )
        self.keeps_text.setChecked(True)
        self.record = answer_button("Record my application", lambda: self.chosen.emit(self._proxy))
        self.server.returnPressed.connect(self.record.click)
        self.lay_out(
            "Record your application",
            "decodescope stands between your agent or chat and its server, and changes nothing. "
            "It shows what the application really sends, where the time goes, and why.",
            {
                "Server URL": self.server,
                "Listen on port": row_of(self.port, None),
                "": self.keeps_text,
            },
            [self.record],
        )

    def _proxy(self) -> "Proxy":
        from decodescope.backends.proxy.proxy import Proxy

        if not (url := self.server.text().strip()):
            raise DecodescopeError("Enter the URL of the server that your application uses.")
        return Proxy(url, port=self.port.value() or None, keeps_text=self.keeps_text.isChecked())


class VllmAnswer(Answer):
    chosen = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self.command = QLineEdit(placeholderText="such as vllm serve Qwen/Qwen3-8B --port 8000")
        self.folder = with_tooltip(
            QLineEdit(placeholderText="for a container or a cluster, in place of a command"),
            "The folder that a copy of the plug-in writes to.",
        )
        self.ssh = QLineEdit(placeholderText="this computer")
        self.is_full = QCheckBox("Also record each token's probabilities")
        self.record = answer_button("Record inside vLLM", lambda: self.chosen.emit(self._inside))
        self.command.returnPressed.connect(self.record.click)
        fields = {"Command": self.command, "Or its folder": self.folder, "ssh host": self.ssh}
        self.lay_out(
            "See inside vLLM",
            "decodescope starts your own vLLM with a small plug-in, and records whatever traffic "
            "comes. It shows each step's stages, and whose prompt, grammar or sampler setting held "
            "the others up. Stop ends vLLM too.",
            fields | {"": self.is_full},
            [self.record],
        )

    def _inside(self) -> "InsideVllm":
        from decodescope.backends.inside.inside import InsideVllm

        folder, ssh = self.folder.text().strip(), self.ssh.text().strip() or None
        if not folder:
            detail: Literal["timing", "full"] = "full" if self.is_full.isChecked() else "timing"
            return InsideVllm(split_command(self.command.text()), detail=detail, ssh=ssh)
        if self.command.text().strip() or self.is_full.isChecked():
            raise DecodescopeError(
                "With a folder, vLLM has been started elsewhere, and its detail chosen there. "
                "Clear the command and the probabilities."
            )
        return InsideVllm(folder=folder, ssh=ssh)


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
        if (url := info.recorded_at) and not info.is_inside_a_server:
            self.line.clear()
            self.line.addItems([f"{name}={value}" for name, value in environment(url).items()])
            self.line.addItems([f"{url}/v1", url])
            self.notice.setText(what_is_saved(info.observed.text))
            self.show()
