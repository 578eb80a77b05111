"""Ollama's own routes."""

from typing import Any

import msgspec

from decodescope.protocols.chat import Delta
from decodescope.protocols.chunk import Chunk, Count, Duration, Logprob, ReportedError, decoded
from decodescope.protocols.protocol import Body, Protocol, renamed

# All other fields are options.
_AT_THE_TOP = (
    *("model", "stream", "truncate", "messages", "tools", "think"),
    *("prompt", "suffix", "logprobs", "top_logprobs"),
)


class _Event(msgspec.Struct):
    message: Delta | None = None
    response: str = ""
    thinking: str = ""
    logprobs: list[Logprob] | None = None
    error: Any = None
    done: bool = False
    done_reason: str | None = None
    prompt_eval_count: Count | None = None
    eval_count: Count | None = None
    # In nanoseconds.
    load_duration: Duration | None = None
    prompt_eval_duration: Duration | None = None
    eval_duration: Duration | None = None


_decoder = msgspec.json.Decoder(_Event, strict=False)


class Ollama(Protocol):
    name, title = "ollama", "Ollama's own API"
    routes = "/api/(chat|generate)"
    usual_route = "/api/chat"
    is_under_v1, streams_unasked = False, True

    def write_request(self, common: Body) -> tuple[str, Body]:
        options = renamed(common, max_tokens="num_predict")
        body = {name: options.pop(name) for name in _AT_THE_TOP if name in options}
        for name in ("stream_options", "tool_choice"):
            options.pop(name, None)
        if wanted := options.pop("response_format", None):
            body["format"] = wanted["json_schema"]["schema"] or "json"
        body["options"] = options
        if "messages" in body:
            return "/api/chat", body | {"messages": list(map(as_ollamas_message, body["messages"]))}
        return "/api/generate", body if "suffix" in body else body | {"raw": True}

    def route_of(self, body: Body) -> str:
        return "/api/chat" if "messages" in body else "/api/generate"

    def read_reply(self, data: bytes) -> Chunk:
        event = decoded(_decoder, data)
        if event.error:
            raise ReportedError
        chunk = event.message.as_chunk() if event.message else Chunk(event.response, event.thinking)
        chunk.logprobs = event.logprobs
        if event.done and event.done_reason:
            chunk.finish_reason, chunk.is_last = event.done_reason, True
            chunk.count = event.eval_count
            times = {
                "server_load_ms": event.load_duration,
                "server_prefill_ms": event.prompt_eval_duration,
                "server_decode_ms": event.eval_duration,
            }
            chunk.figures = {name: time and time / 1e6 for name, time in times.items()}
            chunk.figures["prompt_tokens"] = event.prompt_eval_count
        return chunk


def as_ollamas_message(message: Body) -> Body:
    return renamed(message, reasoning_content="thinking", name="tool_name")
