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
from decodescope.samplers import ORDERS, OURS, SAMPLERS, is_file
from decodescope.spec import Detail, Dtype, RunSpec, RuntimeName, Sampling, make_spec
from decodescope_app.gui.grammar_editor import GrammarEditor
from decodescope_app.gui.prompt_editor import PromptEditor
from decodescope_app.gui.widgets import explained, heading, label, link_button
from decodescope_assets import EXAMPLES

_EXAMPLES = {
    "a recipe (JSON Schema)": "recipe.yaml",
    "a shopping list (GBNF)": "shopping_list.yaml",
    "a query (Lark)": "query.yaml",
    "a date (regex)": "date.yaml",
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
    "batch_size": ("Batch size", "Requests decoded at once. A single prompt is copied to fill it."),
    "threads": ("Threads", "CPU threads for torch."),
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
            QCheckBox("Run its own code"),
            "Python code that ships with a model runs with your rights.",
        )
        self.random_weights = explained(
            QCheckBox("Random weights"), "Time the model's shape from its config, with no download."
        )
        self.runtime = explained(
            QComboBox(),
            "auto: CUDA graphs on a GPU, and a static cache for a batch. "
            "compiled: also torch.compile. "
            "static: no graphs. eager: the model's own cache, one request at a time.",
        )
        self.runtime.addItems(get_args(RuntimeName))
        self.detail = explained(QComboBox(), "timing leaves out the distribution probe.")
        self.detail.addItems(get_args(Detail))
        self.sampler = explained(QComboBox(editable=True), "A sampler's name, or FILE.py:FUNCTION.")
        self.sampler.addItems(list(SAMPLERS))
        self.order = explained(
            QComboBox(editable=True),
            "The order of stages for our sampler, or that a file follows: a preset, or a list.",
        )
        self.order.addItems(["", *ORDERS])
        self.keep_logits = explained(
            QLineEdit(placeholderText="5, 17"),
            "Places in the output whose full logits are kept, beside 0, 4, 16 and 64.",
        )
        self.prompt = PromptEditor()
        self.grammar = GrammarEditor()
        self.numbers = {name: explained(QLineEdit(), hint) for name, (_, hint) in _NUMBERS.items()}
        self.stop = explained(
            QLineEdit(placeholderText='"END"'),
            r'Strings that end the output, each in double quotes as in JSON: "\n\n", "END"',
        )
        self._lay_out()
        self.model.textChanged.connect(self._forget_the_last_model)
        self.numbers["threads"].setPlaceholderText("auto")
        self.fill(_example("recipe.yaml"))

    def spec(self) -> RunSpec:
        numbers = {name: field.text().strip() for name, field in self.numbers.items()}
        return make_spec(
            {
                "model": self.model.text().strip(),
                "revision": self.revision.text().strip() or None,
                "device": self.device.currentText().strip(),
                "dtype": self.dtype.currentText(),
                "trust_remote_code": self.trust.isChecked(),
                "random_weights": self.random_weights.isChecked(),
                "runtime": self.runtime.currentText(),
                "detail": self.detail.currentText(),
                "threads": numbers["threads"] or None,
                "batch_size": numbers["batch_size"],
                **self.prompt.settings(),
                "keep_logits": self.keep_logits.text().replace(",", " ").split(),
                "max_tokens": numbers["max_tokens"],
                "stop": self._stop_strings(),
                "sampling": {
                    name: numbers[name] for name in Sampling.model_fields if numbers.get(name)
                }
                | {
                    "sampler": self.sampler.currentText().strip(),
                    "order": self.order.currentText().strip() or None,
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
        self.random_weights.setChecked(spec.random_weights)
        self.runtime.setCurrentText(spec.runtime)
        self.detail.setCurrentText(spec.detail)
        for name in ("threads", "batch_size"):
            self.numbers[name].setText(str(getattr(spec, name) or ""))
        # A file is code, and runs only if the user has typed its name.
        if not is_file(spec.sampling.sampler):
            self.sampler.setCurrentText(spec.sampling.sampler)
        elif spec.sampling.sampler != self.sampler.currentText():
            self.sampler.setCurrentText(OURS)
        self.order.setCurrentText(spec.sampling.order or "")
        self.keep_logits.setText(", ".join(map(str, spec.keep_logits)))
        self._fill_task(spec)
        for field in (self.model, self.revision):
            field.setCursorPosition(0)

    def _fill_task(self, spec: RunSpec) -> None:
        """What is asked of the model, apart from which model it is and how it runs."""
        self.prompt.fill(spec)
        self.grammar.fill(spec.grammar)
        for name, value in (
            spec.sampling.model_dump(include=set(_NUMBERS)) | {"max_tokens": spec.max_tokens}
        ).items():
            self.numbers[name].setText(str(value).removesuffix(".0"))
        self.stop.setText(json.dumps(spec.stop, ensure_ascii=False)[1:-1])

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
        self.prompt.menu.addSeparator()
        for title, name in _EXAMPLES.items():
            action = self.prompt.menu.addAction(f"Example: {title}")
            action.triggered.connect(lambda _=False, it=name: self._fill_task(_example(it)))
        numbers: dict[str, QWidget] = {_NUMBERS[name][0]: it for name, it in self.numbers.items()}
        running = {title: numbers.pop(title) for title in ("Batch size", "Threads")}
        running |= {"Runtime": self.runtime, "Record": self.detail}
        switches = QHBoxLayout()
        switches.addWidget(self.trust)
        switches.addWidget(self.random_weights)

        layout = QVBoxLayout(self)
        layout.setContentsMargins(8, 6, 4, 4)
        layout.setSpacing(4)
        layout.addLayout(heading("Model", browse))
        layout.addWidget(self.model)
        layout.addLayout(
            _fields({"Device": self.device, "Dtype": self.dtype, "Revision": self.revision})
        )
        layout.addLayout(switches)
        layout.addSpacing(4)
        layout.addWidget(self.prompt, 3)
        layout.addSpacing(4)
        layout.addWidget(self.grammar, 6)
        layout.addSpacing(4)
        layout.addWidget(label("Decoding", "title"))
        layout.addLayout(_fields(numbers | {"Stop strings": self.stop} | running))
        samplers = _fields(
            {"Sampler": self.sampler, "Order": self.order, "Keep logits": self.keep_logits}
        )
        for column, share in enumerate((6, 5, 3)):
            samplers.setColumnStretch(column, share)
        layout.addLayout(samplers)


def _example(name: str) -> RunSpec:
    return make_spec(read_run_file(EXAMPLES / name))


def _fields(fields: dict[str, QWidget]) -> QGridLayout:
    """Up to four in a row, each under its name."""
    grid = QGridLayout()
    grid.setVerticalSpacing(1)
    for index, (title, field) in enumerate(fields.items()):
        row, column = divmod(index, 4)
        grid.addWidget(label(title, "muted"), 2 * row, column)
        field.setAccessibleName(title)
        field.setMinimumWidth(50)
        grid.addWidget(field, 2 * row + 1, column)
        grid.setColumnStretch(column, 1)
    return grid
