"""Fills in what the user left to a stack. That needs the model, so the engine does it."""

from decodescope.sampling.samplers import OURS
from decodescope.spec.declaration import Changes
from decodescope.spec.own_settings import SAMPLER_KEYS, values_of
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import SETTINGS, value_of, with_values
from decodescope.spec.stage_checks import stages_in_use
from decodescope.stacks.facts import STACKS, StackName


def stack_of(spec: RunSpec, runs_on_llama_cpp: bool) -> StackName | None:
    return spec.like or ("llama.cpp" if runs_on_llama_cpp else None)


def with_stack(spec: RunSpec, stack: StackName | None, recommended: Changes) -> RunSpec:
    """A stack takes the values that the model's files recommend before its own."""
    if spec.like:
        defaults = {f"sampling.{name}": value for name, value in STACKS[spec.like].defaults.items()}
        defaults |= recommended
        if spec.sampling.mirostat and STACKS[spec.like].order == "llama.cpp":
            # There Mirostat takes the place of every stage but temperature.
            defaults = {key: value for key, value in defaults.items() if "temperature" in key}
        left = (key for key in spec.left_to_stack if key in SAMPLER_KEYS)
        spec = with_values(spec, {key: defaults.get(key, SETTINGS[key].default) for key in left})
    unset = {
        key: value
        for key, value in _choices(spec, stack).items()
        if value_of(spec, key) == SETTINGS[key].default
    }
    return with_values(spec, unset | ({"grammar.stack": stack} if spec.grammar else {}))


def without_stack(spec: RunSpec, stack: StackName | None) -> RunSpec:
    """So that a run with another model or stack gets that one's choices."""
    chosen = {
        key: SETTINGS[key].default
        for key, value in _choices(spec, stack).items()
        if value_of(spec, key) == value
    }
    return with_values(spec, chosen | ({"grammar.stack": None} if spec.grammar else {}))


def _choices(spec: RunSpec, stack: StackName | None) -> Changes:
    choices: Changes = {}
    if spec.grammar:
        has_mirostat = any(values_of(spec, "sampling.mirostat"))
        choices["grammar.strategy"] = (
            STACKS[stack].strategy if stack and not has_mirostat else "mask-first"
        )
    if stack and spec.sampling.sampler == OURS:
        choices["sampling.order"] = STACKS[stack].order
    if spec.like and "penalties" in stages_in_use(spec):
        choices["sampling.repeat_last_n"] = STACKS[spec.like].penalty_window
        counting = (
            values_of(spec, f"sampling.{name}_penalty") for name in ("presence", "frequency")
        )
        if STACKS[spec.like].penalizes_prompt and any(map(any, counting)):
            choices["sampling.penalize_prompt"] = "on"
        repeating = values_of(spec, "sampling.repetition_penalty") != {1}
        if repeating and not STACKS[spec.like].penalizes_prompt_repeats:
            choices["sampling.penalize_prompt_repeats"] = "off"
    return choices
