"""The form that describes a run."""

import json
from pathlib import Path
from typing import Any

from PySide6.QtCore import Signal
from PySide6.QtWidgets import (
    QCheckBox,
    QFileDialog,
    QHBoxLayout,
    QLineEdit,
    QMenu,
    QVBoxLayout,
    QWidget,
)

from decodescope.backends.local.location import Location
from decodescope.errors import DecodescopeError
from decodescope.sampling.samplers import OURS, is_sampler_file
from decodescope.spec.run_file import read_run_file
from decodescope.spec.run_spec import RunSpec, Speculation, make_spec
from decodescope_app.gui.form import form_fields
from decodescope_app.gui.form.fields import Fields, Section, nested
from decodescope_app.gui.form.grammar_editor import GrammarEditor
from decodescope_app.gui.form.limit_fields import LimitFields
from decodescope_app.gui.form.prompt_editor import PromptEditor
from decodescope_app.gui.widgets.basic import heading, label, link_button, with_tooltip
from decodescope_assets import EXAMPLES

_EXAMPLES = {
    "a recipe (JSON Schema)": "recipe.yaml",
    "a shopping list (GBNF)": "shopping_list.yaml",
    "a query (Lark)": "query.yaml",
    "a date (regex)": "date.yaml",
    "any JSON, on a slow engine": "any_json.yaml",
    "a text to copy, for drafts": "copying.yaml",
    "a set of questions": "questions.yaml",
}


