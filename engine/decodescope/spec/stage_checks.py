"""Refuses the sampler stages that the rest of a run cannot honour."""

from decodescope.errors import DecodescopeError
from decodescope.sampling.samplers import OURS, SAMPLER_STAGES
from decodescope.sampling.stages import OFF, STAGES
from decodescope.spec.own_settings import values_of
from decodescope.spec.run_spec import RunSpec


def stages_in_use(spec: RunSpec) -> list[str]:
    """Those that any request turns on, in their order."""
    return [
        stage
        for stage in spec.sampling.stage_order
        if any(
            values_of(spec, f"sampling.{name}") != {getattr(OFF, name)}
            for name in STAGES[stage].switches
        )
    ]


def check_stages(spec: RunSpec) -> None:
    if spec.sampling.sampler != OURS:
        _check_for_another_sampler(stages_in_use(spec))
    if not any(values_of(spec, "sampling.mirostat")):
        return
    if spec.speculation:
        raise DecodescopeError(
            "Mirostat learns from each token before it chooses the next, so it cannot verify "
            "drafts. Leave out Mirostat or the drafter."
        )
    if spec.grammar and spec.grammar.strategy in ("sample-first", "truncate-first"):
        raise DecodescopeError(
            f"Mirostat learns from one draw a token, and {spec.grammar.strategy} may make two. "
            "Use the strategy mask-first."
        )


def _check_for_another_sampler(stages: list[str]) -> None:
    """It runs the four basic stages, on logits that we have adjusted."""
    has_begun = False
    for stage in stages:
        label = STAGES[stage].label
        if stage in SAMPLER_STAGES:
            has_begun = True
        elif STAGES[stage].effect != "adjusts":
            raise DecodescopeError(
                f"Only the sampler {OURS} has {label}. Use it, or leave that out."
            )
        elif has_begun:
            raise DecodescopeError(
                f"With that sampler, {label} can only come first. Change the order."
            )
