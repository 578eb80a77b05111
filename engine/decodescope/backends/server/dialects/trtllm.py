"""TensorRT-LLM's trtllm-serve. It refuses any field that it does not know."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from decodescope.backends.server.dialects.dialect import Dialect
from decodescope.backends.server.dialects.gpu_server import GpuServer
from decodescope.backends.server.dialects.request import Request
from decodescope.protocols.chunk import Chunk, decoded


class _Choice(msgspec.Struct):
    avg_decoded_tokens_per_iter: float | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None


_decoder = msgspec.json.Decoder(_Event, strict=False)


class Trtllm(GpuServer):
    kind = "trtllm"
    title = "trtllm-serve"
    owner = "tensorrt_llm"
    grammar_formats = ("json", "gbnf", "regex")
    logprobs = "taken before the sampler, and either before or after the grammar's mask"
    no_top_k = 0
    shortest_cached = 0
    metrics: ClassVar[Mapping[str, str]] = {
        "waiting": "trtllm_num_requests_waiting",
        "running": "trtllm_num_requests_running",
        "kv_usage": "trtllm_kv_cache_utilization",
        "drafted": "trtllm_spec_decode_num_draft_tokens_total",
        "accepted": "trtllm_spec_decode_num_accepted_tokens_total",
    }

    def metrics_route(self) -> str:
        return f"{self.address.root}/prometheus/metrics"

    def prefill_fields(self) -> dict[str, Any]:
        return Dialect.prefill_fields(self)

    def grammar_fields(self, request: Request) -> dict[str, Any]:
        grammar = request.spec.grammar
        assert grammar
        if grammar.format == "json":
            return super().grammar_fields(request)
        kind = "regex" if grammar.format == "regex" else "ebnf"
        return {"response_format": {"type": kind, kind: grammar.text}}

    def add_figures(self, chunk: Chunk, event: bytes) -> None:
        choices = decoded(_decoder, event).choices
        # Without speculation it is 1.
        if choices and (length := choices[0].avg_decoded_tokens_per_iter or 1) > 1:
            chunk.add_figures(acceptance_length=length)
