"""The form that describes a run."""

from collections.abc import Callable

from pydantic.fields import FieldInfo
from PySide6.QtCore import Signal
from PySide6.QtWidgets import QFrame, QMenu, QSizePolicy, QVBoxLayout, QWidget

from decodescope.backends.local.location import Location
from decodescope.errors import DecodescopeError
from decodescope.sampling.samplers import OURS, is_sampler_file
from decodescope.session.info import RunInfo
from decodescope.spec.declaration import LOCAL_BACKEND, SERVER_BACKEND, Changes, Setting
from decodescope.spec.groups.model import LLAMA_CPP
from decodescope.spec.own_settings import AUTO_KEYS, SEED_KEY
from decodescope.spec.pasted.reading import KINDS
from decodescope.spec.resolving import make_spec
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import SETTINGS, Declared, nested, value_of, with_values
from decodescope.spec.trust import Trust
from decodescope_app.gui.form.examples import EXAMPLE_TITLES, FIRST_EXAMPLE, read_example
from decodescope_app.gui.form.fields import Fields, declared_in
from decodescope_app.gui.form.grammar_editor import GrammarEditor
from decodescope_app.gui.form.installed_models import usual_settings
from decodescope_app.gui.form.limit_fields import LimitFields
from decodescope_app.gui.form.prompt_editor import PromptEditor
from decodescope_app.gui.form.section import Section
from decodescope_app.gui.form.target import TARGETS, TargetPicker
from decodescope_app.gui.widgets.basic import (
    WheelGuard,
    heading,
    link_button,
    plain_question,
    with_tooltip,
)

# No part of the spec, so that no session or run file can name a host.
_LOCATION = {
    "ssh": Setting(
        "ssh host",
        "Runs the model on this host. Type what you would type after ssh. It must log in without "
        "a password.",
        width=2,
        unset="this computer",
    ),
    "python": Setting(
        "Python",
        "The Python that runs the model. It needs torch and this version of decodescope.",
        width=2,
        unset="this one, or python3",
    ),
}
# Unless it is told otherwise, a server gets one request at a time.
_SERVER_HINTS = {"concurrency": "auto", "rate": "none"}
_DECIDED_BY_A_RUN = (*AUTO_KEYS, "grammar.strategy")
_OF_LLAMA_CPP = ("gpu_layers", "flash_attention", "kv_cache_type")
_OF_TRANSFORMERS = ("dtype", "random_weights", "trust_remote_code")
_OF_RELAXED = tuple(
    f"speculation.{name}"
    for name in ("relaxed_topk", "relaxed_delta", "thinking_start", "thinking_end")
)


