"""vLLM."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from decodescope.backends.server.dialects.dialect import Ask, Rendering, Tokens
from decodescope.backends.server.dialects.gpu_server import GpuServer, by_position
from decodescope.backends.server.dialects.request import Request
from decodescope.protocols.chunk import Chunk, Count, Duration, decoded
from decodescope.protocols.protocol import Body, Protocol
from decodescope.sampling.samplers import ORDERS

_OF_A_PROMPT = (
    *("prompt", "messages", "tools", "chat_template_kwargs", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
)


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


class _Event(msgspec.Struct):
    metrics: _Metrics | None = None


_decoder = msgspec.json.Decoder(_Event, strict=False)


class Vllm(GpuServer):
    kind = owner = "vllm"
    title = "vLLM"
    grammar_formats = (*GpuServer.grammar_formats, "structural_tag")
    order = ORDERS["vllm"]
    logprobs = (
        "taken after the grammar's mask and before temperature, unless --logprobs-mode is set"
    )
    metrics: ClassVar[Mapping[str, str]] = {
        "waiting": "vllm:num_requests_waiting",
        "running": "vllm:num_requests_running",
        "kv_usage": "vllm:kv_cache_usage_perc",
        "rounds": "vllm:spec_decode_num_drafts_total",
        "drafted": "vllm:spec_decode_num_draft_tokens_total",
        "accepted": "vllm:spec_decode_num_accepted_tokens_total",
        "by_position": "vllm:spec_decode_num_accepted_tokens_per_pos_total",
        "ended": "vllm:request_prefill_time_seconds_count",
        "first_tokens": "vllm:time_to_first_token_seconds_count",
        "output_tokens": "vllm:generation_tokens_total",
        "prompt_tokens": "vllm:prefix_cache_queries_total",
        "cached_tokens": "vllm:prefix_cache_hits_total",
        "prefill_seconds": "vllm:request_prefill_time_seconds_sum",
        "preemptions": "vllm:num_preemptions_total",
        "decode_seconds": "vllm:request_decode_time_seconds_sum",
    }

    def read_facts(self, ask: Ask) -> None:
        answer = ask(f"{self.address.root}/version").parsed(dict[str, str]) or {}
        self.info = self.info.model_copy(update={"version": answer.get("version")})

    def render(self, ask: Ask, protocol: Protocol, body: Body) -> Rendering | None:
        root, model = self.address.root, {"model": self.model.id}
        prompt = {name: value for name, value in body.items() if name in _OF_A_PROMPT}
        if not (tokens := ask(f"{root}/tokenize", prompt | model).parsed(Tokens)):
            return None
        text = ask(f"{root}/detokenize", {"tokens": tokens.tokens} | model).parsed(dict[str, Any])
        return Rendering(str((text or {}).get("prompt", "")), tokens.tokens)

    def caveats(self, request: Request) -> list[str]:
        caveat = (
            "vLLM holds text back while a stop string could still follow. Each token has its "
            "own time, but its text may be shown on a later one."
        )
        return [caveat] if request.stops and not self.limited_to else []

    def own_fields(self, request: Request) -> dict[str, Any]:
        # Otherwise it sends no event for a token whose text it holds back.
        return super().own_fields(request) | {"return_token_ids": True}

    def grammar_fields(self, request: Request) -> dict[str, Any]:
        grammar = request.spec.grammar
        assert grammar
        if grammar.format == "json" and self.limited_to:
            return super().grammar_fields(request)
        if grammar.format == "json":
            return {"structured_outputs": {"json": request.schema}}
        if grammar.format == "structural_tag":
            return {"response_format": request.schema}
        field = "regex" if grammar.format == "regex" else "grammar"
        return {"structured_outputs": {field: grammar.text}}

    def add_figures(self, chunk: Chunk, event: bytes) -> None:
        if metrics := decoded(_decoder, event).metrics:
            drafts = metrics.speculative_decoding or _Speculation()
            chunk.add_figures(
                server_queue_ms=metrics.queue_time_ms,
                server_prefill_ms=metrics.time_to_first_token_ms,
                server_decode_ms=metrics.generation_time_ms,
                rounds=drafts.num_spec_steps,
                drafted=drafts.num_draft_tokens,
                accepted=drafts.num_accepted_draft_tokens,
                by_position=by_position(drafts.acceptance_histogram),
            )
