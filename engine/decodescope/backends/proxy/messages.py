"""What the recorder and the relay send each other, beside the events of a stamping process."""

from typing import Final

import msgspec

from decodescope.backends.server.link.messages import Endpoint, Event

# Further kinds of event, with the value that each has.
REQUEST: Final = 4  # Its path, its query, its headers in pairs, and its body unless it is too long.
ENCODING: Final = 5  # How the response is compressed.
HUNG_UP: Final = 6  # Nothing. The application closed the connection before the response ended.
MAX_BODY_BYTES = 64_000_000


class Upstream(msgspec.Struct):
    """Where requests go, and what the server's URL adds to them."""

    endpoint: Endpoint
    host: str
    # The folders of its own routes, and of those under /v1.
    root: str
    api: str
    query: str
    authorization: str


class Listen(msgspec.Struct, tag=True):
    host: str
    # The first that is free is used. 0 stands for any.
    ports: list[int]
    upstream: Upstream


class Finish(msgspec.Struct, tag=True):
    """Asks for the last batch."""


class Listening(msgspec.Struct):
    port: int = 0
    problem: str = ""


class Overheard(msgspec.Struct):
    """What has passed in the last twentieth of a second."""

    now_ms: float
    lag_ms: float
    events: list[Event]
    # Since the start: the requests that ask for no generation, and those whose events were dropped.
    others: int
    dropped: int
    # Whether events were dropped just before these.
    follows_a_gap: bool
    is_last: bool
