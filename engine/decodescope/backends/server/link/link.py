"""The client's side of the stamping process."""

import subprocess
import sys
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from threading import Event
from typing import Any

import msgspec

from decodescope.backends.server.link import messages
from decodescope.backends.server.link.address import Address
from decodescope.backends.server.link.messages import DATA, END, STATUS, Batch, Call, Cancel, Job
from decodescope.errors import DecodescopeError, StoppedError

# A stand-alone build has no Python to call, so it calls itself with this.
STAMPER_OPTION = "--stamper"
MAX_REPLY_BYTES = 32_000_000
_REPLY_SECONDS = 15
_MAX_WORDS = 360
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


class Link:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._process: subprocess.Popen[bytes] | None = None

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with suppress(OSError):
                process.communicate()

    def stream(
        self, calls: list[Call], concurrency: int | None, stop: Event, poll: Call | None = None
    ) -> Generator[Batch]:
        """What has arrived, twenty times a second. After `stop`, every connection is closed."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = _start()
        assert self._process.stdout
        self._send(Job(self.address.endpoint, calls, concurrency, poll))
        is_over = False
        try:
            while not is_over:
                if stop.is_set():
                    self.cancel(None)
                batch = messages.receive(self._process.stdout, Batch)
                is_over = batch.is_last
                yield batch
        except EOFError:
            raise DecodescopeError("The process that reads the streams died. Run again.") from None
        finally:
            if not is_over:
                self.close()

    def cancel(self, call: int | None) -> None:
        self._send(Cancel(call))

    def continue_with(self, turn: messages.NextTurn) -> None:
        self._send(turn)

    def ask(
        self, path: str, body: Any = None, *, stop: Event, seconds: float = _REPLY_SECONDS
    ) -> Reply:
        data = None if body is None else msgspec.json.encode(body)
        call, reply = Call(self.address.request(path, data), MAX_REPLY_BYTES), Reply()
        with closing(self.stream([call], 1, stop)) as batches:
            for batch in batches:
                for _, _, kind, value in batch.events:
                    reply.take(kind, value)
                if batch.now_ms > 1000 * seconds and not batch.is_last:
                    return Reply(problem=f"The request timed out, with no answer in {seconds:g} s.")
        if stop.is_set():
            raise StoppedError
        return reply

    def explain(self, reply: Reply) -> str:
        """Why a request failed, in the server's own words."""
        if not reply.status:
            return self.address.redactor.in_message(reply.problem)
        name = next((f" {known.phrase}" for known in HTTPStatus if known == reply.status), "")
        words = self.quoted(bytes(reply.body))
        answer = f"The server answered {reply.status}{name}" + (f": {words}" if words else "")
        return f"{answer}. {_HINTS.get(reply.status, '')}".strip()

    def quoted(self, data: bytes) -> str:
        """The message in a body or an event, on one line. Each server nests it in its own way."""
        words: Any = data.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            words = msgspec.json.decode(data)
            for key in ("error", "detail", "message"):
                words = (words.get(key) or words) if isinstance(words, dict) else words
        text = words if isinstance(words, str) else msgspec.json.encode(words).decode()
        return " ".join(self.address.redactor.in_message(text).split())[:_MAX_WORDS].rstrip(".")

    def _send(self, message: messages.Message) -> None:
        assert self._process and self._process.stdin
        # A dead process shows when it is next read.
        with suppress(OSError):
            self._process.stdin.write(messages.framed(message))
            self._process.stdin.flush()


def _start() -> subprocess.Popen[bytes]:
    # -P: an ssl.py in the user's folder must not be imported.
    arguments = ["-P", "-m", f"{__package__}.stamper"]
    return subprocess.Popen(
        [sys.executable, *([STAMPER_OPTION] if getattr(sys, "frozen", False) else arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # Ctrl+C is for the client, which then stops the run in good order.
        start_new_session=True,
    )
