"""What is profiled: a transformers model, a GGUF or a server."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from PySide6.QtCore import Signal
from PySide6.QtWidgets import (
    QButtonGroup,
    QFileDialog,
    QHBoxLayout,
    QLineEdit,
    QPushButton,
    QVBoxLayout,
    QWidget,
)

from decodescope.files import is_gguf
from decodescope.spec.groups.model import DEFAULT_MODEL, is_url
from decodescope.stacks.ollama_store import names_in_ollama
from decodescope_app.gui.form.installed_models import InstalledModels
from decodescope_app.gui.form.server_fields import ServerFields
from decodescope_app.gui.widgets.basic import label, link_button, row_of, with_tooltip

Target = Literal["model", "gguf", "server"]


class Wording(NamedTuple):
    title: str
    field: str
    example: str
    explanation: str


TARGETS: dict[Target, Wording] = {
    "model": Wording(
        "Model",
        "Hugging Face id or folder",
        DEFAULT_MODEL,
        "A causal language model that runs here, in transformers.",
    ),
    "gguf": Wording(
        "GGUF",
        "File or Ollama model",
        "model.gguf or llama3.2:1b",
        "A GGUF that runs here, in llama.cpp: a file, a model that Ollama has pulled, or "
        "owner/repo:Q4_K_M on Hugging Face.",
    ),
    "server": Wording(
        "Server",
        "Server URL",
        "http://localhost:8080",
        "A running llama-server, Ollama, vLLM, SGLang or other OpenAI-compatible server.",
    ),
}
# A file's suffix, Ollama's name:tag, or the hub's owner/repo:quantisation.
_GGUF_NAME = re.compile(r".*\.gguf|\w[\w./-]*:\w[\w.-]*", re.IGNORECASE)


class TargetPicker(QWidget):
    """One field holds the name, whichever kind it is. Each kind remembers its last name."""

    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.target: Target = "model"
        self._names: dict[Target, str] = dict.fromkeys(TARGETS, "")
        self.name = QLineEdit()
        self.server = ServerFields()
        self._title = label(look="muted")
        self._browse = link_button("Browse…")
        self.installed = InstalledModels(self)
        self.buttons: dict[Target, QPushButton] = {}
        switch, group = QHBoxLayout(), QButtonGroup(self)
        switch.setSpacing(0)
        for target, wording in TARGETS.items():
            button = with_tooltip(QPushButton(wording.title), wording.explanation)
            button.setObjectName("segment")
            button.setCheckable(True)
            button.clicked.connect(lambda _=False, own=target: self.choose(own))
            group.addButton(button)
            switch.addWidget(button)
            self.buttons[target] = button
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(1)
        layout.addLayout(switch)
        layout.addSpacing(3)
        for widget in (
            row_of(self._title, None, self.installed.button, self._browse),
            self.name,
            self.server,
        ):
            layout.addWidget(widget)
        self.name.textChanged.connect(self._follow_the_name)
        self.installed.chosen.connect(lambda name: self.choose("gguf", name))
        self._browse.clicked.connect(self._ask)
        self._show()

    def choose(self, target: Target, name: str | None = None) -> None:
        if target != self.target:
            self._names[self.target] = self.name.text()
        elif name is None:
            return
        self.target = target
        self.name.setText(self._names[target] if name is None else name)
        self.name.setCursorPosition(0)
        self._show()

    def use_model(self, name: str) -> None:
        """One that runs here, of either kind."""
        is_same_gguf = self.target == "gguf" and name == self.name.text()
        self.choose("gguf" if is_same_gguf or _names_a_gguf(name) else "model", name)
        if is_url(name):
            # A file gave this name, and only the user can choose a server.
            self.server.is_unconfirmed = True

    def _follow_the_name(self, name: str) -> None:
        if is_url(name):
            self.target = "server"
        elif self.target == "model" and _GGUF_NAME.fullmatch(name.strip()):
            self.target = "gguf"
        self._show()

    def _show(self) -> None:
        wording, is_server = TARGETS[self.target], self.target == "server"
        self.buttons[self.target].setChecked(True)
        self._title.setText(wording.field)
        self.name.setPlaceholderText(wording.example)
        self.name.setAccessibleName(wording.field)
        with_tooltip(self.name, wording.explanation)
        self._browse.setVisible(not is_server)
        self.installed.button.setVisible(self.target == "gguf")
        self.server.is_in_use = is_server
        self.server.setVisible(is_server)
        if is_server:
            self.server.set_url(self.name.text().strip())
        self.changed.emit()

    def _ask(self) -> None:
        if name := ask_for_model(self, self.target):
            self.choose(self.target, name)


def ask_for_model(parent: QWidget, target: Target) -> str:
    """Empty if the user cancels."""
    if target == "gguf":
        kinds = "GGUF (*.gguf);;All files (*)"
        name = QFileDialog.getOpenFileName(parent, "Choose a GGUF file", "", kinds)[0]
    else:
        name = QFileDialog.getExistingDirectory(parent, "Choose a model's folder")
    return name and str(Path(name))


def _names_a_gguf(name: str) -> bool:
    # Path's own methods raise on a name that is too long.
    is_file = os.path.isfile(name)  # noqa: PTH113
    return (
        is_gguf(Path(name))
        if is_file
        else bool(_GGUF_NAME.fullmatch(name) or f"{name}:latest" in names_in_ollama())
    )
