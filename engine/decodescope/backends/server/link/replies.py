"""A whole response, and the words in which a server refuses a request."""

from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import msgspec

from decodescope.backends.server.link.messages import DATA, END, STATUS
from decodescope.backends.server.link.redaction import Redactor

_MAX_QUOTED_CHARACTERS = 360
_HINTS = {
    401: "It needs a valid key, from --api-key-env or Settings.",
    **dict.fromkeys((301, 302, 303, 307, 308), "No redirect is followed. Give the final URL."),
}


@dataclass
class Reply:
    """A whole response."""

    status: int = 0
    body: bytearray = field(default_factory=bytearray)
    # What kept it from arriving.
    problem: str = ""

    def take(self, kind: int, value: Any) -> None:
        if kind == STATUS:
            self.status = value
        elif kind == DATA:
            self.body += value
        elif kind == END:
            self.problem = value or ("" if self.status else "The server hung up without an answer.")

    def parsed(self, kind: Any) -> Any:
        """None unless it succeeded, and is JSON of that type."""
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(self.body, type=kind) if self.status == 200 else None
        return None


def explain(reply: Reply, redactor: Redactor) -> str:
    """Why a request failed, in the server's own words."""
    if not reply.status:
        return redactor.in_message(reply.problem)
    name = next((f" {known.phrase}" for known in HTTPStatus if known == reply.status), "")
    words = quoted(bytes(reply.body), redactor)
    answer = f"The server answered {reply.status}{name}" + (f": {words}" if words else "")
    return f"{answer}. {_HINTS.get(reply.status, '')}".strip()


def quoted(data: bytes, redactor: Redactor) -> str:
    """The message in a body or an event, on one line. Each server nests it in its own way."""
    words: Any = data.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        words = msgspec.json.decode(data)
        for key in ("error", "detail", "message"):
            words = (words.get(key) or words) if isinstance(words, dict) else words
    text = words if isinstance(words, str) else msgspec.json.encode(words).decode()
    return " ".join(redactor.in_message(text).split())[:_MAX_QUOTED_CHARACTERS].rstrip(".")
