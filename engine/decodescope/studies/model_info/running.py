"""Has the engine process read a model's files."""

from collections.abc import Callable
from threading import Event

from decodescope.backends.local.engine import Engine
from decodescope.session.info import Progress
from decodescope.spec.run_spec import RunSpec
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
