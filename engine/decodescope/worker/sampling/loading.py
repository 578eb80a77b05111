"""Finds a sampler by its name, and holds it to the function's contract."""

import importlib.util
import sys
import traceback
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from decodescope.errors import DecodescopeError, SamplerError, first_line
from decodescope.sampling.samplers import OURS, why_sampler_missing
from decodescope.worker.sampling import ours
from decodescope.worker.sampling.function import SampleFunction, row_by_row


def load_sampler(name: str, order: tuple[str, ...], device: torch.device) -> SampleFunction:
    if missing := why_sampler_missing(name):
        raise DecodescopeError(missing)
    if name == OURS:
        return row_by_row(partial(ours.sample, order=order))
    if name == "transformers":
        from decodescope.worker.sampling import transformers_sampler

        return row_by_row(transformers_sampler.sample)
    if name == "llama.cpp":
        from decodescope.worker.sampling.llama_cpp_sampler import LlamaCppSampler

        return row_by_row(LlamaCppSampler())
    if name == "flashinfer":
        if device.type != "cuda":
            raise DecodescopeError("flashinfer needs a CUDA device. Choose another sampler.")
        from decodescope.worker.sampling import flashinfer_sampler

        return flashinfer_sampler.sample
    return _from_file(name)


def call_sampler(sample: SampleFunction, logits: Tensor, **settings: Any) -> Tensor:
    """Its tokens, whose values are still the caller's to check."""
    try:
        tokens = sample(logits, **settings)
    except (Exception, SystemExit) as error:
        raise SamplerError(f"The sampler raised {_describe(error)}") from error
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


def _from_file(name: str) -> SampleFunction:
    """Read afresh each time, since its author is editing it."""
    file, _, function = name.rpartition(":")
    path = Path(file).expanduser().absolute()
    found = importlib.util.spec_from_file_location("decodescope_user_sampler", path)
    if not found or not path.is_file():
        raise DecodescopeError(f"There is no sampler file {file}.")
    sys.modules[found.name] = module = importlib.util.module_from_spec(found)
    # As for a script, its neighbours can be imported.
    sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise DecodescopeError(f"{file} cannot be loaded: {_describe(error)}") from error
    if not callable(sample := getattr(module, function, None)):
        raise DecodescopeError(f"{file} has no function named {function}.")
    return sample  # type: ignore[no-any-return]


def _describe(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    place = f", at line {frames[0].lineno} of {Path(frames[0].filename).name}" if frames else ""
    return f"{type(error).__name__}: {first_line(error).rstrip('.')}{place}."
