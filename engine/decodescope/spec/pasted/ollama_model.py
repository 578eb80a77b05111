"""The settings that an installed Ollama model brings along."""

from decodescope.errors import DecodescopeError
from decodescope.formatting import listed
from decodescope.spec.declaration import Changes
from decodescope.spec.own_settings import SAMPLER_KEYS, SEED_KEY, values_of
from decodescope.spec.prompt_sets.row import Row, RowError
from decodescope.spec.prompt_sets.row_settings import settings_in
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import is_set, with_values
from decodescope.stacks.ollama_store import OllamaModel
from decodescope.stacks.request_fields import OLLAMAS_OPTIONS


def settings_of(model: OllamaModel) -> Changes:
    """Of its parameters that Ollama reads, apart from the stop strings."""
    read = {name: model.parameters.get(name) for name in OLLAMAS_OPTIONS if name != "stop"}
    try:
        return settings_in(Row(read))
    except RowError as error:
        raise DecodescopeError(f"The model's Modelfile {error}") from error


def as_in_ollama(spec: RunSpec, model: OllamaModel) -> tuple[RunSpec, list[str]]:
    """What the user gave comes first. The stack fills in the sampler's stages later."""
    settings = settings_of(model)
    is_too_low = settings.get("max_tokens", 0) < max(values_of(spec, "min_tokens"))
    is_given = {
        "max_tokens": "max_tokens" in spec.model_fields_set or is_too_low,
        SEED_KEY: SEED_KEY not in spec.left_to_stack,
    }
    taken = {
        key: value
        for key, value in settings.items()
        if key not in SAMPLER_KEYS and not (is_given.get(key) or is_set(spec, key))
    }
    left = tuple(key for key in spec.left_to_stack if key not in taken)
    spec = with_values(spec, taken | {"like": spec.like or "ollama", "left_to_stack": left})
    notes = []
    if spec.like != "ollama":
        notes.append("This is Ollama's model, but the run is not like Ollama, as you chose.")
    if model.stops and not spec.stop:
        notes.append(f"The model's own stop strings apply: {listed(list(map(repr, model.stops)))}.")
    if unused := sorted(model.parameters.keys() - set(OLLAMAS_OPTIONS)):
        notes.append(f"These parameters of the model have no effect here: {listed(unused)}.")
    return spec, notes
