"""The settings of the sampler."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from decodescope.sampling.order import full_order
from decodescope.sampling.params import parse_bias
from decodescope.sampling.samplers import (
    ORDERS,
    OURS,
    SAMPLERS,
    SamplerRule,
    SamplingParams,
    check_sampler_name,
    is_sampler_file,
    rule_of,
)
from decodescope.sampling.stages import OFF, STAGES, ChainParams
from decodescope.spec.declaration import LOCAL_ONLY, Requires, Setting, Settings, Switch


def _known_order(order: str) -> str:
    full_order(order)
    return order


def _known_bias(entry: str) -> str:
    parse_bias(entry)
    return entry


def _needs(what: str, *switches: str) -> Requires:
    """For a setting that tunes a stage, which the run, a prompt or the stack must turn on."""

    def may_be_on(spec: Any) -> bool:
        return any(
            getattr(spec.sampling, name) != getattr(OFF, name)
            or any(f"sampling.{name}" in prompt.settings for prompt in spec.prompts)
            # It is the only one of them that a stack turns on.
            or (
                name == "repetition_penalty"
                and spec.like
                and f"sampling.{name}" in spec.left_to_stack
            )
            for name in switches
        )

    return Requires(may_be_on, f"needs {what}. Leave it out.", of_the_run=True)


_NEEDS_XTC = _needs("an XTC probability", "xtc_probability")
_NEEDS_DRY = _needs("a DRY multiplier", "dry_multiplier")
_NEEDS_MIROSTAT = _needs("Mirostat", "mirostat")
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
    ] = OFF.temperature
    top_k: Annotated[
        int,
        Field(ge=0, lt=2**31),
        Setting("Top-k", "Keeps the k most likely tokens. 0 is off.", "decoding", per_request=True),
    ] = OFF.top_k
    top_p: Annotated[
        float,
        Field(gt=0, le=1),
        Setting(
            "Top-p",
            "Keeps the most likely tokens until their probabilities add up to p. 1 is off.",
            "decoding",
            per_request=True,
        ),
    ] = OFF.top_p
    min_p: Annotated[
        float,
        Field(ge=0, le=1),
        Setting(
            "Min-p",
            "Keeps the tokens that are at least p times as likely as the top token. 0 is off.",
            "decoding",
            per_request=True,
        ),
    ] = OFF.min_p
    repetition_penalty: Annotated[
        float,
        Field(ge=0.01, le=100),
        Setting(
            "Repetition penalty",
            "Penalises tokens that have appeared in the prompt or the output. 1 is off.",
            "decoding",
            per_request=True,
        ),
    ] = OFF.repetition_penalty
    presence_penalty: Annotated[
        float,
        Field(ge=-100, le=100),
        Setting(
            "Presence penalty",
            "Subtracted once from the logit of each token that has appeared. 0 is off.",
            "stages",
            per_request=True,
        ),
    ] = OFF.presence_penalty
    frequency_penalty: Annotated[
        float,
        Field(ge=-100, le=100),
        Setting(
            "Frequency penalty",
            "Subtracted from a token's logit for each time that it has appeared. 0 is off.",
            "stages",
            per_request=True,
        ),
    ] = OFF.frequency_penalty
    repeat_last_n: Annotated[
        int | None,
        Field(ge=1, lt=2**31),
        Setting(
            "Penalty window",
            "The repetition, presence and frequency penalties look only at this many recent "
            "tokens. auto is 64 when running like llama.cpp or Ollama, and otherwise all.",
            "stages",
            per_request=True,
            unset="auto",
        ),
        _needs(
            "a repetition penalty, or one for presence or frequency", *STAGES["penalties"].switches
        ),
    ] = OFF.repeat_last_n
    penalize_prompt: Annotated[
        Switch,
        Setting(
            "Penalise the prompt",
            "Whether the presence and frequency penalties count the prompt's tokens. auto is on "
            "when running like llama.cpp or Ollama, and otherwise off.",
            "stages",
            backends=LOCAL_ONLY,
        ),
        _needs("a presence or frequency penalty", "presence_penalty", "frequency_penalty"),
    ] = "auto"
    penalize_prompt_repeats: Annotated[
        Switch,
        Setting(
            "Penalise repeats of the prompt",
            "Whether the repetition penalty counts the prompt's tokens. auto is off when running "
            "like SGLang, and otherwise on.",
            "stages",
            backends=LOCAL_ONLY,
        ),
        _needs("a repetition penalty", "repetition_penalty"),
    ] = "auto"
    typical_p: Annotated[
        float,
        Field(gt=0, le=1),
        Setting(
            "Typical-p",
            "Keeps the tokens whose surprise is nearest the entropy, until they reach p. 1 is off.",
            "stages",
            per_request=True,
        ),
    ] = OFF.typical_p
    top_n_sigma: Annotated[
        float,
        Field(ge=0, le=100),
        Setting(
            "Top-n-sigma",
            "Keeps the logits within this many standard deviations of the largest. 0 is off.",
            "stages",
            per_request=True,
        ),
    ] = OFF.top_n_sigma
    xtc_probability: Annotated[
        float,
        Field(ge=0, le=1),
        Setting(
            "XTC probability",
            "The chance that XTC removes all but the least likely of the tokens that reach its "
            "threshold. 0 is off.",
            "stages",
            per_request=True,
        ),
    ] = OFF.xtc_probability
    xtc_threshold: Annotated[
        float,
        Field(ge=0, le=1),
        Setting(
            "XTC threshold",
            "The probability from which XTC removes a token.",
            "stages",
            per_request=True,
        ),
        _NEEDS_XTC,
    ] = OFF.xtc_threshold
    dry_multiplier: Annotated[
        float,
        Field(ge=0, le=100),
        Setting(
            "DRY multiplier",
            "DRY's penalty on a token that would lengthen a repeat. 0 is off.",
            "stages",
            per_request=True,
        ),
    ] = OFF.dry_multiplier
    dry_base: Annotated[
        float,
        Field(ge=1, le=100),
        Setting(
            "DRY base",
            "Each further token of a repeat multiplies DRY's penalty by this.",
            "stages",
            per_request=True,
        ),
        _NEEDS_DRY,
    ] = OFF.dry_base
    dry_allowed_length: Annotated[
        int,
        Field(ge=1, lt=2**31),
        Setting(
            "DRY length",
            "DRY does not penalise a repeat of up to this many tokens.",
            "stages",
            per_request=True,
        ),
        _NEEDS_DRY,
    ] = OFF.dry_allowed_length
    dry_penalty_last_n: Annotated[
        int | None,
        Field(ge=1, lt=2**31),
        Setting(
            "DRY window",
            "DRY looks only at this many recent tokens.",
            "stages",
            per_request=True,
            unset="all",
        ),
        _NEEDS_DRY,
    ] = OFF.dry_penalty_last_n
    dry_sequence_breakers: Annotated[
        tuple[Annotated[str, Field(min_length=1, max_length=40)], ...],
        Field(max_length=100),
        Setting(
            "DRY breakers",
            "A string at which DRY stops matching a repeat. Any that you give replace the "
            "defaults: a line break, a colon, a double quote and an asterisk.",
            "stages",
            per_request=True,
            width=4,
            example=r'"\n", ":"',
            options=("--dry-sequence-breaker",),
        ),
        _NEEDS_DRY,
    ] = OFF.dry_sequence_breakers
    mirostat: Annotated[
        int,
        Field(ge=0, le=2),
        Setting(
            "Mirostat",
            "The version of Mirostat, which truncates so as to hold the tokens' surprise at a "
            "target. 0 is off.",
            "stages",
            per_request=True,
        ),
    ] = OFF.mirostat
    mirostat_tau: Annotated[
        float,
        Field(ge=0, le=100),
        Setting("Mirostat tau", "Mirostat's target surprise, in bits.", "stages", per_request=True),
        _NEEDS_MIROSTAT,
    ] = OFF.mirostat_tau
    mirostat_eta: Annotated[
        float,
        Field(ge=0, le=10),
        Setting("Mirostat eta", "Mirostat's learning rate.", "stages", per_request=True),
        _NEEDS_MIROSTAT,
    ] = OFF.mirostat_eta
    logit_bias: Annotated[
        tuple[Annotated[str, AfterValidator(_known_bias)], ...],
        Field(max_length=10_000),
        Setting(
            "Logit bias",
            "ID=BIAS adds to the logit of the token with that id. -inf bans it.",
            "stages",
            per_request=True,
            width=4,
            example='"15043=1.5", "2=-inf"',
        ),
    ] = ()
    seed: Annotated[
        int,
        Field(ge=0, lt=2**64),
        Setting(
            "Seed",
            "The same seed and settings repeat a run. Unless you give one, none is sent to a "
            "server that it could slow down.",
            "decoding",
            per_request=True,
        ),
    ] = 0
    sampler: Annotated[
        SamplerName,
        Setting(
            "Sampler",
            f"Whose sampler runs: {', '.join(SAMPLERS)}, or your own as FILE.py:FUNCTION.",
            "runtime",
            width=2,
            suggestions=tuple(SAMPLERS),
            backends=LOCAL_ONLY,
        ),
    ] = OURS
    order: Annotated[
        Order | None,
        Setting(
            "Sampler order",
            "The order of the built-in sampler's stages, or the order that your own sampler "
            f"follows: {', '.join(ORDERS)}, or a list of the stages.",
            "runtime",
            width=2,
            unset="the sampler's own",
            suggestions=tuple(ORDERS),
            backends=LOCAL_ONLY,
        ),
        _FOLLOWS_AN_ORDER,
    ] = None

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(self.temperature, self.top_k, self.top_p, self.min_p)

    @property
    def chain_params(self) -> ChainParams:
        values = {name: getattr(self, name) for stage in STAGES.values() for name in stage.settings}
        values["penalize_prompt"] = self.penalize_prompt == "on"
        values["penalize_prompt_repeats"] = self.penalize_prompt_repeats != "off"
        values["logit_bias"] = tuple(map(parse_bias, self.logit_bias))
        return ChainParams(**values, ties=self.rule.ties)

    @property
    def stage_order(self) -> tuple[str, ...]:
        """Of every stage, where `rule` has the four that all samplers share."""
        return full_order(self.order or ",".join(self.rule.order))

    def seed_of(self, request: int) -> int:
        return (self.seed + request) % 2**64

    @property
    def rule(self) -> SamplerRule:
        return rule_of(self.sampler, self.order)
