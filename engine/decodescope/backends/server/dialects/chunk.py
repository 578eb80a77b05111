"""One event of a stream, in no server's words."""

from typing import Annotated, Any

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Duration = Annotated[float, msgspec.Meta(ge=0, lt=1e18)]
_FAILURES = ("abort", "error", "content_filter", "cancelled", "timeout", "load", "unload")


class StreamError(Exception):
    """It fails one request, and is shown as it is."""


class Logprob(msgspec.Struct):
    """As OpenAI has it, which the others follow."""

    token: str = ""
    logprob: float | None = None
    utf8: list[Annotated[int, msgspec.Meta(ge=0, le=255)]] | None = msgspec.field(
        default=None, name="bytes"
    )
    top_logprobs: "list[Logprob] | None" = None
    # llama-server's, after the sampler.
    top_probs: "list[Logprob] | None" = None

    @property
    def piece(self) -> bytes:
        return bytes(self.utf8) if self.utf8 else self.token.encode()


class Chunk(msgspec.Struct):
    # Of the answer, or of a call of a tool.
    text: str = ""
    reasoning: str = ""
    calls_a_tool: bool = False
    # The server's count of the output's tokens so far.
    count: int | None = None
    finish_reason: str | None = None
    # Whether it says that no event follows.
    is_last: bool = False
    logprobs: list[Logprob] | None = None
    # Since the first token: the time by the server's clock, and the drafts made and accepted.
    server_ms: float | None = None
    drafted: int = 0
    accepted: int = 0
    # Columns of the table of responses.
    figures: dict[str, Any] | None = None


def finish_reason_of(word: str) -> str:
    """Ours for a server's. Most say stop for an end-of-sequence token too."""
    if word in _FAILURES:
        raise StreamError(f"The server ended the request with the reason {word}.")
    if word in ("length", "limit", "max_tokens"):
        return "length"
    return "eos" if word in ("eos", "eos_token", "tool_calls") else "stop"
