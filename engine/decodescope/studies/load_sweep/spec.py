"""What a load sweep is asked to do."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from decodescope.errors import DecodescopeError
from decodescope.spec.declaration import Changes, Settings, validated
from decodescope.spec.groups.prompts import PROMPT_KEYS
from decodescope.spec.prompt_sets.made_up import MAX_MADE_UP_TOKENS

MAX_CONCURRENCY = 4096
INPUT_TOKENS, OUTPUT_TOKENS = 128, 64
# The sweep sets these for each of its runs.
SET_BY_THE_SWEEP = (
    *("rate", "concurrency", "requests", "replay", "detail", "keep_logits"),
    *("grammar.other_stacks", "speculation.baseline"),
)


def _split(values: Any) -> Any:
    return values.replace(",", " ").split() or [""] if isinstance(values, str) else values


class LoadSpec(Settings):
    # With neither, it replays the prompts' timestamps if they have some, or else searches.
    rates: Annotated[
        tuple[Annotated[float, Field(ge=0.001, le=100_000)], ...],
        BeforeValidator(_split),
        Field(max_length=50),
    ] = ()
    concurrencies: Annotated[
        tuple[Annotated[int, Field(ge=1, le=MAX_CONCURRENCY)], ...],
        BeforeValidator(_split),
        Field(max_length=50),
    ] = ()
    # Whether it searches even if they have timestamps, whose pace it then scales.
    searches: bool = False
    # Made-up prompts of this length take the place of the run's.
    input_tokens: int | None = Field(default=None, ge=1, le=MAX_MADE_UP_TOKENS)
    # In seconds, for the whole sweep.
    time_limit: float = Field(default=60, ge=1, le=86_400)


def make_load_spec(asked: Changes, has_prompts: bool) -> LoadSpec:
    """What is None is left at its default. Where the user names no prompts, they are made up."""
    load = validated(LoadSpec, {name: value for name, value in asked.items() if value is not None})
    if load.rates and load.concurrencies:
        raise DecodescopeError("Both rates and concurrencies were given. Keep one.")
    if has_prompts and load.input_tokens:
        raise DecodescopeError("Both prompts and a number of input tokens were given. Keep one.")
    return (
        load
        if has_prompts
        else load.model_copy(update={"input_tokens": load.input_tokens or INPUT_TOKENS})
    )


def names_prompts(settings: Changes) -> bool:
    return any(settings.get(key) for key in PROMPT_KEYS)


def for_made_up_prompts(settings: Changes) -> Changes:
    """The settings that a run needs beside these, when it has no prompts of its own."""
    limit = settings.get("max_tokens") or OUTPUT_TOKENS
    return {"prompt": "", "max_tokens": limit, "min_tokens": settings.get("min_tokens") or limit}
