"""What each stack does with a grammar and a sampler; docs/stacks.md has the sources."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from decodescope.grammar.engines import GRAMMAR_ENGINES

StackName = Literal["llama.cpp", "ollama", "vllm", "sglang", "transformers"]


class Stack(NamedTuple):
    title: str
    # None if it has none of its own.
    engine: str | None
    strategy: Literal["mask-first", "sample-first"]
    order: str
    # Where they differ from leaving the distribution as it is.
    defaults: dict[str, float]
    penalty_window: int | None = None
    # Whether its presence and frequency penalties count the prompt's tokens.
    penalizes_prompt: bool = False
    # Whether its repetition penalty does.
    penalizes_prompt_repeats: bool = True


STACKS: dict[StackName, Stack] = {
    "llama.cpp": Stack(
        "llama.cpp",
        "llama.cpp",
        "sample-first",
        "llama.cpp",
        {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
        penalty_window=64,
        penalizes_prompt=True,
    ),
    "ollama": Stack(
        "Ollama",
        "llama.cpp",
        "mask-first",
        "llama.cpp",
        {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1},
        penalty_window=64,
        penalizes_prompt=True,
    ),
    "vllm": Stack("vLLM", "xgrammar", "mask-first", "vllm", {}),
    "sglang": Stack(
        "SGLang", "xgrammar", "mask-first", "sglang", {}, penalizes_prompt_repeats=False
    ),
    "transformers": Stack(
        "transformers", None, "mask-first", "transformers", {"temperature": 0, "top_k": 50}
    ),
}
# On its /v1 routes these replace even a Modelfile's values.
OLLAMAS_ROUTE_DEFAULTS = {
    "openai": {"temperature": 1.0, "top_p": 1.0},
    "responses": {"temperature": 1.0},
}
_XGRAMMAR_FORMATS = re.compile(
    "email|date|time|date-time|duration|ipv[46]|hostname|uuid|uri(-reference|-template)?|(relative-)?json-pointer"
)


def engine_of(stack: StackName, grammar_format: str, text: str) -> str | None:
    """None where the stack has no engine for this format."""
    engine = STACKS[stack].engine
    if engine and grammar_format not in GRAMMAR_ENGINES[engine].formats:
        return None
    with suppress(ValueError, RecursionError):
        if (stack, grammar_format) == ("vllm", "json") and _is_past_xgrammar(text):
            return "llguidance"
    return engine


@lru_cache(64)
def _is_past_xgrammar(text: str) -> bool:
    return any(map(_makes_vllm_fall_back, _objects_in(json.loads(text))))


def _objects_in(value: Any) -> Iterator[dict[str, Any]]:
    """vLLM takes each for a schema, even under `default` or `examples`."""
    if isinstance(value, dict):
        yield value
        for inner in value.values():
            for item in inner if isinstance(inner, list) else [inner]:
                yield from _objects_in(item)


def _makes_vllm_fall_back(part: dict[str, Any]) -> bool:
    declared = part.get("type")
    types = set(map(str, declared if isinstance(declared, list) else [declared]))
    by_type = {
        "number": "multipleOf" in part,
        "integer": "multipleOf" in part,
        "array": part.keys() & {"uniqueItems", "contains", "minContains", "maxContains"},
        "string": _is_shaped_and_bounded(part)
        or not _XGRAMMAR_FORMATS.fullmatch(str(part.get("format", "date"))),
        "object": _has_rival_rules_for_keys(part),
    }
    has_branches = isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1
    return has_branches or any(by_type.get(name) for name in types)


def _is_shaped_and_bounded(part: Any) -> bool:
    keys = set(part) if isinstance(part, dict) else set()
    return bool(keys & {"pattern", "format"} and keys & {"minLength", "maxLength"})


def _has_rival_rules_for_keys(part: dict[str, Any]) -> bool:
    patterns = part.get("patternProperties")
    if "propertyNames" not in part:
        return isinstance(patterns, dict) and ("properties" in part or len(patterns) > 1)
    has_rest = part.get("unevaluatedProperties", True) is not True
    has_others = "properties" in part or "patternProperties" in part
    return bool(has_others or has_rest or _is_shaped_and_bounded(part["propertyNames"]))
