"""llama-server's own routes, for raw text and for infill."""

from typing import Any

import msgspec

from decodescope.protocols.chunk import Chunk, Logprob, ReportedError, decoded
from decodescope.protocols.protocol import Body, Protocol, renamed


class _Event(msgspec.Struct):
    content: str | None = None
    stop: bool = False
    stop_type: str | None = None
    completion_probabilities: list[Logprob] | None = None
    error: Any = None


_decoder = msgspec.json.Decoder(_Event, strict=False)


class LlamaCpp(Protocol):
    name, title = "llama.cpp", "llama-server's own API"
    routes = "/(completions?|infill)"
    usual_route = "/completion"
    is_under_v1 = False

    def write_request(self, common: Body) -> tuple[str, Body]:
        body = renamed(common, max_tokens="n_predict", top_logprobs="n_probs")
        for name in ("stream_options", "logprobs"):
            body.pop(name, None)
        if wanted := body.pop("response_format", None):
            body["json_schema"] = wanted["json_schema"]["schema"]
        if "suffix" in body:
            return "/infill", renamed(body, prompt="input_prefix", suffix="input_suffix")
        return "/completion", body

    def route_of(self, body: Body) -> str:
        return "/infill" if "input_prefix" in body else "/completion"

    def read_reply(self, data: bytes) -> Chunk:
        event = decoded(_decoder, data)
        if event.error:
            raise ReportedError
        chunk = Chunk(event.content or "", logprobs=event.completion_probabilities)
        if event.stop:
            chunk.finish_reason, chunk.is_last = event.stop_type or "stop", True
        return chunk
