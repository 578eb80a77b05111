"""What every protocol is."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar, TypeAlias

import msgspec

from decodescope.protocols.chunk import Chunk

Body: TypeAlias = dict[str, Any]


class Protocol(ABC):
    """Translates between its own spelling and a common one.

    1. The common form of a request is a body of Chat Completions, or of Completions for raw text.
       The servers translate to that too, so it loses nothing that they act on.
    2. A field that the protocol does not know passes through, in both directions. Which of those a
       server reads is that server's fact.
    3. The common form of a reply is a series of `Chunk`s.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    # A pattern for the end of its routes.
    routes: ClassVar[str]
    usual_route: ClassVar[str]
    # Whether those lie under OpenAI's base URL, and not at the server's root.
    is_under_v1: ClassVar[bool] = True
    headers: ClassVar[Mapping[str, str]] = {}
    # The header that takes a bare key, beside `Authorization`.
    key_header: ClassVar[str | None] = None
    # Whether a request that does not say gets a stream.
    streams_unasked: ClassVar[bool] = False

    @abstractmethod
    def write_request(self, common: Body) -> tuple[str, Body]:
        """Its route and its body."""

    def route_of(self, body: Body) -> str:
        """Of one of its own bodies, on a server with no folders."""
        return self.usual_route

    def read_request(self, body: Body) -> Body:
        """In the common form. What is malformed is left as it is, for the next reader to name."""
        return body

    def is_shown_by(self, body: Body) -> bool:
        """Whether a body whose route is not known can be of no other protocol."""
        return False

    def is_ruled_out_by(self, row: Body) -> bool:
        """Whether a file's row has a data set's columns, so that its url may be a page's."""
        return False

    @abstractmethod
    def read_reply(self, data: bytes) -> Chunk:
        """One event, or a reply that was not streamed. Raises ValueError if it is malformed."""


def renamed(fields: Body, **names: str) -> Body:
    return {names.get(name, name): value for name, value in fields.items()}


def asks_for_several_answers(body: Body) -> bool:
    """A list of prompts does, unlike one prompt's list of token ids."""
    prompt = body.get("prompt")
    is_a_batch = isinstance(prompt, list) and len(prompt) > 1 and int not in map(type, prompt)
    return is_a_batch or any(body.get(name) not in (None, 1) for name in ("n", "n_cmpl"))


def objects_in(value: Any) -> list[Body]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_object(data: bytes) -> Body | None:
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except (ValueError, RecursionError):
        pass
    # Unlike msgspec, Python's parser takes half of a surrogate pair, which no text may keep.
    with suppress(ValueError, RecursionError):
        text = json.dumps(json.loads(data.decode(errors="replace")), ensure_ascii=False)
        return msgspec.json.decode(text.encode(errors="replace"), type=dict[str, Any])
    return None
