"""On the path of a vLLM that a test starts. It plants delays, and readies Triton's interpreter."""

import json
import os
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path
from types import SimpleNamespace

_SLOWED = {
    "vllm.v1.sample.sampler": ("Sampler", "forward", "sampler"),
    "vllm.v1.structured_output.backend_xgrammar": ("XgrammarGrammar", "fill_bitmask", "grammar"),
}


class PlantsDelays:
    """The file that PLANTED_DELAYS names holds the milliseconds for each place."""

    def find_spec(self, name, path, target=None):
        if name not in _SLOWED:
            return None
        spec = PathFinder.find_spec(name, path)
        load, (holder, method, place) = spec.loader.exec_module, _SLOWED[name]

        def load_and_plant(module):
            load(module)
            original = getattr(getattr(module, holder), method)

            def slowed(*arguments, **keywords):
                delays = json.loads(Path(os.environ["PLANTED_DELAYS"]).read_text())
                end = time.perf_counter() + delays.get(place, 0) / 1000
                while time.perf_counter() < end:
                    time.sleep(0)
                return original(*arguments, **keywords)

            setattr(getattr(module, holder), method, slowed)

        spec.loader.exec_module = load_and_plant
        return spec


def ready_the_interpreter():
    import triton.backends
    from triton.runtime.interpreter import InterpreterBuilder

    # Without one of this name, vLLM's CPU build does not use Triton.
    idle = SimpleNamespace(is_active=bool)
    triton.backends.backends.setdefault("cpu", SimpleNamespace(compiler=None, driver=idle))
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def as_flags(mask):
        # Some of vLLM's kernels compute a mask that the interpreter holds as integers.
        mask.data = mask.data != 0
        return mask

    InterpreterBuilder.create_masked_load = lambda own, at, mask, *rest: load(
        own, at, as_flags(mask), *rest
    )
    InterpreterBuilder.create_masked_store = lambda own, at, values, mask, *rest: store(
        own, at, values, as_flags(mask), *rest
    )


if "PLANTED_DELAYS" in os.environ:
    sys.meta_path.insert(0, PlantsDelays())
if os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "1":
    ready_the_interpreter()
