"""What vLLM, SGLang and trtllm-serve all add to OpenAI's API."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, ClassVar

from decodescope.backends.server.dialects.dialect import EXTRA_SAMPLING, Ask, Dialect
from decodescope.backends.server.dialects.request import Request
from decodescope.grammar.formats import GrammarFormat


class GpuServer(Dialect):
    grammar_formats: ClassVar[tuple[GrammarFormat, ...]] = ("json", "gbnf", "lark", "regex")
    counts_as_it_goes = True
    has_min_tokens = has_ignore_eos = keeps_compiled_grammars = True
    shortest_cached: int | None = None
    # The top_k that keeps every token.
    no_top_k: ClassVar[int] = -1

    def caveats(self, request: Request) -> list[str]:
        return []

    def start_cold(self, ask: Ask) -> bool:
        """The run's requests share a salt that no earlier one had."""
        return self.shortest_cached is None

    def prefill_fields(self) -> dict[str, Any]:
        if self.limited_to:
            return super().prefill_fields()
        return {"continue_final_message": True, "add_generation_prompt": False}

    def tools(self, request: Request) -> Sequence[dict[str, Any]]:
        """A tool that is not strict gets any arguments, whatever the choice."""
        is_pasted = any(field.key == "tool_choice" for field in self.written_fields(request))
        if not request.spec.tool_choice or is_pasted:
            return request.spec.tools
        return [
            tool | {"function": tool["function"] | {"strict": tool["function"].get("strict", True)}}
            for tool in request.spec.tools
        ]

    def extras(self, request: Request) -> dict[str, Any]:
        fields = request.given(*EXTRA_SAMPLING)
        return fields | ({"top_k": self.no_top_k} if fields.get("top_k") == 0 else {})

    def own_fields(self, request: Request) -> dict[str, Any]:
        if request.is_infill and not self.fills_in():
            raise self.lacks("an infill", "Send a raw prompt with the model's FIM tokens in it")
        fields = super().own_fields(request) | {
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "ignore_eos": request.ignores_eos,
            "min_tokens": 0 if request.has_fixed_length else request.spec.min_tokens,
        }
        if request.salt and self.shortest_cached is None:
            fields["cache_salt"] = request.salt
        return fields

    def fills_in(self) -> bool:
        return False


def by_position(histogram: list[int] | None) -> list[int] | None:
    """From how many rounds accepted 0, 1, 2, … drafts, how many accepted more than that."""
    return list(accumulate(reversed(histogram[1:])))[::-1] if histogram else None
