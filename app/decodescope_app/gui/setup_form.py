"""The form that describes a run."""

import json
from pathlib import Path
from typing import Any, get_args

from PySide6.QtWidgets import (
    QCheckBox,
    QComboBox,
    QFileDialog,
    QGridLayout,
    QHBoxLayout,
    QLineEdit,
    QMenu,
    QVBoxLayout,
    QWidget,
)

from decodescope.errors import DecodescopeError
from decodescope.inputs import read_run_file
from decodescope.spec import Dtype, RunSpec, Sampling, make_spec
from decodescope_app.gui.grammar_editor import GrammarEditor
from decodescope_app.gui.text_editor import TextEditor
from decodescope_app.gui.widgets import explained, label, link_button
from decodescope_assets import EXAMPLES

_EXAMPLES = {
    "A recipe (JSON Schema)": "recipe.yaml",
    "A shopping list (GBNF)": "shopping_list.yaml",
    "A query (Lark)": "query.yaml",
    "A date (regex)": "date.yaml",
}
# Typed as text: a spin box would silently round or clamp what the user meant.
_NUMBERS = {
    "temperature": ("Temperature", "Divides the logits. 0 is greedy."),
    "top_k": ("Top-k", "Keeps the k likeliest tokens. 0 is off."),
    "top_p": ("Top-p", "Keeps the likeliest tokens that together reach p. 1 is off."),
    "min_p": ("Min-p", "Keeps tokens at least p times as likely as the likeliest. 0 is off."),
    "repetition_penalty": ("Repetition", "Penalises tokens of the prompt and output. 1 is off."),
    "seed": ("Seed", "The same seed and settings repeat a run."),
    "max_tokens": ("Token limit", "The most tokens to generate."),
}


