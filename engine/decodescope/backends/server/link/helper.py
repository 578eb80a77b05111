"""What the small processes that handle sockets share: how they start, talk and end.

They draw nothing, save nothing and parse no JSON, so nothing holds up their clocks. Each ends when
its standard input does.
"""

import asyncio
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import msgspec

from decodescope.backends.server.link.messages import framed, receive

# A stand-alone build has no Python to call, so it calls itself with this and a module's name.
HELPER_OPTION = "--helper"


def helper_command(module: str) -> list[str]:
    # -P: an ssl.py in the user's folder must not be imported.
    how = [HELPER_OPTION] if getattr(sys, "frozen", False) else ["-P", "-m"]
    return [sys.executable, *how, module]


def start_helper(module: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        helper_command(module),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # Ctrl+C is for the client, which then stops the run in good order.
        start_new_session=True,
    )


def tell(process: subprocess.Popen[bytes], message: msgspec.Struct) -> None:
    assert process.stdin
    # A dead process shows when it is next read.
    with suppress(OSError):
        process.stdin.write(framed(message))
        process.stdin.flush()


def end_helper(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(OSError):
        process.communicate()


class Pipes:
    """The helper's side. Threads read and write, so that a busy client cannot hold up the clock."""

    def __init__(self, kind: Any) -> None:
        """`kind` is the type of the client's messages."""
        self.inbox = asyncio.Queue[Any]()
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        # Each is changed by one thread only.
        self._put = self._written = 0
        loop = asyncio.get_running_loop()
        for work in (lambda: self._read(loop, kind), self._write):
            threading.Thread(target=work, daemon=True).start()

    @property
    def backlog(self) -> int:
        """The bytes that the client has not yet taken."""
        return self._put - self._written

    def send(self, message: msgspec.Struct) -> None:
        self._put += len(data := framed(message))
        self._outbox.put(data)

    def _read(self, loop: asyncio.AbstractEventLoop, kind: Any) -> None:
        with suppress(EOFError):
            while True:
                loop.call_soon_threadsafe(self.inbox.put_nowait, receive(sys.stdin.buffer, kind))
        os._exit(0)

    def _write(self) -> None:
        with suppress(OSError):
            while True:
                self._written += sys.stdout.buffer.write(self._outbox.get())
                sys.stdout.buffer.flush()
        os._exit(0)


def run_helper(serve: Callable[[], Coroutine[Any, Any, None]]) -> None:
    if sys.platform == "win32":
        # There it shares the client's console.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        asyncio.run(serve())
        return
    import resource

    import uvloop

    # Each stream is an open file, and the usual limit is 1,024, or 256 on macOS.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        soft = 10_240 if most == resource.RLIM_INFINITY else most
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, most))
    uvloop.run(serve())
