"""The prompt: typed in, or a set read from a file."""

from pathlib import Path
from typing import Any

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QCheckBox, QFileDialog, QMenu, QVBoxLayout, QWidget

from decodescope.errors import DecodescopeError
from decodescope.prompt_files import read_prompts
from decodescope.spec import RunSpec
from decodescope.text import visible
from decodescope_app.gui.text_editor import TextEditor
from decodescope_app.gui.widgets import explained, heading, label, link_button, shrinkable


class PromptEditor(QWidget):
    failed = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self.system = TextEditor("System message (optional)")
        self.system.setFixedHeight(28)
        self.text = TextEditor("The user's message")
        self.raw = explained(QCheckBox("Raw text"), "Skip the chat template.")
        self._prompts: tuple[str, ...] = ()
        self._listing = shrinkable(label(look="card"))
        self._listing.setAlignment(Qt.AlignmentFlag.AlignTop)
        self._listing.setMargin(4)
        self.menu = QMenu(self)
        self.menu.addAction("A file of prompts…").triggered.connect(self._browse)
        self.menu.addAction("One typed prompt").triggered.connect(lambda: self._show(()))
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(4)
        layout.addLayout(heading("Prompt", self.raw, link_button("Load ▾", self.menu)))
        for widget in (self.system, self.text, self._listing):
            layout.addWidget(widget)

    def settings(self) -> dict[str, Any]:
        prompt = {"prompts": self._prompts} if self._prompts else {"prompt": self.text.value()}
        return {"system": self.system.value(), "raw": self.raw.isChecked()} | prompt

    def fill(self, spec: RunSpec) -> None:
        self.system.set_value(spec.system)
        self.text.set_value(spec.prompt)
        self.raw.setChecked(spec.raw)
        self._show(spec.prompts)

    def load(self, path: Path) -> None:
        try:
            self._show(tuple(read_prompts(path)))
        except DecodescopeError as error:
            self.failed.emit(str(error))

    def _show(self, prompts: tuple[str, ...]) -> None:
        self._prompts = prompts
        self.text.setVisible(not prompts)
        self._listing.setVisible(bool(prompts))
        first = (visible(prompt[:80]) for prompt in prompts[:2])
        self._listing.setText("\n".join([f"{len(prompts):,} prompts, beginning with:", *first]))

    def _browse(self) -> None:
        kinds = "Prompts (*.txt *.jsonl *.json)"
        if name := QFileDialog.getOpenFileName(self, "Open a set of prompts", "", kinds)[0]:
            self.load(Path(name))
