"""Has the engine process read a model's files."""

from collections.abc import Callable
from contextlib import suppress
from threading import Event

from decodescope.backends.backend import Backend
from decodescope.backends.local.engine import Engine
from decodescope.backends.server.server import Server
from decodescope.errors import DecodescopeError, StoppedError
from decodescope.session.info import Progress
from decodescope.spec.declaration import Changes
from decodescope.spec.own_settings import SAMPLER_KEYS
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import SETTINGS
from decodescope.studies.model_info.result import ModelInfo


def inspect_model(
    engine: Engine,
    spec: RunSpec,
    with_prompts: bool,
    *,
    stop: Event | None = None,
    on_update: Callable[[Progress], None] = lambda update: None,
) -> ModelInfo | None:
    """No weights are loaded. None if it was stopped."""
    body = [spec.model_dump(mode="json"), with_prompts]
    result = engine.ask("model_info", body, stop=stop, on_update=on_update)
    return ModelInfo.model_validate(result) if result else None


def ask_for_recommended(
    backend: Backend,
    spec: RunSpec,
    *,
    stop: Event | None = None,
    on_update: Callable[[Progress], None] = lambda update: None,
) -> Changes | None:
    """A server's defaults, or what the model's files recommend. None if it was stopped."""
    if isinstance(backend, Server):
        with suppress(StoppedError):
            defaults = backend.connect(spec, stop or Event()).model_info.recommended
            return _all_filters(defaults, "The server does not tell its default")
        return None
    assert isinstance(backend, Engine)
    info = inspect_model(backend, spec, with_prompts=False, stop=stop, on_update=on_update)
    return _all_filters(info.recommended, "The model's files recommend no") if info else None


def _all_filters(settings: Changes, lack: str) -> Changes:
    """So that none stays on that is not asked for."""
    if not settings:
        raise DecodescopeError(f"{lack} sampler settings. Choose your own.")
    return {key: settings.get(key, SETTINGS[key].default) for key in SAMPLER_KEYS}
