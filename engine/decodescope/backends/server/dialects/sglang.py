"""SGLang."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from decodescope.backends.server.dialects.chunk import Chunk, Count
from decodescope.backends.server.dialects.dialect import Ask
from decodescope.backends.server.dialects.gpu_server import GpuServer, by_position
from decodescope.backends.server.dialects.openai import Event
from decodescope.backends.server.dialects.request import Request
from decodescope.sampling.samplers import ORDERS


class _ServerInfo(msgspec.Struct):
    version: str | None = None
    max_running_requests: int | None = None
    speculative_algorithm: str | None = None
    completion_template: str | None = None
    enable_deterministic_inference: bool = False


class _Speculation(msgspec.Struct):
    spec_verify_ct: Count | None = None
    spec_num_proposed_drafts: Count | None = None
    spec_num_correct_drafts: Count | None = None
    spec_correct_drafts_histogram: list[Count] | None = None


class _Extensions(msgspec.Struct):
    spec_tokens_details: _Speculation | None = None


class _Event(Event):
    sglext: _Extensions | None = None


class Sglang(GpuServer):
    kind = owner = "sglang"
    title = "SGLang"
    grammar_formats = ("json", "gbnf", "regex", "structural_tag")
    order = ORDERS["sglang"]
    logprobs = "taken after the grammar's mask and temperature, and before top-k, top-p and min-p"
    decoder = msgspec.json.Decoder(_Event, strict=False)
    metrics: ClassVar[Mapping[str, str]] = {
        "waiting": "sglang:num_queue_reqs",
        "running": "sglang:num_running_reqs",
        "kv_usage": "sglang:token_usage",
        "acceptance_length": "sglang:spec_accept_length",
    }
    _launch = _ServerInfo()

    def look_around(self, ask: Ask) -> None:
        if launch := ask(f"{self.address.root}/server_info").parsed(_ServerInfo):
            self._launch = launch
            facts = {
                "version": launch.version,
                "slots": launch.max_running_requests,
                "speculates": bool(launch.speculative_algorithm),
            }
            self.info = self.info.model_copy(update=facts)

    def caveats(self, request: Request) -> list[str]:
        launch = self._launch
        ignores_seeds = launch.speculative_algorithm and not launch.enable_deterministic_inference
        caveat = (
            "With speculative decoding, SGLang ignores the seed unless it is started with "
            "--enable-deterministic-inference."
        )
        is_seeded = request.seed is not None and request.spec.sampling.temperature
        return [caveat] if ignores_seeds and is_seeded else []

    def text_fields(self, request: Request) -> dict[str, Any]:
        # Under a completion template, any other suffix makes it an infill, even a missing one.
        return {"suffix": ""} | super().text_fields(request)

    def fills_in(self) -> bool:
        return bool(self._launch.completion_template)

    def grammar_fields(self, request: Request) -> dict[str, Any]:
        grammar = request.spec.grammar
        assert grammar
        if grammar.format == "json":
            return super().grammar_fields(request)
        if grammar.format == "structural_tag":
            return {"response_format": request.schema}
        return {"regex" if grammar.format == "regex" else "ebnf": grammar.text}

    def own_fields(self, request: Request) -> dict[str, Any]:
        return super().own_fields(request) | {"return_spec_tokens_details": True}

    def chunk_of(self, event: _Event) -> Chunk:
        chunk = super().chunk_of(event)
        if event.sglext and (drafts := event.sglext.spec_tokens_details):
            chunk.figures = (chunk.figures or {}) | {
                "rounds": drafts.spec_verify_ct,
                "drafted": drafts.spec_num_proposed_drafts,
                "accepted": drafts.spec_num_correct_drafts,
                "by_position": by_position(drafts.spec_correct_drafts_histogram),
            }
        return chunk
