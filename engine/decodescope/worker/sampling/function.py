"""Finds a sampler by its name, and calls it as the one function that a user would write."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from decodescope.errors import DecodescopeError, SamplerError
from decodescope.sampling.samplers import OURS, SamplingParams, why_sampler_missing
from decodescope.worker.sampling import ours
from decodescope.worker.sampling.adapters.user_file import describe_failure, load_user_sampler

# sample(logits, *, temperature, top_k, top_p, min_p, generator) -> token ids
SampleFunction: TypeAlias = Callable[..., Any]


def row_by_row(
    sample: Callable[[Tensor, SamplingParams, torch.Generator], Tensor],
) -> SampleFunction:
    """Lets a sampler that takes only scalar settings serve rows whose settings differ."""

    def grouped(logits: Tensor, *, generator: torch.Generator, **settings: Any) -> Tensor:
        if not any(isinstance(value, Tensor) for value in settings.values()):
            return sample(logits, SamplingParams(**settings), generator)
        columns = [
            torch.as_tensor(settings[name]).cpu().double().expand(len(logits))
            for name in SamplingParams._fields
        ]
        kinds, kind_of_row = torch.stack(columns, 1).unique(dim=0, return_inverse=True)
        tokens = torch.empty(len(logits), dtype=torch.long, device=logits.device)
        for kind, (temperature, top_k, top_p, min_p) in enumerate(kinds.tolist()):
            rows = (kind_of_row == kind).nonzero()[:, 0].to(logits.device)
            tokens[rows] = sample(
                logits[rows], SamplingParams(temperature, int(top_k), top_p, min_p), generator
            )
        return tokens

    return grouped


def load_sampler(name: str, order: tuple[str, ...], device: torch.device) -> SampleFunction:
    if missing := why_sampler_missing(name):
        raise DecodescopeError(missing)
    if name == OURS:
        return row_by_row(partial(ours.sample, order=order))
    if name == "transformers":
        from decodescope.worker.sampling.adapters import transformers_sampler

        return row_by_row(transformers_sampler.sample)
    if name == "llama.cpp":
        from decodescope.worker.sampling.adapters.llama_cpp_sampler import LlamaCppSampler

        return row_by_row(LlamaCppSampler())
    if name == "flashinfer":
        if device.type != "cuda":
            raise DecodescopeError("flashinfer needs a CUDA device. Choose another sampler.")
        from decodescope.worker.sampling.adapters import flashinfer_sampler

        return flashinfer_sampler.sample
    return load_user_sampler(name)


def as_arguments(params: list[SamplingParams], device: torch.device) -> dict[str, Any]:
    """Each setting as a number, or as a tensor where the rows differ."""
    return {
        name: values[0] if len(set(values)) == 1 else torch.tensor(values, device=device)
        for name, values in zip(SamplingParams._fields, zip(*params, strict=True), strict=True)
    }


def call_sampler(sample: SampleFunction, logits: Tensor, **settings: Any) -> Tensor:
    """Its tokens, whose values are still the caller's to check."""
    try:
        tokens = sample(logits, **settings)
    except (Exception, SystemExit) as error:
        raise SamplerError(f"The sampler raised {describe_failure(error)}") from error
    try:
        tokens = torch.as_tensor(tokens)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SamplerError(
            f"The sampler returned {type(tokens).__name__}, not token ids."
        ) from error
    if tokens.shape != logits.shape[:1]:
        raise SamplerError(
            f"The sampler returned the shape {list(tokens.shape)} for a batch of {len(logits):,}. "
            "It should return one id a row, shaped [batch]."
        )
    if tokens.is_floating_point() or tokens.dtype == torch.bool:
        raise SamplerError(f"The sampler returned {tokens.dtype}. Token ids are integers.")
    return tokens.to(logits.device, torch.long)
