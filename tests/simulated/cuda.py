"""What CUDA adds: work that is finished only after a wait, graphs, events and Triton kernels."""

import math
import time
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils._pytree import tree_map_only
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction

from simulated.memory import BrokenRuleError, SimulatedDevice, place_of, tensors_in, unsimulated

_interpret = InterpretedFunction.run


class SimulatedCuda(SimulatedDevice):
    """As an RTX 4090, on which torch's `grouped_mm` waits for the device."""

    def __init__(self):
        super().__init__("cuda:0")
        self.waits = 0
        # What only the next wait will have done.
        self._pending = []
        self._capturing = None

    def wait(self, cause):
        if self._capturing is not None:
            raise BrokenRuleError(f"{cause} waits for the device, which a graph cannot hold")
        super().wait(cause)
        self.waits += 1
        pending, self._pending = self._pending, []
        with unsimulated():
            for finish in pending:
                finish()

    def launch(self, name, again):
        if self._capturing is None:
            super().launch(name, again)
        else:
            self._capturing.append(again)

    def check_operation(self, name):
        if name == "_grouped_mm":
            self.wait(name)

    def transfer(self, source, target, non_blocking):
        if not non_blocking or "pinned" not in (place_of(source), place_of(target)):
            return super().transfer(source, target, non_blocking)
        with unsimulated():
            values = source.clone()
            if place_of(target) == "device":
                self.note("upload", "copy")
                target.copy_(source)
                self._pending.append(partial(_check_unchanged, source, values))
            else:
                self.note("download", "copy")
                self._deliver_later(target, values)

    def _deliver_later(self, target, values):
        """Until the wait it holds what no result would."""
        is_flags = target.dtype == torch.bool
        target.fill_(math.nan if target.is_floating_point() else 1 if is_flags else -99)
        self._pending.append(partial(target.copy_, values))

    def _run_kernel(self, kernel, *args, **options):
        # Inside an operation of our own, that is what is checked and counted.
        is_launched_directly = _get_current_dispatch_mode() is not None
        if is_launched_directly and any(place_of(each) == "host" for each in tensors_in(args)):
            raise BrokenRuleError(f"{kernel.__name__} was given the host's memory")

        def to_write_later(tensor):
            if place_of(tensor) != "pinned":
                return tensor
            self._deliver_later(tensor, values := tensor.clone())
            return values

        def run():
            # A GPU computes with infinities, and in lanes that are masked, without a word.
            with unsimulated(), np.errstate(all="ignore"), _language_patched_once():
                _interpret(kernel, *tree_map_only(torch.Tensor, to_write_later, args), **options)

        run()
        if is_launched_directly:
            self.launch(kernel.__name__, run)

    @contextmanager
    def _capture(self, graph, **options):
        self.wait("the start of a capture")
        self._capturing = graph.work
        try:
            yield
        finally:
            self._capturing = None

    @contextmanager
    def rules(self):
        stream = SimpleNamespace(synchronize=partial(self.wait, "synchronize"))
        card = SimpleNamespace(memory_clock_rate=10_501_000, memory_bus_width=384, major=8, minor=9)
        functions = {
            "CUDAGraph": partial(_Graph, self),
            "Event": partial(_Event, self),
            "Stream": lambda: stream,
            "current_stream": lambda device=None: stream,
            "stream": nullcontext,
            "graph": self._capture,
            "graph_pool_handle": object,
            "is_current_stream_capturing": lambda: self._capturing is not None,
            "set_device": lambda device: None,
            "set_sync_debug_mode": lambda mode: None,
            "mem_get_info": lambda device=None: (2**34, 2**34),
            "get_device_name": lambda device=None: "A simulated GPU",
            "get_device_capability": lambda device=None: (card.major, card.minor),
            "get_device_properties": lambda device=None: card,
        }
        with ExitStack() as stack:
            stack.enter_context(patch.multiple(torch.cuda, **functions))
            stack.enter_context(
                patch.object(InterpretedFunction, "run", lambda *a, **k: self._run_kernel(*a, **k))
            )
            # It checks every sum of integers for overflow, and then drops the verdict.
            options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
            stack.enter_context(patch.object(interpreter.interpreter_builder, "options", options))
            stack.enter_context(super().rules())
            yield


def _language_patched_once():
    """The interpreter does it anew at each call of a helper, which is most of a kernel's time."""
    patch_language, scopes = interpreter._patch_lang, {}

    def once(function):
        is_tritons_own = function.__module__.startswith("triton")
        if is_tritons_own not in scopes:
            scopes[is_tritons_own] = patch_language(function)
        return scopes[is_tritons_own]

    return patch.object(interpreter, "_patch_lang", once)


def _check_unchanged(source, values):
    if source.numpy().tobytes() != values.numpy().tobytes():
        raise BrokenRuleError("pinned memory was changed while the device may have been reading it")


class _Graph:
    """It repeats the captured work on the same memory. The Python around that does not run."""

    def __init__(self, simulated):
        self._simulated, self.work = simulated, []

    def replay(self):
        self._simulated.note("launch", "graph")
        with unsimulated():
            for again in self.work:
                again()


class _Event:
    def __init__(self, simulated, enable_timing):
        self._simulated = simulated

    def record(self):
        self._time, self._waits = time.perf_counter(), self._simulated.waits

    def query(self):
        return self._simulated.waits > self._waits

    def elapsed_time(self, later):
        if not later.query():
            raise BrokenRuleError("an event was read before the device had reached it")
        return (later._time - self._time) * 1000
