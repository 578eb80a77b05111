"""Compiles each Triton kernel for these compute capabilities, with no GPU, and lists them."""

import json
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from decodescope.worker.gpu_kernels import attention, layers, probe, sampler


def call_each_kernel():
    """With the sizes and types of Llama 3 8B."""
    logits, settings = torch.zeros(1, 128_256), torch.zeros(1, 9, dtype=torch.float64)
    masked = sampler.apply_masks(logits, torch.zeros(1, 16_032, dtype=torch.uint8))
    sampler.greedy(logits)
    tokens = sampler.sample(logits, settings[:, 1:], settings[:, 0])
    empty = torch.empty
    with patch.object(torch, "empty", lambda *size, pin_memory, **options: empty(*size, **options)):
        probe.launch(logits, tokens, masked, logits)
    zeros = partial(torch.zeros, dtype=torch.bfloat16)
    query, cache, angles = zeros(1, 32, 1, 128), zeros(1, 8, 1024, 128), zeros(1, 1, 128)
    attention.attend(query, cache, cache, zeros(1, 1, 1, 1024), 0.1, tokens[None], 50.0, zeros(32))
    layers.normalise(zeros(1, 4096), weight=zeros(4096), epsilon=1e-5, adds_one=False)
    layers.rotate(query, cache[:, :, :1], angles, angles)


def compile_for(capability):
    compiled, run = set(), JITFunction.run

    def only_compile(kernel, *args, **options):
        if run(kernel, *args, **options | {"warmup": True}).asm["cubin"]:
            compiled.add(kernel.__name__)

    gpu = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda device: None,
    )
    driver.set_active(gpu)
    with patch.object(JITFunction, "run", only_compile):
        call_each_kernel()
    return sorted(compiled)


print(json.dumps({capability: compile_for(int(capability)) for capability in sys.argv[1:]}))
