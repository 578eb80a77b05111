"""Every call of vLLM's that the plug-in wraps, and the wrapping."""

from collections.abc import Callable, Mapping
from functools import wraps
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

from decodescope.backends.inside.messages import Note
from decodescope.worker.vllm_plugin.log import Log

# The first is given the call's arguments. The second is given what the first returned, and the
# call's result.
Around: TypeAlias = tuple[Callable[..., Any], Callable[[Any, Any], None]]


class Hook(NamedTuple):
    module: str
    # With its class, if it has one.
    function: str
    # The first of its parameters, as far as the plug-in reads them.
    parameters: tuple[str, ...] = ()
    # The attribute of the scheduler or the runner that has this method, unless they do themselves.
    owner: str = ""
    # What goes unseen without it. A hook that names nothing is one that the plug-in needs.
    shows: str = ""
    stages: tuple[str, ...] = ()


_SCHEDULER, _GRAMMARS = "vllm.v1.core.sched.scheduler", "vllm.v1.structured_output"
_FIRST, _SECOND = "vllm.v1.worker.gpu_model_runner", "vllm.v1.worker.gpu"
_MANAGER = "structured_output_manager"

START = {
    "scheduler": Hook(_SCHEDULER, "Scheduler.__init__"),
    "worker": Hook("vllm.v1.worker.worker_base", "WorkerWrapperBase.init_device"),
}
SCHEDULER = {
    "arrive": Hook(_SCHEDULER, "Scheduler.add_request", ("request",)),
    "schedule": Hook(_SCHEDULER, "Scheduler.schedule"),
    "update": Hook(
        _SCHEDULER, "Scheduler.update_from_output", ("scheduler_output", "model_runner_output")
    ),
    "end": Hook(_SCHEDULER, "Scheduler._free_request", ("request",)),
    "preempt": Hook(_SCHEDULER, "Scheduler._preempt_request", ("request",), shows="preemptions"),
    "masks": Hook(
        _SCHEDULER,
        "Scheduler.get_grammar_bitmask",
        ("scheduler_output",),
        shows="the time of the masks",
        stages=("grammar_mask",),
    ),
    "prepare_grammar": Hook(
        _GRAMMARS,
        "StructuredOutputManager.grammar_init",
        ("request",),
        _MANAGER,
        "the time that a grammar engine takes to start",
    ),
    "compile": Hook(
        _GRAMMARS,
        "StructuredOutputManager._create_grammar",
        ("request",),
        _MANAGER,
        "the time of each request's own compile and masks",
    ),
    "advance": Hook(
        _GRAMMARS,
        "StructuredOutputManager.accept_tokens",
        ("request",),
        _MANAGER,
        "the time of advancing a grammar",
        ("grammar_advance",),
    ),
}
# It is wrapped in the class of whatever a compile returns.
FILL = Hook(
    f"{_GRAMMARS}.backend_types",
    "StructuredOutputGrammar.fill_bitmask",
    shows="the time of each request's own masks",
)
FIRST_RUNNER = {
    "forward": Hook(_FIRST, "GPUModelRunner.execute_model", ("scheduler_output",)),
    "finish": Hook(_FIRST, "GPUModelRunner.sample_tokens", ("grammar_output",)),
    "apply_first": Hook(
        _FIRST,
        "apply_grammar_bitmask",
        ("scheduler_output", "grammar_output", "input_batch", "logits"),
        shows="the time of applying the masks",
        stages=("mask_apply",),
    ),
    "sample_first": Hook(
        _FIRST,
        "GPUModelRunner._sample",
        ("logits", "spec_decode_metadata"),
        shows="the time of sampling",
        stages=("sampling", "verify"),
    ),
    "draft": Hook(
        _FIRST,
        "GPUModelRunner.propose_draft_token_ids",
        shows="the time of drafting",
        stages=("draft",),
    ),
}
SECOND_RUNNER = {
    "forward": Hook(
        f"{_SECOND}.model_runner", "GPUModelRunner.execute_model", ("scheduler_output",)
    ),
    "finish": Hook(f"{_SECOND}.model_runner", "GPUModelRunner.sample_tokens", ("grammar_output",)),
    "logits": Hook(
        f"{_SECOND}.model_runner", "GPUModelRunner.sample", shows="the time of the last layer"
    ),
    "apply": Hook(
        f"{_SECOND}.structured_outputs",
        "StructuredOutputsWorker.apply_grammar_bitmask",
        ("logits",),
        "structured_outputs_worker",
        "the time of applying the masks",
        ("mask_apply",),
    ),
    "sample": Hook(
        f"{_SECOND}.sample.sampler",
        "Sampler.__call__",
        ("logits", "input_batch"),
        "sampler",
        "the time of sampling",
        ("sampling",),
    ),
    "verify": Hook(
        f"{_SECOND}.spec_decode.rejection_sampler",
        "RejectionSampler.__call__",
        ("logits", "input_batch"),
        "rejection_sampler",
        "the time of verifying drafts",
        ("verify",),
    ),
    "draft": Hook(
        f"{_SECOND}.spec_decode.speculator",
        "BaseSpeculator.propose",
        owner="speculator",
        shows="the time of drafting",
        stages=("draft",),
    ),
}


def attach(
    hooks: Mapping[str, Hook], root: Any, arounds: Mapping[str, Around], log: Log
) -> list[str]:
    """Returns the hooks that this vLLM lacks, which the log is told of."""
    missing = []
    for name, hook in hooks.items():
        holder, _, method = hook.function.rpartition(".")
        owner = import_module(hook.module) if not holder else root
        # A part that the server runs without, such as a drafter, is None.
        if hook.owner and (owner := getattr(root, hook.owner, object())) is None:
            continue
        if not callable(getattr(owner, method, None)):
            missing.append(name)
            tell_of_a_missing(hook, log)
        elif method == "__call__":
            # Python looks for it in the class, and vLLM's own would keep the runner alive for ever.
            owner.__class__ = type(type(owner).__name__, (type(owner),), {})
            before, after = arounds[name]
            wrap(type(owner), method, (_without_self(before), after), log)
        else:
            wrap(owner, method, arounds[name], log)
    return missing


def tell_of_a_missing(hook: Hook, log: Log) -> None:
    if not hook.shows:
        log.turn_off(f"this vLLM has no {hook.function}.")
    else:
        text = f"This vLLM has no {hook.function}, so the session lacks {hook.shows}."
        log.put(Note(text, hook.stages))


def wrap(owner: Any, name: str, around: Around, log: Log) -> None:
    """An error of ours turns the plug-in off. One of vLLM's passes through."""
    original, (before, after) = getattr(owner, name), around

    @wraps(original)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        if log.is_on:
            try:
                noted = before(*arguments, **keywords)
            except Exception as error:
                log.fail(error)
        if not log.is_on:
            return original(*arguments, **keywords)
        result = original(*arguments, **keywords)
        try:
            if log.is_on:
                after(noted, result)
        except Exception as error:
            log.fail(error)
        return result

    setattr(owner, name, watched)


def _without_self(before: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *arguments, **keywords: before(*arguments, **keywords)


def nothing(*_: Any, **__: Any) -> None:
    pass
