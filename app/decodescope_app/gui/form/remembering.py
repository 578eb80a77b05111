"""Keeps what the form holds from one start to the next."""

from PySide6.QtCore import QSettings

from decodescope.errors import DecodescopeError
from decodescope.files import write_text
from decodescope.spec.run_spec import RunSpec
from decodescope_app.gui.form.setup_form import SetupForm
from decodescope_app.storage import data_folder, private_folder

# A larger set would slow the start, and is in its session anyway.
_MAX_PROMPTS = 1000


def keep_setup(settings: QSettings, spec: RunSpec, form: SetupForm) -> None:
    # An application's prompts must go when their session is deleted.
    is_large = len(spec.prompts) > _MAX_PROMPTS or any(one.recorded for one in spec.prompts)
    settings.setValue("prompts_left_out", is_large)
    if is_large:
        spec = spec.model_copy(update={"prompts": ()})
    text = spec.model_dump_json(exclude={"trust_remote_code"})
    write_text(text, private_folder("setups") / "last.json", overwrite=True)
    # An empty URL stands for a run here.
    settings.setValue("server/url", form.server.url)
    settings.setValue("server/model", form.server.model.currentText())
    settings.setValue("server/confirmed", not form.server.is_unconfirmed)
    settings.setValue("edited", form.is_edited)


def restore_setup(settings: QSettings, form: SetupForm) -> bool:
    """False if there is none, as at the first start."""
    try:
        spec = RunSpec.model_validate_json((data_folder() / "setups/last.json").read_bytes())
    except (OSError, ValueError, DecodescopeError):
        return False
    if url := str(settings.value("server/url", "")):
        is_confirmed = bool(settings.value("server/confirmed", False, bool))
        form.fill_for_server(spec, url, str(settings.value("server/model", "")), is_confirmed)
    else:
        form.fill(spec)
    if settings.value("prompts_left_out", False, bool):
        # The form then asks for the file again, and does not run an empty message.
        form.prompt.kind.choose("set")
    if settings.value("edited", False, bool):
        form.mark_edited()
    else:
        form.mark_unedited()
    return True
