"""One event of a stream, or a whole reply, in no protocol's words."""

import json
from typing import Annotated, Any, TypeVar

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Duration = Annotated[float, msgspec.Meta(ge=0, lt=1e18)]
T = TypeVar("T")


class StreamError(Exception):
    """It fails one request, and is shown as it is."""


class MalformedError(StreamError):
    """What the server sent cannot be read as its protocol."""


class ReportedError(Exception):
    """The event is the server's report of an error."""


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
        return bytes(self.utf8) if self.utf8 else self.token.encode(errors="replace")


class Chunk(msgspec.Struct):
    # Of the answer, or of a call of a tool.
    text: str = ""
    reasoning: str = ""
    # The calls of tools that begin in that text: the character at which each does, and its name.
    calls: tuple[tuple[int, str], ...] = ()
    # The server's count of the output's tokens so far.
    count: int | None = None
    # Of those, the ones that it says were reasoning.
    reasoning_count: int | None = None
    # The ids of this chunk's tokens.
    ids: list[int] | None = None
    # In the server's own word.
    finish_reason: str | None = None
    # Whether a stop string ended the output, if the server tells.
    met_stop_string: bool | None = None
    # Whether it says that no event follows.
    is_last: bool = False
    # Whether it is all of a reply that was not streamed.
    is_whole: bool = False
    # By which a later request can name the reply, in place of repeating it.
    reply_id: str | None = None
    logprobs: list[Logprob] | None = None
    # Since the first token: the time by the server's clock, and the drafts made and accepted.
    server_ms: float | None = None
    drafted: int = 0
    accepted: int = 0
    # Columns of the table of responses.
    figures: dict[str, Any] | None = None

    def add_call(self, name: str | None, arguments: str = "") -> None:
        """With no name, the arguments go on from the call before."""
        if name:
            self.calls += ((len(self.text), name),)
        self.text += (name or "") + arguments

    def add_figures(self, **figures: Any) -> None:
        self.figures = (self.figures or {}) | figures


def decoded(decoder: msgspec.json.Decoder[T], event: bytes) -> T:
    """Raises ValueError for an event that is malformed."""
    try:
        return decoder.decode(event)
    except ValueError:
        # Unlike msgspec, Python's parser takes half of a surrogate pair, and -Infinity.
        document = json.loads(event.decode(errors="replace"))
        result: T = msgspec.convert(document, decoder.type, strict=False)
        return result
