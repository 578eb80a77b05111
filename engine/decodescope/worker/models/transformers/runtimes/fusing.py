"""Stands our kernels in for a model's own small layers, while its graphs are captured.

At small batches, norms and rotary embeddings are most of a step's kernels. Families differ in ways
that a name does not show, so each kernel is tried against the model's own code first.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from decodescope.worker.models.transformers.runtimes.attention import in_place_of_eager

_ROTARY, _ATTENTION = "apply_rotary_pos_emb", "eager_attention_forward"


@contextmanager
def fused_layers(model: Any) -> Iterator[None]:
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
            if original := getattr(source, _ROTARY, None):
                patches.enter_context(patch.object(source, _ROTARY, _Fused(original, [rotate])))
            # A family that can use FlashAttention passes on all that its own attention needs.
            if model._supports_flash_attn and (original := getattr(source, _ATTENTION, None)):
                patches.enter_context(patch.object(source, _ATTENTION, in_place_of_eager(original)))
        yield


class _Fused:
    """Calls the kernel that agrees best with a function, or that function if none agrees."""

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
        chosen, least = self._function, math.inf
        for kernel in self._kernels:
            # A kernel refuses the arguments that are not its own.
            with suppress(TypeError, ValueError):
                error = sum(map(_error, tree_leaves(kernel(*examples)), expected))
                if error < least:
                    chosen, least = kernel, error
        return chosen


def _error(actual: Tensor, expected: Tensor) -> float:
    """The mean relative error, or infinity if any one value is off by more than rounding."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    errors = (actual.float() - expected.float()).abs() / (1 + expected.float().abs())
    is_rounding = errors.max() <= 4 * max(torch.finfo(actual.dtype).eps, 1e-6)
    return float(errors.mean()) if is_rounding else math.inf
