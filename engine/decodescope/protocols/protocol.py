"""What every protocol is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias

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
    # Whether those lie under OpenAI's base URL, and not at the server's root.
    is_under_v1: ClassVar[bool] = True
    headers: ClassVar[Mapping[str, str]] = {}
    # The header that takes a bare key, beside `Authorization`.
    key_header: ClassVar[str | None] = None

    @abstractmethod
    def write_request(self, common: Body) -> tuple[str, Body]:
        """Its route and its body."""

    def read_request(self, body: Body) -> Body:
        """In the common form. What is malformed is left as it is, for the next reader to name."""
        return body

    def is_shown_by(self, body: Body) -> bool:
        """Whether a body whose route is not known can be of no other protocol."""
        return False

    @abstractmethod
    def read_reply(self, data: bytes) -> Chunk:
        """One event, or a reply that was not streamed. Raises ValueError if it is malformed."""


def renamed(fields: Body, **names: str) -> Body:
    return {names.get(name, name): value for name, value in fields.items()}


def objects_in(value: Any) -> list[Body]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
