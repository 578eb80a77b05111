"""The helper process that listens for the application, and logs what passes for the recorder."""

import asyncio
import gc
import ipaddress
import socket
import time
from contextlib import suppress
from urllib.parse import urlsplit

from decodescope.backends.proxy.connection import Client
from decodescope.backends.proxy.messages import REQUEST, Finish, Listen, Listening, Overheard
from decodescope.backends.server.link.helper import Pipes, run_helper
from decodescope.backends.server.link.messages import Event

_BATCH_SECONDS = 0.05
# A recorder that is this far behind loses events, so that the traffic never waits for it.
_MAX_BACKLOG_BYTES = 128_000_000
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
# By which a container reaches the machine that it runs on.
_FROM_A_CONTAINER = ("host.docker.internal", "host.containers.internal")


class Relay:
    """What all the connections share."""

    def __init__(self, order: Listen, pipes: Pipes) -> None:
        self.upstream, self._host, self._pipes = order.upstream, order.host.lower(), pipes
        self.port = 0
        self.events: list[Event] = []
        self.recorded = self.others = 0
        self._dropped, self._follows_a_gap = 0, False
        self._start, self._ticked_ms = time.perf_counter(), 0.0

    def now_ms(self) -> float:
        return (time.perf_counter() - self._start) * 1000

    def is_named_by(self, host: bytes) -> bool:
        """A web page can point a name of its own at this address, and then read the answers."""
        with suppress(ValueError):
            parts = urlsplit(f"//{host.decode()}")
            if self._host in _LOOPBACK:
                return parts.hostname in _LOOPBACK and (parts.port or 80) == self.port
            machine = socket.gethostname().lower()
            names = (self._host, "localhost", machine, f"{machine}.local", *_FROM_A_CONTAINER)
            return parts.hostname in names or bool(ipaddress.ip_address(parts.hostname or ""))
        return False

    def tick(self, is_last: bool = False) -> None:
        due_ms, self._ticked_ms = self._ticked_ms + 1000 * _BATCH_SECONDS, self.now_ms()
        if self._pipes.backlog > _MAX_BACKLOG_BYTES:
            self._dropped += sum(kind == REQUEST for _, _, kind, _ in self.events)
            self._follows_a_gap |= bool(self.events)
            self.events.clear()
            if not is_last:
                return
        self._pipes.send(
            Overheard(
                now_ms=self._ticked_ms,
                lag_ms=max(0, self._ticked_ms - due_ms),
                events=self.events,
                others=self.others,
                dropped=self._dropped,
                follows_a_gap=self._follows_a_gap,
                is_last=is_last,
            )
        )
        self.events.clear()
        self._follows_a_gap = False

    async def listen(self, ports: list[int]) -> Listening:
        loop, problem = asyncio.get_running_loop(), ""
        for port in ports:
            try:
                server = await loop.create_server(
                    lambda: Client(self), self._host, port, backlog=4096
                )
            except (OSError, UnicodeError) as error:
                problem = str(getattr(error, "strerror", None) or error).rpartition(": ")[2]
            else:
                self._server, self.port = server, server.sockets[0].getsockname()[1]
                return Listening(self.port)
        return Listening(problem=problem)


async def _serve() -> None:
    pipes = Pipes(Listen | Finish)
    relay = Relay(order := await pipes.inbox.get(), pipes)
    pipes.send(await relay.listen(order.ports))
    gc.freeze()
    while pipes.inbox.empty():
        await asyncio.sleep(_BATCH_SECONDS)
        relay.tick()
    relay.tick(is_last=True)
    await asyncio.Event().wait()


def main() -> None:
    run_helper(_serve)


if __name__ == "__main__":
    main()
