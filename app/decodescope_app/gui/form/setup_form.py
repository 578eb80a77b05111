"""The form that describes a run."""

from pathlib import Path

from pydantic.fields import FieldInfo
from PySide6.QtCore import Signal
from PySide6.QtWidgets import (
    QFileDialog,
    QLineEdit,
    QMenu,
    QVBoxLayout,
    QWidget,
)

from decodescope.backends.local.location import Location
from decodescope.errors import DecodescopeError
from decodescope.sampling.samplers import OURS, is_sampler_file
from decodescope.spec.declaration import LOCAL_BACKEND, SERVER_BACKEND, Changes, Setting
from decodescope.spec.model import MODEL_NAMES, is_url
from decodescope.spec.own_settings import SAMPLER_KEYS
from decodescope.spec.pasted.reading import KINDS, read_pasted_file
from decodescope.spec.pasted.setup import PROMPT_KEYS, PastedSetup
from decodescope.spec.resolving import changed, make_spec
from decodescope.spec.run_file import read_run_file
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import (
    SETTINGS,
    Declared,
    check_honoured,
    flattened,
    nested,
    with_values,
)
from decodescope.spec.trust import Trust
from decodescope_app.gui.form.fields import Fields, Section, declared_in
from decodescope_app.gui.form.grammar_editor import GrammarEditor
from decodescope_app.gui.form.limit_fields import LimitFields
from decodescope_app.gui.form.prompt_editor import PromptEditor
from decodescope_app.gui.form.server_fields import ServerFields
from decodescope_app.gui.widgets.basic import heading, link_button, with_tooltip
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


# No part of the spec, so that no session or run file can name a host.
_LOCATION = {
    "ssh": Setting(
        "Host",
        "What you would type after ssh. It must log in without a password.",
        width=2,
        unset="this computer",
    ),
    "python": Setting(
        "Python",
        "One that has this version of decodescope, and torch.",
        width=2,
        unset="this one, or python3",
    ),
}


