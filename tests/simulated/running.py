"""Lets the engine run on a simulated device, and tells what it did there in each step."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import _disable_current_modes
from transformers.modeling_layers import MtpModel

from decodescope.worker import environment
from decodescope.worker.decode import model_cache
from decodescope.worker.timing.clock import Clock
from simulated.memory import put


@contextmanager
def installed(simulated):
    """`simulated.steps` then has the actions of each step of the latest pass."""
    load_model, make_generator = model_cache.load_model, torch.Generator
    read_heads = MtpModel.from_pretrained
    start, enter, leave, end_step = Clock.__init__, Clock.__enter__, Clock.__exit__, Clock.end_step

    def load(spec, files, report):
        with _rules_set_aside():
            model = load_model(spec.model_copy(update={"device": "cpu"}), files, report)
        if spec.device != "cpu":
            move(model.module)
            model.device, model.devices = simulated.device, [simulated.device]
        return model

    def load_heads(module, device_map):
        with _rules_set_aside():
            heads = read_heads(module, device_map={"": "cpu"})
        return move(heads) if simulated.is_named_by(device_map[""]) else heads

    class Generator(make_generator):
        def __new__(cls, device="cpu"):
            return super().__new__(cls)

        def __init__(self, device="cpu"):
            self._named = torch.device(device)

        device = property(lambda self: self._named)

    def started(clock, *args):
        simulated.before_the_clock = simulated.actions
        start(clock, *args)
        simulated.steps, simulated.actions = [], []

    def entered(clock):
        simulated.stage = clock._stage
        enter(clock)

    def left(clock, *args):
        leave(clock, *args)
        simulated.stage = None

    def ended(clock):
        simulated.steps.append(simulated.actions)
        simulated.actions = []
        return end_step(clock)

    with ExitStack() as stack:
        for change in (
            patch.object(environment, "devices", lambda: [str(simulated.device), "cpu"]),
            patch.object(model_cache, "load_model", load),
            patch.object(MtpModel, "from_pretrained", load_heads),
            patch.object(torch, "Generator", Generator),
            patch.multiple(
                Clock, __init__=started, __enter__=entered, __exit__=left, end_step=ended
            ),
            simulated.rules(),
        ):
            stack.enter_context(change)
        yield simulated


@contextmanager
def _rules_set_aside():
    """Only ours, since transformers builds a model under a mode of its own."""
    with torch.overrides._pop_mode_temporarily(), _disable_current_modes():
        yield


def move(module):
    """To the simulated device, where `module.to` would have to swap every parameter."""
    for tensor in [*module.parameters(), *module.buffers()]:
        put(tensor, "device")
    return module