class SetupForm(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.model = QLineEdit(placeholderText="Hub id, folder or .gguf file")
        self.revision = explained(
            QLineEdit(placeholderText="latest"), "A hub model's branch, tag or commit."
        )
        self.device = explained(QComboBox(editable=True), "auto is CUDA, else MPS, else the CPU.")
        self.device.addItems(["auto", "cuda", "mps", "cpu"])
        self.dtype = explained(QComboBox(), "auto is the checkpoint's.")
        self.dtype.addItems(get_args(Dtype))
        self.trust = explained(
            QCheckBox("Run the model's own code"),
            "Python code that ships with a model runs with your rights.",
        )
        self.system = TextEditor("System message (optional)")
        self.system.setFixedHeight(28)
        self.prompt = TextEditor("The user's message")
        self.raw = explained(QCheckBox("Raw text"), "Skip the chat template.")
        self.grammar = GrammarEditor()
        self.numbers = {name: explained(QLineEdit(), hint) for name, (_, hint) in _NUMBERS.items()}
        self.stop = explained(
            QLineEdit(placeholderText='"END"'),
            r'Strings that end the output, each in double quotes as in JSON: "\n\n", "END"',
        )
        self._lay_out()
        self.model.textChanged.connect(self._forget_the_last_model)
        self._load_example("recipe.yaml")

    def spec(self) -> RunSpec:
        numbers = {name: field.text().strip() for name, field in self.numbers.items()}
        return make_spec(
            {
                "model": self.model.text().strip(),
                "revision": self.revision.text().strip() or None,
                "device": self.device.currentText().strip(),
                "dtype": self.dtype.currentText(),
                "trust_remote_code": self.trust.isChecked(),
                "system": self.system.value(),
                "prompt": self.prompt.value(),
                "raw": self.raw.isChecked(),
                "max_tokens": numbers["max_tokens"],
                "stop": self._stop_strings(),
                "sampling": {
                    name: numbers[name] for name in Sampling.model_fields if numbers[name]
                },
                "grammar": self.grammar.settings(),
            }
        )

    def fill(self, spec: RunSpec) -> None:
        self.model.setText(spec.model)
        self.revision.setText(spec.revision or "")
        self.trust.setChecked(spec.trust_remote_code)
        self.device.setCurrentText(spec.device)
        self.dtype.setCurrentText(spec.dtype)
        self.system.set_value(spec.system)
        self.prompt.set_value(spec.prompt)
        self.raw.setChecked(spec.raw)
        self.grammar.fill(spec.grammar)
        values = spec.sampling.model_dump() | {"max_tokens": spec.max_tokens}
        for name, field in self.numbers.items():
            field.setText(str(values[name]).removesuffix(".0"))
        self.stop.setText(json.dumps(spec.stop, ensure_ascii=False)[1:-1])
        for field in (self.model, self.revision, self.stop):
            field.setCursorPosition(0)

    def _stop_strings(self) -> Any:
        try:
            return json.loads(f"[{self.stop.text()}]")
        except ValueError as error:
            raise DecodescopeError(
                r'Put each stop string in double quotes, with commas between: "\n\n", "END"'
            ) from error

    def _forget_the_last_model(self) -> None:
        self.revision.clear()
        self.trust.setChecked(False)

    def _load_example(self, name: str) -> None:
        """An example leaves the user's choice of model as it is."""
        chosen = {
            "model": self.model.text().strip(),
            "revision": self.revision.text().strip(),
            "dtype": self.dtype.currentText(),
            "trust_remote_code": self.trust.isChecked(),
        }
        device = self.device.currentText()
        self.fill(
            make_spec(read_run_file(EXAMPLES / name) | {k: v for k, v in chosen.items() if v})
        )
        self.device.setCurrentText(device)

    def _choose_folder(self) -> None:
        if name := QFileDialog.getExistingDirectory(self, "Choose a model folder"):
            self.model.setText(str(Path(name)))

    def _choose_gguf(self) -> None:
        if name := QFileDialog.getOpenFileName(self, "Choose a model", "", "GGUF (*.gguf)")[0]:
            self.model.setText(str(Path(name)))

    def _lay_out(self) -> None:
        browse = link_button("Open…", browse_menu := QMenu(self))
        browse_menu.addAction("A model folder…").triggered.connect(self._choose_folder)
        browse_menu.addAction("A GGUF file…").triggered.connect(self._choose_gguf)
        examples = link_button("Examples ▾", examples_menu := QMenu(self))
        for title, name in _EXAMPLES.items():
            action = examples_menu.addAction(title)
            action.triggered.connect(lambda _=False, it=name: self._load_example(it))
        numbers = {_NUMBERS[name][0]: field for name, field in self.numbers.items()}

        layout = QVBoxLayout(self)
        layout.setContentsMargins(8, 6, 4, 4)
        layout.setSpacing(4)
        layout.addLayout(_heading("Model", browse))
        layout.addWidget(self.model)
        layout.addLayout(
            _fields({"Device": self.device, "Dtype": self.dtype, "Revision": self.revision})
        )
        layout.addWidget(self.trust)
        layout.addSpacing(4)
        layout.addLayout(_heading("Prompt", examples, self.raw))
        layout.addWidget(self.system)
        layout.addWidget(self.prompt, 2)
        layout.addSpacing(4)
        layout.addWidget(self.grammar, 5)
        layout.addSpacing(4)
        layout.addWidget(label("Sampling", "title"))
        layout.addLayout(_fields(numbers | {"Stop strings": self.stop}))


def _heading(title: str, *controls: QWidget) -> QHBoxLayout:
    row = QHBoxLayout()
    row.addWidget(label(title, "title"), 1)
    for control in controls:
        row.addWidget(control)
    return row


def _fields(fields: dict[str, QWidget]) -> QGridLayout:
    """Up to four in a row, each under its name."""
    grid = QGridLayout()
    grid.setVerticalSpacing(1)
    for index, (title, field) in enumerate(fields.items()):
        row, column = divmod(index, 4)
        grid.addWidget(label(title, "muted"), 2 * row, column)
        field.setAccessibleName(title)
        grid.addWidget(field, 2 * row + 1, column)
        grid.setColumnStretch(column, 1)
    return grid
