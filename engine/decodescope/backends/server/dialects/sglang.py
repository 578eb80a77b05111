"""SGLang."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from decodescope.backends.server.dialects.dialect import Ask
from decodescope.backends.server.dialects.gpu_server import GpuServer, by_position
from decodescope.backends.server.dialects.request import Request
from decodescope.protocols.chunk import Chunk, Count, decoded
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


class _Event(msgspec.Struct):
    sglext: _Extensions | None = None


_decoder = msgspec.json.Decoder(_Event, strict=False)


class Sglang(GpuServer):
    kind = owner = "sglang"
    title = "SGLang"
    grammar_formats = ("json", "gbnf", "regex", "structural_tag")
    order = ORDERS["sglang"]
    logprobs = "taken after the grammar's mask and temperature, and before top-k, top-p and min-p"
    metrics: ClassVar[Mapping[str, str]] = {
        "waiting": "sglang:num_queue_reqs",
        "running": "sglang:num_running_reqs",
        "kv_usage": "sglang:token_usage",
        "acceptance_length": "sglang:spec_accept_length",
    }
    _launch = _ServerInfo()

    def read_facts(self, ask: Ask) -> None:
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
        fields = super().own_fields(request) | {"return_spec_tokens_details": True}
        # Under a completion template, any other suffix makes it an infill, even a missing one.
        return fields if request.is_chat or request.is_infill else fields | {"suffix": ""}

    def add_figures(self, chunk: Chunk, event: bytes) -> None:
        extensions = decoded(_decoder, event).sglext
        if extensions and (drafts := extensions.spec_tokens_details):
            chunk.add_figures(
                rounds=drafts.spec_verify_ct,
                drafted=drafts.spec_num_proposed_drafts,
                accepted=drafts.spec_num_correct_drafts,
                by_position=by_position(drafts.spec_correct_drafts_histogram),
            )
