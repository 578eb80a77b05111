"""A device whose tensors are really the CPU's, and the rules that every GPU has for them."""

from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

# The size or the value of their results must reach the host.
_WAITING = {
    *("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"),
    *("nonzero", "nonzero_numpy", "masked_select", "bincount", "_unique2", "unique_dim"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class BrokenRuleError(RuntimeError):
    """What the real device would refuse, or would get wrong."""


class Action(NamedTuple):
    stage: str | None
    # "launch", "upload", "download" or "wait".
    kind: str
    name: str


@contextmanager
def unsimulated():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def place_of(tensor):
    """It is "device", "pinned" or "host", and belongs to the storage, so views share it."""
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "place", "host")


def put(tensor, place):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().place = place
    return tensor


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


class SimulatedDevice:
    def __init__(self, name):
        self.device = torch.device(name)
        self.stage = None
        self.actions = []
        # The largest tensor that one operation has made, in bytes.
        self.largest_result = 0
        # Set while an operation makes a tensor on the device out of nothing.
        self.is_creating = False

    @contextmanager
    def rules(self):
        with _Placement(self), _Operations(self):
            yield

    def is_named_by(self, device):
        is_a_name = isinstance(device, str | torch.device)
        return is_a_name and torch.device(device).type == self.device.type

    def note(self, kind, name):
        self.actions.append(Action(self.stage, kind, name))

    def wait(self, cause):
        self.note("wait", cause)

    def launch(self, name, again):
        """`again` repeats the work on the same memory."""
        self.note("launch", name)

    def check_result(self, tensor):
        self.largest_result = max(self.largest_result, tensor.nbytes)

    def check_operation(self, name):
        pass

    def transfer(self, source, target, non_blocking):
        self.note("upload" if place_of(target) == "device" else "download", "copy")
        self.wait("a blocking copy")
        with unsimulated():
            target.copy_(source)

    def move(self, tensor, to_device, dtype=None, non_blocking=False):
        if (place_of(tensor) == "device") == to_device:
            return tensor.to(dtype or tensor.dtype)
        with unsimulated():
            moved = torch.empty_like(tensor, dtype=dtype)
        put(moved, "device" if to_device else "pinned" if non_blocking else "host")
        if to_device:
            self.check_result(moved)
        self.transfer(tensor, moved, non_blocking)
        return moved


class _Placement(TorchFunctionMode):
    """Answers where a tensor is, and takes the calls that name a device."""

    def __init__(self, simulated):
        super().__init__()
        self._simulated = simulated

    def __torch_function__(self, function, types, args=(), kwargs=None):
        simulated, kwargs, name = self._simulated, dict(kwargs or {}), function.__name__
        first = args[0] if args else None
        is_there = isinstance(first, Tensor) and place_of(first) == "device"
        if name == "__get__" and is_there:
            asked = getattr(function.__self__, "__name__", "")
            if asked == "device":
                return simulated.device
            if asked in ("is_cpu", "is_cuda", "is_mps"):
                return asked == f"is_{simulated.device.type}"
        if name in ("numpy", "__array__") and is_there:
            raise BrokenRuleError("numpy cannot read the device's memory")
        if name in ("cpu", "tolist"):
            moved = simulated.move(first, to_device=False)
            with unsimulated():
                return function(moved)
        if name == "pin_memory":
            with unsimulated():
                return put(first.clone(), "pinned")
        if name == "to":
            return self._to(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return put(function(*args, **kwargs), "pinned")
        if not simulated.is_named_by(kwargs.get("device")):
            return function(*args, **kwargs)
        kwargs["device"] = "cpu"
        if name in ("tensor", "as_tensor"):
            return simulated.move(function(*args, **kwargs), to_device=True)
        simulated.is_creating = True
        try:
            return function(*args, **kwargs)
        finally:
            simulated.is_creating = False

    def _to(self, tensor, *args, **kwargs):
        if args and isinstance(args[0], Tensor):
            to_device = place_of(args[0]) == "device"
            return self._simulated.move(tensor, to_device, args[0].dtype)
        if kwargs.pop("copy", False):
            tensor = tensor.clone()
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is None:
            return tensor.to(*args, **kwargs)
        return self._simulated.move(
            tensor, self._simulated.is_named_by(device), dtype, non_blocking
        )


class _Operations(TorchDispatchMode):
    """Checks, counts and runs each operation that touches the device."""

    def __init__(self, simulated):
        super().__init__()
        self._simulated = simulated

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(operation, args, kwargs or {})

    def _run(self, operation, args, kwargs):
        simulated, name = self._simulated, operation.overloadpacket.__name__
        inputs = tensors_in((args, kwargs))
        if not simulated.is_creating and all(place_of(each) != "device" for each in inputs):
            return operation(*args, **kwargs)
        # A single number, or nothing at all, may come from the host.
        elsewhere = [
            each for each in inputs if place_of(each) != "device" and each.dim() and each.numel()
        ]
        if elsewhere and name == "copy_":
            simulated.transfer(args[1], args[0], non_blocking=any(args[2:]))
            return args[0]
        if elsewhere and name in _INDEXING and place_of(args[0]) == "device":
            simulated.wait("an index from the host")
        elif elsewhere and not simulated.is_creating:
            raise BrokenRuleError(f"{name} was given tensors of two devices")
        if name in _WAITING or _selects_by_flags(name, args):
            simulated.wait(name)
        simulated.check_operation(name)

        def run():
            if name == "histc":
                # Only the CPU's cannot count integers.
                return operation(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
            return operation(*args, **kwargs)

        result = run()
        known = {id(each.untyped_storage()) for each in inputs}
        made = {
            at: each
            for at, each in enumerate(tensors_in(result))
            if id(each.untyped_storage()) not in known
        }
        for each in made.values():
            simulated.check_result(put(each, "device"))

        def again():
            results = tensors_in(run())
            for at, each in made.items():
                each.copy_(results[at])

        changes_values = (
            operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags
        )
        if "empty" not in name and (made or changes_values):
            simulated.launch(name, again)
        return result


def _selects_by_flags(name, args):
    """Then the host must learn how many are set. Writing one number to them all needs no count."""
    if name == "where":
        return len(args) == 1
    if name not in _INDEXING or not any(each.dtype == torch.bool for each in tensors_in(args[1])):
        return False
    return name == "index" or len(args[1]) > 1 or place_of(args[2]) == "device"
