"""Fills the form with the settings that a choice in the start view begins with."""

from PySide6.QtCore import QObject, Signal

from decodescope.spec.resolving import make_spec
from decodescope_app.gui.form.examples import FIRST_EXAMPLE, read_example
from decodescope_app.gui.form.installed_models import usual_settings
from decodescope_app.gui.form.setup_form import SetupForm
from decodescope_app.gui.start.start_view import Choice, StartView
from decodescope_app.gui.widgets.basic import plain_question

_PROMPT = "Give me a recipe for tomato soup."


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
        if not self._form.is_edited:
            self._apply(choice)
            return
        text = "Settings has edits that no saved run holds. Replace them?"
        question = plain_question("Replace your edits", text, self._view)
        question.accepted.connect(lambda: self._apply(choice))
        question.open()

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
