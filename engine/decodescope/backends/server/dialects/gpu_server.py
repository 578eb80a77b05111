"""What vLLM, SGLang and trtllm-serve all add to OpenAI's API."""

from itertools import accumulate
from typing import Any, ClassVar

from decodescope.backends.server.dialects.openai import OpenAI
from decodescope.backends.server.dialects.request import Request
from decodescope.grammar.formats import GrammarFormat


class GpuServer(OpenAI):
    grammar_formats: ClassVar[tuple[GrammarFormat, ...]] = ("json", "gbnf", "lark", "regex")
    counts_as_it_goes = True
    has_min_tokens = has_ignore_eos = True
    shortest_cached: ClassVar[int | None] = None
    # The top_k that keeps every token.
    no_top_k: ClassVar[int] = -1

    def caveats(self, request: Request) -> list[str]:
        return []

    def prefill_fields(self) -> dict[str, Any]:
        return {"continue_final_message": True, "add_generation_prompt": False}

    def own_fields(self, request: Request) -> dict[str, Any]:
        """All are sent, since the server takes those that are not from the model's files."""
        sampling = request.spec.sampling
        if request.is_infill and not self.fills_in():
            raise self.lacks("an infill", "Send a raw prompt with the model's FIM tokens in it")
        fields = super().own_fields(request) | {
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "top_k": sampling.top_k or self.no_top_k,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "ignore_eos": request.ignores_eos,
            "min_tokens": 0 if request.ignores_eos else request.spec.min_tokens,
        }
        if request.salt and self.shortest_cached is None:
            fields["cache_salt"] = request.salt
        return fields

    def fills_in(self) -> bool:
        return False


def by_position(histogram: list[int] | None) -> list[int] | None:
    """From how many rounds accepted 0, 1, 2, … drafts, how many accepted more than that."""
    return list(accumulate(reversed(histogram[1:])))[::-1] if histogram else None
