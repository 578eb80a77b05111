"""The window's first page, which asks for the user's question, and the settings that follow."""

from importlib.util import find_spec
from typing import NamedTuple, cast

from PySide6.QtCore import QObject, Signal
from PySide6.QtWidgets import (
    QHBoxLayout,
    QLineEdit,
    QPushButton,
    QStackedWidget,
    QVBoxLayout,
    QWidget,
)

from decodescope.spec.groups.model import DEFAULT_MODEL
from decodescope.spec.resolving import make_spec
from decodescope_app.gui.form.examples import FIRST_EXAMPLE, read_example
from decodescope_app.gui.form.installed_models import InstalledModels, usual_settings
from decodescope_app.gui.form.setup_form import SetupForm
from decodescope_app.gui.form.target import TARGETS, Target, ask_for_model
from decodescope_app.gui.start.answer import Answer, answer_button
from decodescope_app.gui.start.recording import ProxyAnswer, VllmAnswer
from decodescope_app.gui.widgets.basic import (
    label,
    link_button,
    row_of,
    with_tooltip,
)

_MAX_WIDTH = 1100
_EXAMPLE = "What does decodescope show?"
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
    """Asks for the user's question, and shows beside it how that is answered."""

    example_chosen = Signal()
    chosen = Signal(Choice)

    def __init__(self) -> None:
        super().__init__()
        self.names = {target: QLineEdit() for target in TARGETS}
        self.names["model"].setText(DEFAULT_MODEL)
        self.names["model"].setCursorPosition(0)
        self.example = answer_button("Run the example", self.example_chosen.emit)
        self.go_on = {
            "model": answer_button("Continue", lambda: self._choose("model")),
            "gguf": answer_button("Continue", lambda: self._choose("gguf")),
            "server": answer_button("Profile it", lambda: self._choose("server")),
        }
        self.capacity = answer_button("Find its capacity", lambda: self._choose("server", True))
        self.flags = answer_button("Continue", lambda: None)
        self._has_torch = bool(find_spec("torch"))
        self.recording, self.vllm = ProxyAnswer(), VllmAnswer()
        self.answers = self._answers()
        self.questions = {text: QPushButton(text) for text in self.answers}
        self._pages = QStackedWidget()
        self.open = link_button("Open a saved session…")
        self.skip = link_button("Go to Settings and Sessions")
        self._lay_out()
        self.show_answer(self.answers[_EXAMPLE] if self._has_torch else self.recording)

    @property
    def suggested(self) -> QPushButton:
        return cast(Answer, self._pages.currentWidget()).button

    def show_answer(self, answer: Answer) -> None:
        self._pages.setCurrentWidget(answer)
        for text, button in self.questions.items():
            button.setChecked(self.answers[text] is answer)
        (answer.findChild(QLineEdit) or answer.button).setFocus()

    def _choose(self, target: Target, wants_capacity: bool = False) -> None:
        self.chosen.emit(Choice(target, self.names[target].text().strip(), wants_capacity))

    def _browse(self, target: Target) -> None:
        if name := ask_for_model(self, target):
            self.names[target].setText(name)

    def _field(self, target: Target) -> dict[str, QWidget]:
        wording, field = TARGETS[target], self.names[target]
        with_tooltip(field, wording.explanation).setPlaceholderText(f"such as {wording.example}")
        field.setAccessibleName(wording.field)
        field.returnPressed.connect(lambda: self._choose(target))
        if target == "server":
            return {wording.field: field}
        (browse := link_button("Browse…")).clicked.connect(lambda: self._browse(target))
        if target == "model":
            return {wording.field: row_of(field, browse)}
        (installed := InstalledModels(self)).chosen.connect(field.setText)
        return {wording.field: row_of(field, installed.button, browse)}

    def _answers(self) -> dict[str, Answer]:
        note = "The first run downloads a 269 MB model." if self._has_torch else _NO_TORCH
        return {
            "Why is my agent or chat slow?": self.recording,
            "Why does my vLLM pause, or slow down?": self.vllm,
            "How fast is my server, and how much can it take?": Answer().lay_out(
                "Send it requests",
                "decodescope sends prompts to your llama-server, Ollama, vLLM, SGLang or "
                "trtllm-serve. It measures their latency, or finds how much load it can take.",
                self._field("server"),
                [self.go_on["server"], self.capacity],
            ),
            "Which flags should my server have?": Answer().lay_out(
                "Try them, under load",
                "Is one slot better, or four? Next, give the command that starts your server and "
                "the values to try. decodescope starts each, sends it the same traffic, and says "
                "which to keep.",
                {},
                [self.flags],
            ),
            "Why are my structured outputs bad, or endless?": Answer().lay_out(
                "Run a model under your schema",
                "decodescope runs a transformers model on this computer. Next, give it a prompt "
                "and your JSON Schema or pydantic class. It shows what the schema and the sampler "
                "did to each token, and offers a fix.",
                self._field("model"),
                [self.go_on["model"]],
            ),
            "Why does my grammar slow a GGUF down?": Answer().lay_out(
                "Run it in llama.cpp",
                "decodescope runs the file with llama.cpp's own sampler and grammar engine. Next, "
                "give it a prompt and your GBNF. It shows what the grammar costs, and which rule "
                "is to blame.",
                self._field("gguf"),
                [self.go_on["gguf"]],
            ),
            _EXAMPLE: Answer().lay_out(
                "The example",
                f"A small model writes a recipe under a JSON Schema. {note}",
                {},
                [self.example],
            ),
        }

    def _lay_out(self) -> None:
        questions = QVBoxLayout()
        questions.setSpacing(6)
        for text, button in self.questions.items():
            button.setObjectName("asked")
            button.setCheckable(True)
            button.clicked.connect(lambda _=False, own=text: self.show_answer(self.answers[own]))
            questions.addWidget(button)
            self._pages.addWidget(self.answers[text])
        both = QHBoxLayout()
        both.setSpacing(12)
        both.addLayout(questions)
        both.addWidget(self._pages, 1)
        drop = label("You can also drop a session, a model, a grammar or prompts here.", "muted")
        page = QWidget(maximumWidth=_MAX_WIDTH)
        column = QVBoxLayout(page)
        column.setSpacing(6)
        column.addStretch(2)
        column.addWidget(label("decodescope, a profiler for LLM decoding", "tagline"))
        column.addWidget(label("What do you want to know?", "question"))
        column.addSpacing(14)
        column.addLayout(both)
        column.addSpacing(8)
        column.addWidget(row_of(self.open, self.skip, None, drop))
        column.addStretch(3)
        row = QHBoxLayout(self)
        row.addStretch()
        row.addWidget(page, 1)
        row.addStretch()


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
    # These are of the computer, and hold for whatever is profiled on it.
    threads, device = form.runtime.text("threads"), form.loading.text("device")
    form.picker.choose(choice.target, choice.name)
    form.usual = usual
    form.fill_settings(make_spec({"prompt": _PROMPT} | usual))
    form.runtime.set_value("threads", threads)
    form.loading.set_value("device", device)
    if choice.target == "gguf":
        # What a grammar costs depends most on whether it runs like llama.cpp or like Ollama.
        form.sections[form.loading].unfold()
    if choice.target == "server":
        # The user has typed it, even if a session named it first.
        form.server.is_unconfirmed = False
        # Another server may have taken its port.
        form.server.model.clear()
        form.server.model.clearEditText()
    if choice.wants_capacity:
        form.prompt.kind.choose("set")
        form.sections[form.requests].unfold()
