"""What Apple's GPU adds: it has no float64."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch

from simulated.memory import BrokenRuleError, SimulatedDevice


class SimulatedMps(SimulatedDevice):
    def __init__(self):
        super().__init__("mps")

    def check_result(self, tensor):
        if tensor.dtype == torch.float64:
            raise BrokenRuleError("MPS has no float64")
        super().check_result(tensor)

    @contextmanager
    def rules(self):
        functions = {
            "synchronize": partial(self.wait, "synchronize"),
            "driver_allocated_memory": lambda: 0,
        }
        with patch.multiple(torch.mps, **functions), super().rules():
            yield
