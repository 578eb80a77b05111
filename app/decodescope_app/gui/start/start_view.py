"""The first thing that the window asks, what to profile, and the settings that follow."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

from PySide6.QtCore import QObject, Qt, Signal
from PySide6.QtWidgets import QFrame, QHBoxLayout, QLineEdit, QPushButton, QVBoxLayout, QWidget

from decodescope.spec.groups.model import DEFAULT_MODEL
from decodescope.spec.resolving import make_spec
from decodescope_app.gui.form.examples import FIRST_EXAMPLE, read_example
from decodescope_app.gui.form.installed_models import InstalledModels, usual_settings
from decodescope_app.gui.form.setup_form import SetupForm
from decodescope_app.gui.form.target import TARGETS, Target, ask_for_model
from decodescope_app.gui.start.recording import RecordingCard
from decodescope_app.gui.widgets.basic import (
    label,
    link_button,
    row_of,
    with_tooltip,
)

_MAX_WIDTH = 1280
_NO_TORCH = (
    "torch is not installed here, so the example, a model and a GGUF need a remote engine. A "
    "server needs nothing more."
)
_PROMPT = "Give me a recipe for tomato soup."


class Choice(NamedTuple):
    target: Target
    name: str
    wants_capacity: bool = False


class StartView(QWidget):
    example_chosen = Signal()
    chosen = Signal(Choice)

    def __init__(self) -> None:
        super().__init__()
        self.names = {target: QLineEdit() for target in TARGETS}
        self.names["model"].setText(DEFAULT_MODEL)
        self.names["model"].setCursorPosition(0)
        self.example = _button("Run the example", self.example_chosen.emit)
        self.go_on = {
            "model": _button("Continue", lambda: self._choose("model")),
            "gguf": _button("Continue", lambda: self._choose("gguf")),
            "server": _button("Profile it", lambda: self._choose("server")),
        }
        self.capacity = _button("Find its capacity", lambda: self._choose("server", True))
        self._has_torch = bool(find_spec("torch"))
        self.suggested = self.example if self._has_torch else self.go_on["server"]
        self.suggested.setObjectName("primary")
        self.recording = RecordingCard()
        self.open = link_button("Open a saved session…")
        self.skip = link_button("Go to Settings and Sessions")
        self._lay_out()

    def _choose(self, target: Target, wants_capacity: bool = False) -> None:
        self.chosen.emit(Choice(target, self.names[target].text().strip(), wants_capacity))

    def _browse(self, target: Target) -> None:
        if name := ask_for_model(self, target):
            self.names[target].setText(name)

    def _field(self, target: Target) -> list[QWidget]:
        wording, field = TARGETS[target], self.names[target]
        with_tooltip(field, wording.explanation).setPlaceholderText(f"such as {wording.example}")
        field.setAccessibleName(wording.field)
        field.returnPressed.connect(lambda: self._choose(target))
        title = label(wording.field, "muted")
        if target == "server":
            return [title, field]
        (browse := link_button("Browse…")).clicked.connect(lambda: self._browse(target))
        if target == "model":
            return [row_of(title, None, browse), field]
        (installed := InstalledModels(self)).chosen.connect(field.setText)
        return [row_of(title, None, installed.button, browse), field]

    def _cards(self) -> list[QFrame]:
        note = "The first run downloads a 269 MB model." if self._has_torch else _NO_TORCH
        return [
            _card(
                "The example",
                "A small model writes a recipe under a JSON Schema. It is the quickest way to see "
                "what decodescope shows.",
                [label(note, "muted", wrap=True)],
                [self.example],
            ),
            _card(
                "A model",
                "Runs a transformers model on this computer. See where each token's time goes, "
                "and what a schema or a sampler does to the output.",
                self._field("model"),
                [self.go_on["model"]],
            ),
            _card(
                "A GGUF file",
                "Runs it in llama.cpp, with llama.cpp's sampler and grammar engine. See how much "
                "a grammar slows it down, and which rule is to blame.",
                self._field("gguf"),
                [self.go_on["gguf"]],
            ),
            _card(
                "A server",
                "Sends requests to your llama-server, Ollama, vLLM, SGLang or trtllm-serve. "
                "Measure its latency, or find how much load it can take.",
                self._field("server"),
                [self.go_on["server"], self.capacity],
            ),
        ]

    def _lay_out(self) -> None:
        cards = QHBoxLayout()
        cards.setSpacing(12)
        for card in self._cards():
            cards.addWidget(card, 1)
        drop = label("You can also drop a session, a model, a grammar or prompts here.", "muted")
        page = QWidget(maximumWidth=_MAX_WIDTH)
        column = QVBoxLayout(page)
        column.setSpacing(6)
        column.addStretch(2)
        column.addWidget(label("decodescope, a profiler for LLM decoding", "tagline"))
        column.addWidget(label("What do you want to profile?", "question"))
        column.addSpacing(14)
        column.addLayout(cards)
        column.addSpacing(6)
        column.addWidget(self.recording)
        column.addSpacing(8)
        column.addWidget(row_of(self.open, self.skip, None, drop))
        column.addStretch(3)
        row = QHBoxLayout(self)
        row.addStretch()
        row.addWidget(page, 1)
        row.addStretch()


def _button(text: str, react: Callable[[], None]) -> QPushButton:
    button = QPushButton(text, autoDefault=True)
    button.setObjectName("secondary")
    button.clicked.connect(lambda: react())
    return button


def _card(title: str, purpose: str, fields: list[QWidget], buttons: list[QPushButton]) -> QFrame:
    card = QFrame()
    card.setMinimumHeight(230)
    card.setObjectName("stage")
    column = QVBoxLayout(card)
    column.setContentsMargins(16, 14, 16, 16)
    column.setSpacing(3)
    column.addWidget(label(title, "figure"))
    column.addSpacing(4)
    column.addWidget(label(purpose, wrap=True), 1, Qt.AlignmentFlag.AlignTop)
    for widget in fields:
        column.addWidget(widget)
    column.addSpacing(8)
    column.addWidget(row_of(*buttons, None))
    return card


class Chooser(QObject):
    # With whether the user wants a server's capacity.
    applied = Signal(bool)
    run_wanted = Signal()

    def __init__(self, view: StartView, form: SetupForm) -> None:
        super().__init__(view)
        self._view, self._form = view, form
        view.example_chosen.connect(lambda: self._ask_then_apply(None))
        view.chosen.connect(self._ask_then_apply)

    def _ask_then_apply(self, choice: Choice | None) -> None:
        self._form.unless_edits_are_kept(lambda: self._apply(choice), self._view)

    def _apply(self, choice: Choice | None) -> None:
        """None stands for the example, which runs at once."""
        if choice:
            _fill_for(self._form, choice)
        else:
            self._form.fill(read_example(FIRST_EXAMPLE))
        self._form.mark_unedited()
        self.applied.emit(bool(choice and choice.wants_capacity))
        if not choice:
            self.run_wanted.emit()


def _fill_for(form: SetupForm, choice: Choice) -> None:
    """With no grammar, so that none is measured that the user did not choose."""
    usual = usual_settings(choice.name) if choice.target == "gguf" else {}
    form.picker.choose(choice.target, choice.name)
    form.fill_settings(make_spec({"prompt": _PROMPT} | usual))
    if choice.target == "gguf":
        # What a grammar costs depends most on whether it runs like llama.cpp or like Ollama.
        form.sections[form.loading].unfold()
    if choice.target == "server":
        # The user has typed it, even if a session named it first.
        form.server.is_unconfirmed = False
    if choice.wants_capacity:
        form.prompt.kind.choose("set")
        form.sections[form.requests].unfold()
