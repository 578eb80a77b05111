"""The settings that each choice of the start view begins with."""

from decodescope.spec.model import LLAMA_CPP
from decodescope.spec.resolving import make_spec
from decodescope_app.gui.form.setup_form import SetupForm
from decodescope_app.gui.start.start_view import Choice

_PROMPT = "Give me a recipe for tomato soup."


def fill_for(form: SetupForm, choice: Choice) -> None:
    """With no grammar, so that none is measured that the user did not choose."""
    like = {"like": LLAMA_CPP} if choice.target == "gguf" else {}
    form.picker.choose(choice.target, choice.name)
    form.fill_settings(make_spec({"prompt": _PROMPT} | like))
    if choice.target == "gguf":
        # What a grammar costs depends most on whether it runs like llama.cpp or like Ollama.
        form.sections[form.loading].unfold()
    if choice.target == "server":
        # The user has typed it, even if a session named it first.
        form.server.is_unconfirmed = False
    if choice.wants_capacity:
        form.prompt.kind.choose("set")
        form.sections[form.requests].unfold()
    form.mark_unedited()
