"""Has the engine process read a model's files."""

from collections.abc import Callable
from threading import Event

from decodescope.backends.local.engine import Engine
from decodescope.errors import DecodescopeError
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


def recommended_settings(info: ModelInfo) -> Changes:
    """All of the sampler's filters, so that none stays on that the model does not ask for."""
    if not info.recommended:
        raise DecodescopeError("The model's files recommend no sampler settings. Choose your own.")
    return {key: info.recommended.get(key, SETTINGS[key].default) for key in SAMPLER_KEYS}