class SetupForm(QWidget):
    failed = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self.model = QLineEdit(placeholderText="Hub id, folder or .gguf file")
        self.loading = Fields(form_fields.MODEL, columns=3)
        self.trust = with_tooltip(
            QCheckBox("Run its own code"),
            "Python code that ships with a model runs with your rights.",
        )
        self.random_weights = with_tooltip(
            QCheckBox("Random weights"), "Time the model's shape from its config, with no download."
        )
        self.prompt = PromptEditor()
        self.grammar = GrammarEditor()
        self.decoding = Fields(form_fields.DECODING)
        self.requests = LimitFields(form_fields.REQUESTS)
        self.engine = Fields(form_fields.ENGINE)
        self.speculation = Fields(form_fields.SPECULATION)
        # What a run file or a session set that has no field here.
        self._more_speculation: Speculation | None = None
        self._sections = [
            Section("Speculation", self.speculation),
            Section("Requests and limits", self.requests),
            Section("Sampler and runtime", self.engine),
        ]
        # No part of the spec, so that no session or run file can name a host.
        self.where = Section("Engine", Fields(form_fields.LOCATION))
        self.where.reveal_changes()
        self._lay_out()
        self.prompt.failed.connect(self.failed)
        self.grammar.failed.connect(self.failed)
        self.model.textChanged.connect(self._forget_the_last_model)
        self.fill(_example("recipe.yaml"))

    def spec(self) -> RunSpec:
        typed = self.loading.texts() | self.decoding.texts()
        for section in self._sections:
            typed |= section.fields.texts()
        typed |= {
            "model": self.model.text().strip(),
            "trust_remote_code": self.trust.isChecked(),
            "random_weights": self.random_weights.isChecked(),
            "keep_logits": typed.get("keep_logits", "").replace(",", " ").split(),
            "stop": _stop_strings(typed.get("stop", "")),
            "grammar": self.grammar.settings(),
        }
        settings = nested((typed | self.prompt.settings()).items())
        drafting, more = settings.pop("speculation"), self._more_speculation
        if more and more.draft == drafting.get("draft"):
            shown = {name.partition(".")[2] for name in self.speculation.inputs}
            drafting |= more.model_dump(exclude=shown)
        return make_spec(settings | {"speculation": drafting if "draft" in drafting else None})

    def location(self) -> Location:
        return Location(**self.where.fields.texts())

    def reveal_sampler(self) -> QWidget:
        """Unfolds its field, and returns it."""
        next(it for it in self._sections if it.fields is self.engine).button.setChecked(True)
        return self.engine.inputs["sampling.sampler"]

    def set_location(self, location: Location) -> None:
        for name, value in location._asdict().items():
            self.where.fields.set_text(name, value)
        self.where.reveal_changes()

    def load(self, path: Path) -> None:
        """A run file. One with no prompt, such as TensorRT-LLM's, changes only what it names."""
        try:
            settings = read_run_file(path)
            if not {"prompt", "prompts", "prefix", "suffix"} & set(settings):
                kept = {"trust_remote_code", "revision"} if "model" in settings else set()
                settings = self.spec().model_dump(exclude=kept) | settings
            self.fill(make_spec(settings))
        except DecodescopeError as error:
            self.failed.emit(str(error))

    def fill(self, spec: RunSpec) -> None:
        self.model.setText(spec.model)
        self.model.setCursorPosition(0)
        self.loading.fill(spec)
        self.trust.setChecked(spec.trust_remote_code)
        self.random_weights.setChecked(spec.random_weights)
        # A file is code, and runs only if the user has typed its name.
        sampler = spec.sampling.sampler
        if is_sampler_file(sampler) and sampler != self.engine.text("sampling.sampler"):
            sampler = OURS
        places = ", ".join(map(str, spec.keep_logits))
        self.engine.fill(spec, {"sampling.sampler": sampler, "keep_logits": places})
        self.speculation.fill(spec)
        self._more_speculation = spec.speculation
        self._fill_task(spec)

    def _fill_task(self, spec: RunSpec) -> None:
        """What is asked of the model, apart from which model it is and how it runs."""
        self.prompt.fill(spec)
        self.grammar.fill(spec.grammar)
        self.decoding.fill(spec, {"stop": json.dumps(spec.stop, ensure_ascii=False)[1:-1]})
        is_default = spec.batch_size == (spec.concurrency or 1)
        self.requests.fill(spec, {"batch_size": None} if is_default else {})
        for section in self._sections:
            section.reveal_changes()

    def _use_example(self, spec: RunSpec) -> None:
        if spec.speculation:
            self.speculation.fill(spec)
        self._fill_task(spec)

    def _forget_the_last_model(self) -> None:
        self.loading.set_text("revision", None)
        self.trust.setChecked(False)

    def _choose_folder(self) -> None:
        if name := QFileDialog.getExistingDirectory(self, "Choose a model folder"):
            self.model.setText(str(Path(name)))

    def _choose_run_file(self) -> None:
        kinds = "Run files (*.yaml *.yml *.json)"
        if name := QFileDialog.getOpenFileName(self, "Open a run file", "", kinds)[0]:
            self.load(Path(name))

    def _choose_gguf(self) -> None:
        if name := QFileDialog.getOpenFileName(self, "Choose a model", "", "GGUF (*.gguf)")[0]:
            self.model.setText(str(Path(name)))

    def _lay_out(self) -> None:
        browse = link_button("Open…", browse_menu := QMenu(self))
        browse_menu.addAction("A model folder…").triggered.connect(self._choose_folder)
        browse_menu.addAction("A GGUF file…").triggered.connect(self._choose_gguf)
        self.prompt.menu.addAction("A run file…").triggered.connect(self._choose_run_file)
        self.prompt.menu.addSeparator()
        for title, name in _EXAMPLES.items():
            action = self.prompt.menu.addAction(f"Example: {title}")
            action.triggered.connect(lambda _=False, it=name: self._use_example(_example(it)))
        switches = QHBoxLayout()
        switches.addWidget(self.trust)
        switches.addWidget(self.random_weights)

        layout = QVBoxLayout(self)
        layout.setContentsMargins(8, 6, 4, 4)
        layout.setSpacing(4)
        layout.addLayout(heading("Model", browse))
        layout.addWidget(self.model)
        layout.addWidget(self.loading)
        layout.addLayout(switches)
        layout.addWidget(self.prompt, 4)
        layout.addWidget(self.grammar, 6)
        layout.addWidget(label("Decoding", "title"))
        for widget in (self.decoding, *self._sections, self.where):
            layout.addWidget(widget)


def _example(name: str) -> RunSpec:
    return make_spec(read_run_file(EXAMPLES / name))


def _stop_strings(text: str) -> Any:
    try:
        return json.loads(f"[{text}]")
    except ValueError as error:
        raise DecodescopeError(
            r'Put each stop string in double quotes, with commas between: "\n\n", "END"'
        ) from error
