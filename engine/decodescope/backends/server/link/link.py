"""The client's side of the stamping process."""

import subprocess
from collections.abc import Generator
from contextlib import closing
from threading import Event
from typing import Any

import msgspec

from decodescope.backends.server.link import messages
from decodescope.backends.server.link.address import Address
from decodescope.backends.server.link.helper import end_helper, start_helper, tell
from decodescope.backends.server.link.messages import Batch, Call, Cancel, Job
from decodescope.backends.server.link.replies import Reply, explain
from decodescope.errors import DecodescopeError, StoppedError

MAX_REPLY_BYTES = 32_000_000
_REPLY_SECONDS = 15


class Link:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._process: subprocess.Popen[bytes] | None = None

    def close(self) -> None:
        if process := self._process:
            self._process = None
            end_helper(process)

    def stream(
        self, calls: list[Call], concurrency: int | None, stop: Event, poll: Call | None = None
    ) -> Generator[Batch]:
        """What has arrived, twenty times a second. After `stop`, every connection is closed."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = start_helper(f"{__package__}.stamper")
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
        return explain(reply, self.address.redactor)

    def _send(self, message: messages.Message) -> None:
        assert self._process
        tell(self._process, message)
