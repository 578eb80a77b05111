"""The order of a sampler's stages, as `--order` gives it."""

from collections.abc import Iterable
from functools import lru_cache

from decodescope.sampling.samplers import ORDERS, SAMPLER_STAGES, order_words
from decodescope.sampling.stages import STAGES

LLAMA_CPP_ORDER = (
    *("logit_bias", "penalties", "dry", "top_n_sigma", "top_k", "typical_p", "top_p", "min_p"),
    *("xtc", "temperature", "mirostat"),
)


@lru_cache(64)
def full_order(order: str | None) -> tuple[str, ...]:
    """Every stage, from a stack's name or from a list of stages."""
    name = (order or "transformers").lower()
    if name == "llama.cpp":
        return LLAMA_CPP_ORDER
    named = ORDERS.get(name) or order_words(name)
    if not set(SAMPLER_STAGES) <= set(named) <= set(STAGES) or len(set(named)) < len(named):
        others = ", ".join(stage for stage in STAGES if stage not in SAMPLER_STAGES)
        raise ValueError(
            f"should be {', '.join(ORDERS)}, or a list of {', '.join(SAMPLER_STAGES)} and any of "
            f"{others}"
        )
    if "mirostat" in named[:-1]:
        raise ValueError("should have mirostat last, since that stage also draws the token")
    return (*_completed([stage for stage in named if stage != "mirostat"], STAGES), "mirostat")


def complete_order(names: Iterable[str]) -> str:
    """The value of `--order` for some of the stages. The rest go where llama.cpp has them."""
    named = list(dict.fromkeys(order_words(",".join(names))))
    if named == [stage for stage in LLAMA_CPP_ORDER if stage in named]:
        return "llama.cpp"
    return ",".join(_completed(named, LLAMA_CPP_ORDER))


def _completed(named: list[str], usual: Iterable[str]) -> list[str]:
    """Each missing stage goes just after the last of those that usually come before it."""
    order, position = list(named), 0
    for stage in usual:
        if stage not in order and stage != "mirostat":
            order.insert(position, stage)
        if stage in order:
            position = max(position, order.index(stage) + 1)
    return order
