"""What is known of each sampler without importing it: its order, and its rule for ties."""

import re
from importlib.util import find_spec
from typing import Literal, NamedTuple

from decodescope.llama_cpp_build import why_llama_cpp_missing

OURS = "decodescope"
SAMPLER_STAGES = ("temperature", "top_k", "top_p", "min_p")
ORDERS = {
    "transformers": SAMPLER_STAGES,
    "vllm": ("temperature", "min_p", "top_k", "top_p"),
    # It applies top-k and top-p to the same distribution.
    "sglang": ("temperature", "top_p", "top_k", "min_p"),
    "llama.cpp": ("top_k", "top_p", "min_p", "temperature"),
}
# llama.cpp's names for stages.
OTHER_STAGE_NAMES = {"typ_p": "typical_p", "typical": "typical_p", "temp": "temperature"}
# At the k-th value: every tied token stays, exactly k stay, or whichever.
Ties = Literal["kept", "exact", "either"]


class SamplingParams(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class SamplerRule(NamedTuple):
    order: tuple[str, ...]
    ties: Ties

    def __str__(self) -> str:
        ties = {"kept": "ties kept", "exact": "exactly k", "either": "either rule for ties"}
        return f"{', '.join(self.order).replace('_', '-')}; {ties[self.ties]}"


class SamplerFacts(NamedTuple):
    rule: SamplerRule
    module: str
    package: str


SAMPLERS = {
    OURS: SamplerFacts(SamplerRule(SAMPLER_STAGES, "exact"), "torch", "torch"),
    "transformers": SamplerFacts(
        SamplerRule(SAMPLER_STAGES, "kept"), "transformers", "transformers"
    ),
    "llama.cpp": SamplerFacts(
        SamplerRule(ORDERS["llama.cpp"], "exact"), "llama_cpp", "llama-cpp-python"
    ),
    "flashinfer": SamplerFacts(
        SamplerRule(SAMPLER_STAGES, "either"), "flashinfer", "flashinfer-python"
    ),
}


def is_sampler_file(sampler: str) -> bool:
    return sampler not in SAMPLERS


def check_sampler_name(sampler: str) -> str:
    file, _, function = sampler.rpartition(":")
    if is_sampler_file(sampler) and not (file.lower().endswith(".py") and function.isidentifier()):
        raise ValueError(f"should be {', '.join(SAMPLERS)} or FILE.py:FUNCTION")
    return sampler


def order_words(order: str) -> tuple[str, ...]:
    words = re.findall(r"[^\s,;]+", order.lower().replace("-", "_"))
    return tuple(OTHER_STAGE_NAMES.get(word, word) for word in words)


def parse_order(order: str) -> tuple[str, ...]:
    """The order of the four stages that every sampler has."""
    named = ORDERS.get(order.lower()) or order_words(order)
    stages = tuple(stage for stage in named if stage in SAMPLER_STAGES)
    if sorted(stages) != sorted(SAMPLER_STAGES):
        raise ValueError(f"should be {', '.join(ORDERS)}, or a list of {', '.join(SAMPLER_STAGES)}")
    return stages


def rule_of(sampler: str, order: str | None = None, ties: Ties | None = None) -> SamplerRule:
    declared = (
        SamplerRule(SAMPLER_STAGES, "either")
        if is_sampler_file(sampler)
        else SAMPLERS[sampler].rule
    )
    return SamplerRule(parse_order(order) if order else declared.order, ties or declared.ties)


def why_sampler_missing(sampler: str) -> str | None:
    if is_sampler_file(sampler) or find_spec(SAMPLERS[sampler].module):
        return None
    if sampler == "llama.cpp":
        return why_llama_cpp_missing()
    return f"{sampler} is not installed. Install it with: pip install {SAMPLERS[sampler].package}"
