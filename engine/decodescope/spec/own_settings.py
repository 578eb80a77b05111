"""The settings that a prompt of a set has in place of the run's."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Annotated, Any

from pydantic import create_model

from decodescope.errors import DecodescopeError
from decodescope.sampling.stages import STAGES
from decodescope.spec.declaration import Changes, Settings, validated
from decodescope.spec.groups.grammar import Grammar
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import FIELDS, SETTINGS, value_of, with_values

OWN_KEYS = (
    *(key for key, declared in SETTINGS.items() if declared.setting.per_request),
    *("grammar.format", "grammar.text"),
)
# Those that turn on a stage of the sampler, and that a stack or a model may have values for.
SAMPLER_KEYS = tuple(
    key
    for key in OWN_KEYS
    if any(key == f"sampling.{name}" for stage in STAGES.values() for name in stage.switches)
    and key not in ("sampling.logit_bias", "sampling.mirostat")
)
# A server chooses these itself unless the user gives them.
SEED_KEY = "sampling.seed"
AUTO_KEYS = (*SAMPLER_KEYS, "sampling.mirostat", SEED_KEY)
# All that shape the distribution.
STAGE_KEYS = tuple(f"sampling.{name}" for stage in STAGES.values() for name in stage.settings)


def checked_own(settings: Mapping[str, Any]) -> Changes:
    """Each is held to its declaration, and gets its type."""
    if not settings:
        return {}
    if others := settings.keys() - OWN_KEYS:
        raise DecodescopeError(f"A prompt cannot have its own {min(others)}. Set it for the run.")
    if ("grammar.format" in settings) != ("grammar.text" in settings):
        raise DecodescopeError("A prompt's own grammar needs both a format and a text.")
    own = validated(_own_model(), dict(settings))
    return {key: getattr(own, key) for key in settings}


@cache
def _own_model() -> type[Settings]:
    fields: dict[str, Any] = {
        key: (Annotated[FIELDS[key].annotation, None, *FIELDS[key].metadata], None)
        for key in OWN_KEYS
    }
    return create_model("OwnSettings", __base__=Settings, **fields)


def with_own(spec: RunSpec, settings: Mapping[str, Any]) -> RunSpec:
    """The run as one request sees it. Its grammar is None if that request has none."""
    own = checked_own(settings)
    if own and not spec.grammar:
        own = {key: value for key, value in own.items() if not key.startswith("grammar.")}
    if "grammar.text" in own:
        own["grammar.per_prompt"] = False
    elif spec.grammar and spec.grammar.per_prompt:
        own["grammar"] = None
    if not own.keys().isdisjoint(spec.left_to_stack):
        own["left_to_stack"] = tuple(key for key in spec.left_to_stack if key not in own)
    if "template_args" in own:
        own["template_args"] = spec.template_args + own["template_args"]
    if "max_tokens" in own or "min_tokens" in own:
        least = own.get("min_tokens", spec.min_tokens)
        own["min_tokens"] = min(least, own.get("max_tokens", spec.max_tokens))
    return with_values(spec, own) if own else spec


def own_grammar(spec: RunSpec, settings: Mapping[str, Any]) -> Grammar | None:
    """`with_own`'s, without checking every setting of a prompt that leaves the grammar be."""
    has_its_own = any(key.startswith("grammar.") for key in settings)
    if spec.grammar and (spec.grammar.per_prompt or has_its_own):
        return with_own(spec, settings).grammar
    return spec.grammar


def with_defaults(spec: RunSpec, defaults: Mapping[str, Any]) -> RunSpec:
    """With a server's values for the settings that were left to it, where they are known."""
    return with_values(spec, {key: defaults[key] for key in spec.left_to_stack if key in defaults})


def has_fixed_length(spec: RunSpec, own: Mapping[str, Any]) -> bool:
    """Whether a request's token limit is a length to reach, as a load generator's is."""
    return bool(own.get("min_tokens", spec.min_tokens) >= own.get("max_tokens", spec.max_tokens))


def request_seed(spec: RunSpec, request: int) -> int:
    own = spec.prompts[request].settings if request < len(spec.prompts) else {}
    return int(own.get("sampling.seed", spec.sampling.seed_of(request)))


def values_of(spec: RunSpec, key: str, own_settings: Sequence[Changes] = ()) -> set[Any]:
    """Those that a setting has over the requests: the spec's own, or those with these settings."""
    shared = value_of(spec, key)
    values = (own.get(key, shared) for own in own_settings or _own_settings(spec))
    # A prompt that has been through JSON has lists in place of tuples.
    return {tuple(value) if isinstance(value, list) else value for value in values}


def request_grammars(
    spec: RunSpec, own_settings: Sequence[Changes] | None = None
) -> dict[Grammar, list[int]]:
    """Each grammar that is used, with its requests."""
    requests: dict[tuple[str, str], list[int]] = {}
    if not (shared := spec.grammar):
        return {}
    for request, own in enumerate(_own_settings(spec) if own_settings is None else own_settings):
        if "grammar.text" in own:
            requests.setdefault((own["grammar.format"], own["grammar.text"]), []).append(request)
        elif not shared.per_prompt:
            requests.setdefault((shared.format, shared.text), []).append(request)
    return {
        shared.model_copy(update={"format": kind, "text": text, "per_prompt": False}): members
        for (kind, text), members in requests.items()
    }


def _own_settings(spec: RunSpec) -> list[Changes]:
    return [prompt.settings for prompt in spec.all_prompts]


def without_own(prompts: Collection[Prompt], keys: Collection[str]) -> list[Prompt]:
    """A group's name stands for all its keys."""
    return [
        prompt.model_copy(
            update={
                "settings": {
                    key: value
                    for key, value in prompt.settings.items()
                    if key not in keys and key.partition(".")[0] not in keys
                }
            }
        )
        if prompt.settings
        else prompt
        for prompt in prompts
    ]