class SetupForm(QWidget):
    failed = Signal(str)
    # What the user must be told of the settings that were pasted.
    pasted = Signal(list)

    def __init__(self) -> None:
        super().__init__()
        self.picker = TargetPicker()
        self.model, self.server = self.picker.name, self.picker.server
        self.paste = with_tooltip(
            link_button("Paste settings…"), f"Fill in the settings from {KINDS}."
        )
        self.loading = Fields(declared_in("model"))
        self.prompt = PromptEditor()
        self.grammar = GrammarEditor()
        self.decoding = Fields(declared_in("decoding"))
        self.recommended = with_tooltip(
            link_button("Use recommended"),
            "Fill in the sampler settings that the model recommends, or the server's defaults.",
        )
        self.stages = Fields(declared_in("stages"))
        self.speculation = Fields(declared_in("speculation"))
        self.requests = LimitFields(declared_in("limits", "requests"))
        self.runtime = Fields(declared_in("runtime"))
        text = FieldInfo.from_annotation(str)
        self._location = Fields([Declared(key, each, text) for key, each in _LOCATION.items()])
        self.sections = {
            fields: Section(title, fields)
            for fields, title in (
                (self.loading, "Device and model options"),
                (self.stages, "Penalties, DRY, XTC and Mirostat"),
                (self.requests, "Latency limits and arrivals"),
                (self.speculation, "Speculative decoding"),
                (self.runtime, "Sampler and runtime"),
                (self._location, "Remote engine"),
            )
        }
        # The keys of TensorRT-LLM that a file held, for the session to name.
        self._ignored: Changes = {}
        # A pasted request's own fields. Each is sent for as long as its setting is not changed.
        self._as_pasted: Changes = {}
        # What the choice of a GGUF last filled in.
        self.usual: Changes = {}
        # What each "auto" stood for in the last run of this model.
        self._resolved: dict[str, object] = {}
        self._lay_out()
        WheelGuard(self)
        self._connect()
        self._forget_the_last_drafter()
        self.fill(read_example(FIRST_EXAMPLE))
        self.mark_unedited()

    @property
    def is_edited(self) -> bool:
        """Whether it holds anything that no session has, and that filling it would lose."""
        return self.contents() != self._unedited

    def contents(self) -> object:
        """To be compared with its contents at another time. They need not make a valid spec."""
        groups = (fields for fields in self.findChildren(Fields) if fields is not self._location)
        return (
            (self.picker.target, self.model.text(), self.server.model.currentText()),
            (self.prompt.contents(), self.grammar.format.currentData(), self.grammar.text.value()),
            [fields.texts() for fields in groups],
        )

    def mark_unedited(self, contents: object = None) -> None:
        """The present contents, or these earlier ones, can be had again from elsewhere."""
        self._unedited = contents or self.contents()

    def unless_edits_are_kept(self, replace: Callable[[], None], parent: QWidget) -> None:
        """If it has edits, the user is asked before they are replaced."""
        if not self.is_edited:
            replace()
            return
        text = "Settings has edits that no saved run holds. Replace them?"
        question = plain_question("Replace your edits", text, parent)
        question.accepted.connect(replace)
        question.open()

    def mark_edited(self) -> None:
        self._unedited = None

    def spec(self, needs_prompts: bool = True) -> RunSpec:
        """For work that sends no prompts of the user's, a file of them need not be chosen."""
        if self.server.is_in_use:
            name = self.server.model.currentText().strip()
            values: Changes = {"model": name} if name else {}
            values |= self._as_pasted
        elif name := self.model.text().strip():
            values = {"model": name} | self.speculation.values()
            values |= {key: names for key, names in self._ignored.items() if names}
        else:
            field = TARGETS[self.picker.target].field
            raise DecodescopeError(f"No model is chosen. Enter a {field} in Settings.")
        parts = (
            self.loading,
            self.grammar,
            self.decoding,
            self.stages,
            self.requests,
            self.runtime,
        )
        values |= self.prompt.values(needs_prompts)
        for part in parts:
            values |= part.values()
        return make_spec(nested(values))

    def trust(self) -> Trust:
        """The tick is for the models that are named in the form, and for no other."""
        models = [self.model.text().strip(), self.speculation.text("speculation.draft")]
        is_ticked = self.loading.values().get("trust_remote_code")
        return Trust([self.runtime.text("sampling.sampler")], models if is_ticked else ())

    def location(self) -> Location:
        return Location(**self._location.values())

    def set_location(self, location: Location) -> None:
        for name, value in location._asdict().items():
            self._location.set_value(name, value)

    def set_sampler(self, values: Changes) -> None:
        for key, value in values.items():
            self._fields_with(key).set_value(key, value)

    def _fields_with(self, key: str) -> Fields:
        return self.stages if key in self.stages.inputs else self.decoding

    def show_what_auto_was(self, info: RunInfo) -> None:
        self._resolved = {}
        if not self.is_edited and not info.server and info.spec.model == self.model.text():
            self._resolved = {key: value_of(info.spec, key) for key in _DECIDED_BY_A_RUN}
            self._resolved |= {"grammar.engine": info.grammar_engine, "dtype": info.model.dtype}
            self._resolved["threads"] = info.hardware and info.hardware.cpu_threads
        self._show_auto_values()

    def _forget_what_auto_was(self) -> None:
        self._resolved = {}
        self._show_auto_values()

    def _show_auto_values(self) -> None:
        """What each field stands for while it is on auto, where that is known."""
        ours = {key: SETTINGS[key].default for key in AUTO_KEYS}
        if self.server.is_in_use:
            values = ours | self.server.defaults | {SEED_KEY: None} if self.server.defaults else {}
        else:
            # Under a stack, the model's files have a say.
            values = {} if self.loading.text("like") else ours
        for fields in self.findChildren(Fields):
            fields.show_auto_values(values | self._resolved)

    def fill(self, spec: RunSpec) -> None:
        self.picker.use_model(spec.model)
        self.fill_settings(spec)

    def fill_for_server(self, spec: RunSpec, url: str, model: str, is_confirmed: bool) -> None:
        """Unless the user has this URL in the form already, they are asked before it is used."""
        self.picker.choose("server")
        if url != self.server.url:
            self.picker.choose("server", url)
            self.server.is_unconfirmed = not is_confirmed
        self.server.model.setCurrentText(model)
        self.fill_settings(spec)

    def fill_settings(self, spec: RunSpec) -> None:
        """All but the model or the server."""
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
        self._as_pasted = {"pasted_api": spec.pasted_api, "as_written": spec.as_written}

    def _use_example(self, name: str) -> None:
        if (spec := read_example(name)).speculation:
            self._fill_drafter(spec)
        self._fill_task(spec)

    def _show_what_applies(self) -> None:
        is_local = not self.server.is_in_use
        backend = LOCAL_BACKEND if is_local else SERVER_BACKEND
        runtime = self.runtime.text("runtime")
        on_llama_cpp = self.picker.target == "gguf" and runtime in ("auto", LLAMA_CPP)
        irrelevant: list[str] = [*(_OF_TRANSFORMERS if on_llama_cpp else _OF_LLAMA_CPP)]
        if self.model.text().lower().endswith(".gguf"):
            irrelevant.append("revision")
        if not self._has_drafter():
            irrelevant += self.speculation.inputs.keys() - {"speculation.draft"}
        elif self.speculation.text("speculation.relaxed") == "False":
            irrelevant += _OF_RELAXED
        for fields in (self.decoding, *self.sections):
            fields.show_for(backend, irrelevant)
        for key, hint in _SERVER_HINTS.items():
            self.requests.set_hint(key, SETTINGS[key].setting.unset if is_local else hint)
        self._show_auto_values()
        self.prompt.show_for(backend)
        self.grammar.show_for(backend)
        for fields in (self.loading, self.speculation, self._location):
            self.sections[fields].setVisible(is_local)

    def _has_drafter(self) -> bool:
        return self.speculation.text("speculation.draft").lower() not in ("", "none")

    def _forget_the_last_model(self) -> None:
        self.loading.set_value("revision", None)
        self.loading.set_value("trust_remote_code", False)

    def _forget_the_last_drafter(self) -> None:
        self._ignored = {}
        self.speculation.set_value("speculation.revision", None)
        self.loading.set_value("trust_remote_code", False)
        for key, widget in self.speculation.inputs.items():
            widget.setEnabled(self._has_drafter() or key == "speculation.draft")
        self._show_what_applies()

    def _use_usual_settings(self, model: str) -> None:
        """Only in fields that still hold their defaults, or what this put there."""
        usual = usual_settings(model)
        for key, value in usual.items():
            fields = self.loading if key in self.loading.inputs else self.decoding
            if not fields.is_changed(key) or fields.text(key) == str(self.usual.get(key)):
                fields.set_value(key, value)
        self.usual = usual

    def _connect(self) -> None:
        self.prompt.failed.connect(self.failed)
        self.grammar.failed.connect(self.failed)
        self.prompt.has_grammars.connect(self.grammar.allow_for_prompts)
        self.model.textChanged.connect(self._forget_the_last_model)
        self.picker.changed.connect(self._show_what_applies)
        self.picker.installed.chosen.connect(self._use_usual_settings)
        self.runtime.on_change("runtime", self._show_what_applies)
        self.loading.on_change("like", self._forget_what_auto_was)
        self.model.textChanged.connect(self._forget_what_auto_was)
        self.grammar.format.currentIndexChanged.connect(self._forget_what_auto_was)
        self.server.defaults_changed.connect(self._show_auto_values)
        self.speculation.on_change("speculation.draft", self._forget_the_last_drafter)
        self.speculation.on_change("speculation.relaxed", self._show_what_applies)

    def _lay_out(self) -> None:
        examples = QMenu(self)
        for name, title in EXAMPLE_TITLES.items():
            action = examples.addAction(title)
            action.triggered.connect(lambda _=False, own=name: self._use_example(own))
        layout = QVBoxLayout(self)
        layout.setContentsMargins(8, 4, 6, 4)
        layout.setSpacing(2)
        layout.addLayout(heading("Profile", link_button("Examples ▾", examples), self.paste))
        layout.addWidget(self.picker)
        model_options, *others = self.sections.values()
        layout.addWidget(model_options)
        for editor in (self.prompt, self.grammar):
            layout.addWidget(_rule())
            layout.addWidget(editor, 1)
        layout.addWidget(_rule())
        layout.addLayout(heading("Sampling", self.recommended))
        layout.addWidget(self.decoding)
        layout.addSpacing(3)
        for section in others:
            layout.addWidget(section)
        layout.addStretch()
        # They share the room that is left, and never ask for more than their least height.
        for box in (self.prompt.text, self.prompt.prefix, self.prompt.suffix, self.grammar.text):
            box.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Ignored)
        self.grammar.editor_shown.connect(
            lambda shown: layout.setStretchFactor(self.grammar, 3 if shown else 0)
        )


def _rule() -> QFrame:
    rule = QFrame()
    rule.setObjectName("rule")
    rule.setFixedHeight(7)
    return rule
