"""What the client and the stamping process send each other."""

from typing import IO, Any, Final, TypeAlias

import msgspec

# The kinds of event, with the value that each has.
SENT: Final = 0  # When the call was due.
STATUS: Final = 1  # HTTP's status code.
DATA: Final = 2  # Some bytes of the body.
END: Final = 3  # What went wrong, or "".
# The call's number, the time in milliseconds since the job began, the kind and its value.
Event: TypeAlias = tuple[int, float, int, Any]


class Endpoint(msgspec.Struct):
    host: str
    port: int
    is_tls: bool


class Call(msgspec.Struct):
    # The whole of an HTTP request.
    request: bytes
    max_bytes: int
    due_ms: float = 0
    # Whether a `NextTurn` will answer its end. It keeps its place in a concurrency meanwhile.
    is_continued: bool = False
    # An earlier call, before whose end it is not sent.
    after: int | None = None


class Job(msgspec.Struct, tag=True):
    endpoint: Endpoint
    calls: list[Call]
    # Keeps so many calls open, in their order. None sends each when it is due.
    concurrency: int | None
    # Sent before the first call, after the last, and now and then between, as -1, -2, …
    poll: Call | None = None


class Cancel(msgspec.Struct, tag=True):
    # None gives up the whole job.
    call: int | None


class NextTurn(msgspec.Struct, tag=True):
    after: int
    number: int
    # Due at a time of the job's own clock. None ends the conversation.
    call: Call | None


Message: TypeAlias = Job | Cancel | NextTurn


class Batch(msgspec.Struct):
    now_ms: float
    events: list[Event]
    is_last: bool
    # How late the process was for its timer, and so may have been with any stamp. None for a
    # batch that was sent between two ticks.
    lag_ms: float | None


def framed(message: msgspec.Struct) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(4, "little") + data


def receive(stream: IO[bytes], kind: Any) -> Any:
    """Raises EOFError once the other side has gone."""
    length = int.from_bytes(stream.read(4), "little")
    if not length or len(data := stream.read(length)) < length:
        raise EOFError
    return msgspec.msgpack.decode(data, type=kind)
