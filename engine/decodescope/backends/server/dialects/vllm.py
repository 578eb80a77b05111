"""vLLM."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from decodescope.backends.server.dialects.chunk import Chunk, Count, Duration
from decodescope.backends.server.dialects.dialect import Ask
from decodescope.backends.server.dialects.gpu_server import GpuServer, by_position
from decodescope.backends.server.dialects.openai import Event
from decodescope.backends.server.dialects.request import Request
from decodescope.sampling.samplers import ORDERS


class _Speculation(msgspec.Struct):
    num_spec_steps: Count | None = None
    num_draft_tokens: Count | None = None
    num_accepted_draft_tokens: Count | None = None
    acceptance_histogram: list[Count] | None = None


class _Metrics(msgspec.Struct):
    queue_time_ms: Duration | None = None
    # From when the request was scheduled.
    time_to_first_token_ms: Duration | None = None
    generation_time_ms: Duration | None = None
    speculative_decoding: _Speculation | None = None


class _Event(Event):
    metrics: _Metrics | None = None


class Vllm(GpuServer):
    kind = owner = "vllm"
    title = "vLLM"
    grammar_formats = (*GpuServer.grammar_formats, "structural_tag")
    order = ORDERS["vllm"]
    logprobs = (
        "taken after the grammar's mask and before temperature, unless --logprobs-mode is set"
    )
    decoder = msgspec.json.Decoder(_Event)
    metrics: ClassVar[Mapping[str, str]] = {
        "waiting": "vllm:num_requests_waiting",
        "running": "vllm:num_requests_running",
        "kv_usage": "vllm:kv_cache_usage_perc",
        "rounds": "vllm:spec_decode_num_drafts_total",
        "drafted": "vllm:spec_decode_num_draft_tokens_total",
        "accepted": "vllm:spec_decode_num_accepted_tokens_total",
        "by_position": "vllm:spec_decode_num_accepted_tokens_per_pos_total",
    }

    def look_around(self, ask: Ask) -> None:
        answer = ask(f"{self.address.root}/version").parsed(dict[str, str]) or {}
        self.info = self.info.model_copy(update={"version": answer.get("version")})

    def grammar_fields(self, request: Request) -> dict[str, Any]:
        grammar = request.spec.grammar
        assert grammar
        if grammar.format == "json":
            return {"structured_outputs": {"json": request.schema}}
        if grammar.format == "structural_tag":
            return {"response_format": request.schema}
        field = "regex" if grammar.format == "regex" else "grammar"
        return {"structured_outputs": {field: grammar.text}}

    def chunk_of(self, event: _Event) -> Chunk:
        chunk = super().chunk_of(event)
        if metrics := event.metrics:
            drafts = metrics.speculative_decoding or _Speculation()
            chunk.figures = (chunk.figures or {}) | {
                "server_queue_ms": metrics.queue_time_ms,
                "server_prefill_ms": metrics.time_to_first_token_ms,
                "server_decode_ms": metrics.generation_time_ms,
                "rounds": drafts.num_spec_steps,
                "drafted": drafts.num_draft_tokens,
                "accepted": drafts.num_accepted_draft_tokens,
                "by_position": by_position(drafts.acceptance_histogram),
            }
        return chunk