class SetupForm(QWidget):
    failed = Signal(str)
    # What the user must be told of the settings that were pasted.
    pasted = Signal(list)

    def __init__(self) -> None:
        super().__init__()
        self.model = with_tooltip(
            QLineEdit(placeholderText="A model, or a server's URL"),
            f"{MODEL_NAMES} Or the URL of a running server, such as http://localhost:8080.",
        )
        self.paste = with_tooltip(link_button("Paste settings…"), f"Fill the form from {KINDS}.")
        self.server = ServerFields()
        self.loading = Fields(declared_in("model"))
        self.prompt = PromptEditor()
        self.grammar = GrammarEditor()
        self.decoding = Fields(declared_in("decoding"))
        self.recommended = with_tooltip(
            link_button("Recommended"),
            "Take the sampler settings that the model's files recommend, or the server's defaults.",
        )
        self.stages = Fields(declared_in("stages"), columns=3)
        self.speculation = Fields(declared_in("speculation"))
        self.requests = LimitFields(declared_in("requests", "limits"))
        self.runtime = Fields(declared_in("runtime"))
        self._sections = [
            Section("Speculation", self.speculation),
            Section("Penalties, DRY, XTC and more", self.stages),
            Section("Requests and limits", self.requests),
            Section("Sampler and runtime", self.runtime),
        ]
        # The keys of TensorRT-LLM that a file held, for the session to name.
        self._ignored: Changes = {}
        text = FieldInfo.from_annotation(str)
        self.where = Section(
            "Engine", Fields([Declared(key, setting, text) for key, setting in _LOCATION.items()])
        )
        self.where.reveal_changes()
        self._lay_out()
        self.prompt.failed.connect(self.failed)
        self.grammar.failed.connect(self.failed)
        self.prompt.has_grammars.connect(self.grammar.allow_for_prompts)
        self.model.textChanged.connect(self._forget_the_last_model)
        self.model.textChanged.connect(self._show_what_applies)
        self.loading.on_change("like", self._leave_the_sampler_to_the_stack)
        self.speculation.on_change("speculation.draft", self._forget_the_last_drafter)
        self._forget_the_last_drafter()
        self.fill(_example("recipe.yaml"))

    def spec(self) -> RunSpec:
        values: Changes = {"model": self.model.text().strip()}
        if self.server.is_in_use:
            values = {"model": name} if (name := self.server.model.currentText().strip()) else {}
        else:
            values |= self.speculation.values()
            values |= {key: names for key, names in self._ignored.items() if names}
        parts = (
            self.loading,
            self.prompt,
            self.grammar,
            self.decoding,
            self.stages,
            self.requests,
            self.runtime,
        )
        for part in parts:
            values |= part.values()
        return make_spec(nested(values))

    def trust(self) -> Trust:
        """The tick is for the models that are named in the form, and for no other."""
        models = [self.model.text().strip(), self.speculation.text("speculation.draft")]
        is_ticked = self.loading.values().get("trust_remote_code")
        return Trust([self.runtime.text("sampling.sampler")], models if is_ticked else ())

    def location(self) -> Location:
        return Location(**self.where.fields.values())

    def reveal_sampler(self) -> QWidget:
        """Unfolds its field, and returns it."""
        self._sections[-1].button.setChecked(True)
        return self.runtime.inputs["sampling.sampler"]

    def set_location(self, location: Location) -> None:
        for name, value in location._asdict().items():
            self.where.fields.set_value(name, value)
        self.where.reveal_changes()

    def load(self, path: Path) -> None:
        """A run file. One with no prompt, such as TensorRT-LLM's, changes only what it names."""
        try:
            if setup := read_pasted_file(path):
                self.take_pasted(setup)
                return
            settings = read_run_file(path)
            if PROMPT_KEYS & set(settings):
                spec = make_spec(settings)
            else:
                # One drafter's settings are not mixed with another's.
                drafter = (
                    {"speculation": None} if "draft" in (settings.get("speculation") or ()) else {}
                )
                spec = changed(self.spec(), drafter | flattened(settings))
            # The user has not yet seen the models that it names.
            spec = self.trust()._replace(models=()).applied_to(spec)
            if self.server.is_in_use:
                check_honoured(spec, SERVER_BACKEND)
                self._fill_settings(spec)
                if "model" in settings:
                    self.server.model.setCurrentText(spec.model)
            else:
                self.fill(spec)
        except DecodescopeError as error:
            self.failed.emit(str(error))

    def take_pasted(self, setup: PastedSetup) -> None:
        """The form keeps its model if the text has none, and likewise its prompt and grammar."""
        kept: Changes = {}
        if not PROMPT_KEYS & set(setup.settings):
            kept = self.prompt.values()
            if self.grammar.format.currentData() and "grammar.text" not in setup.settings:
                kept |= self.grammar.values()
            kept = {key: value for key, value in kept.items() if value or key in PROMPT_KEYS}
            kept = {key: value for key, value in kept.items() if key not in setup.settings}
        if self.server.is_in_use:
            spec, notes = setup.resolve(kept, SERVER_BACKEND)
            check_honoured(spec, SERVER_BACKEND)
            self._fill_settings(spec)
            if "model" in setup.settings:
                self.server.model.setCurrentText(spec.model)
        else:
            if "model" not in setup.settings and (model := self.model.text().strip()):
                kept["model"] = model
            own = self.loading.values()
            loading = ("device",) if "model" in setup.settings else ("device", "dtype", "revision")
            spec, notes = setup.resolve(kept | {key: own[key] for key in loading if key in own})
            self.fill(spec)
        if "grammar.text" in kept:
            notes.append("It has no prompt, so the form keeps its own, and its grammar.")
        self.pasted.emit(notes)

    def set_sampler(self, values: Changes) -> None:
        for key, value in values.items():
            (self.stages if key in self.stages.inputs else self.decoding).set_value(key, value)

    def fill(self, spec: RunSpec) -> None:
        self.model.setText(spec.model)
        self.model.setCursorPosition(0)
        self._fill_settings(spec)

    def fill_for_server(self, spec: RunSpec, url: str, model: str, is_confirmed: bool) -> None:
        """Unless the user has this URL in the form already, they are asked before it is used."""
        if url != self.server.url:
            self.model.setText(url)
            self.server.is_unconfirmed = not is_confirmed
        self.server.model.setCurrentText(model)
        self._fill_settings(spec)

    def _fill_settings(self, spec: RunSpec) -> None:
        # A file is code, and runs only if the user has typed its name.
        sampler = spec.sampling.sampler
        if is_sampler_file(sampler) and sampler not in self.trust().samplers:
            spec = with_values(spec, {"sampling.sampler": OURS})
        self._fill_drafter(spec)
        self.loading.fill(spec)
        self.runtime.fill(spec)
        self._fill_task(spec)

    def _fill_drafter(self, spec: RunSpec) -> None:
        self.speculation.fill(spec)
        of_the_block = spec.speculation.ignored if spec.speculation else ()
        self._ignored = {"ignored": spec.ignored, "speculation.ignored": of_the_block}

    def _fill_task(self, spec: RunSpec) -> None:
        """What is asked of the model, apart from which model it is and how it runs."""
        for part in (self.prompt, self.grammar, self.decoding, self.stages, self.requests):
            part.fill(spec)
        for section in self._sections:
            section.reveal_changes()

    def _use_example(self, spec: RunSpec) -> None:
        if spec.speculation:
            self._fill_drafter(spec)
        self._fill_task(spec)

    def _leave_the_sampler_to_the_stack(self) -> None:
        has_stack = bool(self.loading.text("like"))
        self.set_sampler(
            {key: None if has_stack else SETTINGS[key].default for key in SAMPLER_KEYS}
        )

    def _show_what_applies(self, text: str) -> None:
        self.server.set_url(text.strip() if is_url(text) else "")
        is_local = not self.server.is_in_use
        for fields in self.findChildren(Fields):
            fields.show_for(LOCAL_BACKEND if is_local else SERVER_BACKEND)
        for widget in (self._sections[0], self.where, self.prompt.preview, self.prompt.fim.button):
            widget.setVisible(is_local)

    def _forget_the_last_model(self) -> None:
        self.loading.set_value("revision", None)
        self.loading.set_value("trust_remote_code", False)

    def _forget_the_last_drafter(self) -> None:
        self._ignored = {}
        self.speculation.set_value("speculation.revision", None)
        self.loading.set_value("trust_remote_code", False)
        has_drafter = self.speculation.text("speculation.draft").lower() not in ("", "none")
        for key, widget in self.speculation.inputs.items():
            widget.setEnabled(has_drafter or key == "speculation.draft")

    def _choose_folder(self) -> None:
        if name := QFileDialog.getExistingDirectory(self, "Choose a model folder"):
            self.model.setText(str(Path(name)))

    def _choose_run_file(self) -> None:
        kinds = "Run files (*.yaml *.yml *.json);;Modelfiles, commands and all other files (*)"
        if name := QFileDialog.getOpenFileName(self, "Open a run file", "", kinds)[0]:
            self.load(Path(name))

    def _choose_gguf(self) -> None:
        if name := QFileDialog.getOpenFileName(
            self, "Choose a model", "", "GGUF (*.gguf);;All files (*)"
        )[0]:
            self.model.setText(str(Path(name)))

    def _lay_out(self) -> None:
        browse = link_button("Open…", browse_menu := QMenu(self))
        browse_menu.addAction("A model folder…").triggered.connect(self._choose_folder)
        browse_menu.addAction("A GGUF file…").triggered.connect(self._choose_gguf)
        self.prompt.menu.addAction("A run file…").triggered.connect(self._choose_run_file)
        self.prompt.menu.addSeparator()
        for title, name in _EXAMPLES.items():
            action = self.prompt.menu.addAction(f"Example: {title}")
            action.triggered.connect(lambda _=False, file=name: self._use_example(_example(file)))

        layout = QVBoxLayout(self)
        layout.setContentsMargins(8, 6, 4, 4)
        layout.setSpacing(4)
        layout.addLayout(heading("Model", self.paste, browse))
        layout.addWidget(self.model)
        layout.addWidget(self.server)
        layout.addWidget(self.loading)
        layout.addWidget(self.prompt, 4)
        layout.addWidget(self.grammar, 6)
        layout.addLayout(heading("Decoding", self.recommended))
        for widget in (self.decoding, *self._sections, self.where):
            layout.addWidget(widget)


def _example(name: str) -> RunSpec:
    return make_spec(read_run_file(EXAMPLES / name))
