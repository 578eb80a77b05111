"""The settings of the sampler."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from decodescope.sampling.samplers import (
    ORDERS,
    OURS,
    SAMPLERS,
    SamplerRule,
    SamplingParams,
    check_sampler_name,
    is_sampler_file,
    parse_order,
    rule_of,
)
from decodescope.spec.declaration import LOCAL_ONLY, Requires, Setting, Settings


def _known_order(order: str) -> str:
    parse_order(order)
    return order


def _may_penalise(spec: Any) -> bool:
    key = "sampling.repetition_penalty"
    is_elsewhere = key in spec.left_to_stack or any(key in one.settings for one in spec.prompts)
    return bool(spec.sampling.repetition_penalty != 1 or is_elsewhere)


Order = Annotated[str, AfterValidator(_known_order)]
SamplerName = Annotated[str, AfterValidator(check_sampler_name)]
_FOLLOWS_AN_ORDER = Requires(
    lambda sampling: sampling.sampler == OURS or is_sampler_file(sampling.sampler),
    "has no effect on that sampler, which has an order of its own. Clear the order.",
)


class Sampling(Settings):
    """The defaults leave the model's distribution as it is."""

    temperature: Annotated[
        float,
        Field(ge=0, le=100),
        Setting("Temperature", "Divides the logits. 0 is greedy.", "decoding", per_request=True),
    ] = 1.0
    top_k: Annotated[
        int,
        Field(ge=0, lt=2**31),
        Setting("Top-k", "Keeps the k likeliest tokens. 0 is off.", "decoding", per_request=True),
    ] = 0
    top_p: Annotated[
        float,
        Field(gt=0, le=1),
        Setting(
            "Top-p",
            "Keeps the likeliest tokens that together reach p. 1 is off.",
            "decoding",
            per_request=True,
        ),
    ] = 1.0
    min_p: Annotated[
        float,
        Field(ge=0, le=1),
        Setting(
            "Min-p",
            "Keeps tokens at least p times the likeliest. 0 is off.",
            "decoding",
            per_request=True,
        ),
    ] = 0.0
    repetition_penalty: Annotated[
        float,
        Field(ge=0.01, le=100),
        Setting(
            "Repetition",
            "Penalises the prompt's and output's tokens. 1 is off.",
            "decoding",
            per_request=True,
        ),
    ] = 1.0
    repeat_last_n: Annotated[
        int | None,
        Field(ge=1, lt=2**31),
        Setting(
            "Penalty window",
            "The repetition penalty sees only so many of the last tokens. auto is the "
            "stack's window, or else all.",
            "runtime",
            unset="auto",
        ),
        Requires(_may_penalise, "needs a repetition penalty. Leave it out.", of_the_run=True),
    ] = None
    seed: Annotated[
        int,
        Field(ge=0, lt=2**64),
        Setting("Seed", "The same seed and settings repeat a run.", "decoding", per_request=True),
    ] = 0
    sampler: Annotated[
        SamplerName,
        Setting(
            "Sampler",
            f"One of {', '.join(SAMPLERS)}, or your own as FILE.py:FUNCTION.",
            "runtime",
            width=2,
            suggestions=tuple(SAMPLERS),
            backends=LOCAL_ONLY,
        ),
    ] = OURS
    order: Annotated[
        Order | None,
        Setting(
            "Order",
            f"The order of our sampler's stages, or the one that a sampler file follows: "
            f"{', '.join(ORDERS)}, or a list of the stages.",
            "runtime",
            width=2,
            unset="its own",
            suggestions=tuple(ORDERS),
            backends=LOCAL_ONLY,
        ),
        _FOLLOWS_AN_ORDER,
    ] = None

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(self.temperature, self.top_k, self.top_p, self.min_p)

    def seed_of(self, request: int) -> int:
        return (self.seed + request) % 2**64

    @property
    def rule(self) -> SamplerRule:
        return rule_of(self.sampler, self.order)
