"""Fills the form from a run file, or from another tool's settings."""

from pathlib import Path

from PySide6.QtWidgets import QFileDialog

from decodescope.errors import DecodescopeError
from decodescope.spec.declaration import SERVER_BACKEND, Changes
from decodescope.spec.groups.prompts import PROMPT_KEYS
from decodescope.spec.pasted.reading import read_pasted_file
from decodescope.spec.pasted.setup import PastedSetup
from decodescope.spec.resolving import changed, make_spec
from decodescope.spec.run_file import read_run_file
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import check_honoured, flattened
from decodescope_app.gui.form.setup_form import SetupForm


def ask_for_run_file(form: SetupForm) -> None:
    kinds = "Run files (*.yaml *.yml *.json);;Modelfiles, commands and all other files (*)"
    if name := QFileDialog.getOpenFileName(form, "Open a run file", "", kinds)[0]:
        take_run_file(form, Path(name))


def take_run_file(form: SetupForm, path: Path) -> None:
    """One with no prompt, such as TensorRT-LLM's, changes only what it names."""
    try:
        if setup := read_pasted_file(path):
            take_pasted(form, setup)
            return
        settings = read_run_file(path)
        if PROMPT_KEYS & set(settings):
            spec = make_spec(settings)
        else:
            # One drafter's settings are not mixed with another's.
            has_drafter = "draft" in (settings.get("speculation") or ())
            drafter = {"speculation": None} if has_drafter else {}
            spec = changed(form.spec(needs_prompts=False), drafter | flattened(settings))
        # The user has not yet seen the models that it names.
        spec = form.trust()._replace(models=()).applied_to(spec)
        _fill(form, spec, names_a_model="model" in settings)
    except DecodescopeError as error:
        form.failed.emit(str(error))


def take_pasted(form: SetupForm, setup: PastedSetup) -> None:
    """The form keeps its model if the text has none, and likewise its prompt and grammar."""
    kept = {} if PROMPT_KEYS & set(setup.settings) else _prompt_and_grammar(form, setup)
    names_a_model = "model" in setup.settings
    if form.server.is_in_use:
        spec, notes = setup.resolve(kept, SERVER_BACKEND)
    else:
        if not names_a_model and (model := form.model.text().strip()):
            kept["model"] = model
        own = form.loading.values()
        loading = ("device",) if names_a_model else ("device", "dtype", "revision")
        spec, notes = setup.resolve(kept | {key: own[key] for key in loading if key in own})
    _fill(form, spec, names_a_model)
    if "grammar.text" in kept:
        notes.append("The pasted text has no prompt, so your prompt and grammar were kept.")
    form.pasted.emit(notes)


def _prompt_and_grammar(form: SetupForm, setup: PastedSetup) -> Changes:
    kept = form.prompt.values(needs_prompts=False)
    if form.grammar.format.currentData() and "grammar.text" not in setup.settings:
        kept |= form.grammar.values()
    return {
        key: value
        for key, value in kept.items()
        if (value or key in PROMPT_KEYS) and key not in setup.settings
    }


def _fill(form: SetupForm, spec: RunSpec, names_a_model: bool) -> None:
    if not form.server.is_in_use:
        form.fill(spec)
        return
    check_honoured(spec, SERVER_BACKEND)
    form.fill_settings(spec)
    if names_a_model:
        form.server.model.setCurrentText(spec.model)
