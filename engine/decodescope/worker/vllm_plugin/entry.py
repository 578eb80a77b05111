"""Where vLLM loads the plug-in. It does nothing unless a folder has been named to record to."""

import os
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from pathlib import Path
from typing import Any

from decodescope.backends.inside.messages import DETAIL_VARIABLE, FOLDER_VARIABLE
from decodescope.worker.vllm_plugin.hooks import START, Hook, nothing, tell_of_a_missing, wrap
from decodescope.worker.vllm_plugin.log import Log


@cache
def register() -> None:
    if os.environ.get(FOLDER_VARIABLE):
        _after(START["scheduler"], _watch_the_scheduler)
        _after(START["worker"], _watch_the_worker)


def _after(hook: Hook, watch: Callable[[Any, Log], None]) -> None:
    """vLLM may fork after loading us, so a log begins only in the process that has the object."""
    holder, _, method = hook.function.partition(".")
    try:
        owner = getattr(import_module(hook.module), holder)
        original = getattr(owner, method)
    except (ImportError, AttributeError):
        tell_of_a_missing(hook, _new_log())
        return

    @wraps(original)
    def watched(instance: Any, *arguments: Any, **keywords: Any) -> Any:
        result, log = original(instance, *arguments, **keywords), _new_log()
        try:
            watch(instance, log)
        except Exception as error:
            log.fail(error)
        return result

    setattr(owner, method, watched)


def _new_log() -> Log:
    log = Log(Path(os.environ[FOLDER_VARIABLE]))
    log.start()
    return log


def _watch_the_scheduler(scheduler: Any, log: Log) -> None:
    from decodescope.worker.vllm_plugin.scheduler import SchedulerWatch

    SchedulerWatch(scheduler, log)


def _watch_the_worker(wrapper: Any, log: Log) -> None:
    from decodescope.worker.vllm_plugin.model_runner import RunnerWatch

    groups: Any = import_module("vllm.distributed.parallel_state")
    # That rank samples, and the others of its tensor-parallel group keep in step with it.
    if groups.get_tp_group().rank_in_group or not groups.get_pp_group().is_last_rank:
        return
    if (detail := os.environ.get(DETAIL_VARIABLE) or "timing") not in ("timing", "full"):
        log.turn_off(f"{DETAIL_VARIABLE} should be timing or full.")
        return

    def watch(*_: Any) -> None:
        RunnerWatch(runner, log, probes=detail == "full")

    # Only then does it have its sampler.
    wrap(runner := wrapper.worker.model_runner, "load_model", (nothing, watch), log)
