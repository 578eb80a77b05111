"""The form's buttons that ask the model or the server for something to fill in."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from decodescope.backends.backend import Backend
from decodescope.backends.server.server import Server
from decodescope.spec.declaration import Changes
from decodescope.studies.model_info.inspection import ask_for_recommended
from decodescope_app.gui.form.setup_form import SetupForm
from decodescope_app.gui.state.run_thread import Launch, Work


def connect_queries(
    form: SetupForm, launch: Launch, backend: Callable[[], Backend], say: Callable[[str], None]
) -> None:
    def ask_for_sampler(_: Path) -> Work:
        return partial(ask_for_recommended, backend(), form.spec(needs_prompts=False))

    def take_sampler(values: Changes) -> None:
        form.set_sampler(values)
        say("Filled in the recommended sampler settings.")

    def ask_for_models(_: Path) -> Work:
        server = backend()
        assert isinstance(server, Server)
        name = form.server.model.currentText().strip() or None
        return lambda stop, on_update: server.describe(name, stop)

    form.recommended.clicked.connect(lambda: launch(ask_for_sampler, take_sampler))
    form.server.list_models.clicked.connect(lambda: launch(ask_for_models, say))
