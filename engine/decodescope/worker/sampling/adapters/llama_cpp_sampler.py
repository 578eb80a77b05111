"""llama.cpp's sampler chain, which runs on the host, one row at a time."""

import ctypes
import weakref
from typing import Any

import llama_cpp
import numpy as np
import torch
from torch import Tensor

from decodescope.sampling.samplers import SamplingParams
from decodescope.worker.models.llama_cpp.library import CANDIDATE


class LlamaCppSampler:
    def __init__(self) -> None:
        self._chains: dict[SamplingParams, Any] = {}

    def __call__(
        self, logits: Tensor, params: SamplingParams, generator: torch.Generator
    ) -> Tensor:
        if params not in self._chains:
            seed = torch.randint(2**31, (), generator=generator, device=generator.device)
            self._chains[params] = self._chain(params, int(seed))
        chain, (rows, width) = self._chains[params], logits.shape
        data = np.zeros((rows, width), CANDIDATE)
        data["id"], data["logit"] = np.arange(width), logits.cpu().numpy()
        address, tokens = data.ctypes.data, []
        for row in range(rows):
            pointer = ctypes.cast(address + row * data.strides[0], llama_cpp.llama_token_data_p)
            candidates = llama_cpp.llama_token_data_array(pointer, width, -1, False)
            reference: Any = ctypes.byref(candidates)
            llama_cpp.llama_sampler_apply(chain, reference)
            tokens.append(candidates.data[candidates.selected].id)
        return torch.tensor(tokens, device=logits.device)

    def _chain(self, params: SamplingParams, seed: int) -> Any:
        chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        weakref.finalize(self, llama_cpp.llama_sampler_free, chain)
        for stage in (
            llama_cpp.llama_sampler_init_top_k(params.top_k),
            llama_cpp.llama_sampler_init_top_p(params.top_p, 1),
            llama_cpp.llama_sampler_init_min_p(params.min_p, 1),
            llama_cpp.llama_sampler_init_temp(params.temperature),
            llama_cpp.llama_sampler_init_dist(seed),
        ):
            llama_cpp.llama_sampler_chain_add(chain, stage)
        return chain
