"""Stands our kernels in for a model's norms and rotary embedding, while its graphs are captured.

At small batches these are most of a step's kernels. Families differ in ways that a name does not
show, so a kernel is used only where it gives what the model's own code does.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_ROTARY = "apply_rotary_pos_emb"


@contextmanager
def fused_layers(model: torch.nn.Module) -> Iterator[None]:
    from decodescope.worker.gpu_kernels.layers import normalise, rotate

    with ExitStack() as patches:
        for layer in model.modules():
            epsilon = getattr(layer, "variance_epsilon", None) or getattr(layer, "eps", None)
            weight = getattr(layer, "weight", None)
            if type(layer).__name__.endswith("RMSNorm") and epsilon and weight is not None:
                forms = [
                    partial(normalise, weight=weight, epsilon=epsilon, adds_one=adds_one)
                    for adds_one in (False, True)
                ]
                patches.enter_context(patch.object(layer, "forward", _Fused(layer.forward, forms)))
        for source in {sys.modules[type(layer).__module__] for layer in model.modules()}:
            if own := getattr(source, _ROTARY, None):
                patches.enter_context(patch.object(source, _ROTARY, _Fused(own, [rotate])))
        yield


class _Fused:
    """Calls the first of the kernels that agrees with a function, or else that function."""

    def __init__(self, function: Callable[..., Any], kernels: Sequence[Callable[..., Any]]) -> None:
        self._function, self._kernels = function, kernels
        self._chosen: dict[tuple[torch.Size, ...], Callable[..., Any]] = {}

    def __call__(self, *tensors: Any, **options: Any) -> Any:
        if options or not all(isinstance(each, Tensor) for each in tensors):
            return self._function(*tensors, **options)
        shapes = tuple(each.shape for each in tensors)
        if shapes not in self._chosen:
            self._chosen[shapes] = self._choose([torch.randn_like(each) for each in tensors])
        return self._chosen[shapes](*tensors)

    def _choose(self, examples: list[Tensor]) -> Callable[..., Any]:
        expected = tree_leaves(self._function(*examples))
        for kernel in self._kernels:
            # A kernel refuses the arguments that are not its own.
            with suppress(TypeError, ValueError):
                actual = tree_leaves(kernel(*examples))
                if all(map(_agree, actual, expected)):
                    return kernel
        return self._function


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    allowed = max(torch.finfo(actual.dtype).eps, 1e-6) * expected.float().norm()
    return bool((actual.float() - expected.float()).norm() <= allowed)
