"""What this installation can run."""

from importlib import import_module
from typing import Any

import torch

from decodescope.grammar.engines import GRAMMAR_ENGINES, why_engine_missing
from decodescope.sampling.samplers import SAMPLERS, why_sampler_missing
from decodescope.worker.environment import accelerator_name, devices, hardware, versions


def describe_installation() -> dict[str, Any]:
    # A broken library often shows only when the whole engine is imported.
    import_module("decodescope.worker.decode.runner")
    import_module("decodescope.worker.models.transformers.loading")

    machines = {name: hardware(accelerator_name(torch.device(name))) for name in devices()}
    names = {name: machine.accelerator or machine.cpu for name, machine in machines.items()}
    missing = {name: why_engine_missing(name) for name in GRAMMAR_ENGINES}
    missing |= {name: why_sampler_missing(name) for name in SAMPLERS}
    return {
        "versions": versions() | _llama_cpp_build(),
        "devices": names,
        "missing": {n: reason for n, reason in missing.items() if reason},
    }


def _llama_cpp_build() -> dict[str, str]:
    if why_engine_missing("llama.cpp"):
        return {}
    from decodescope.worker.models.llama_cpp.library import describe_build

    return {"llama.cpp build": describe_build()}
