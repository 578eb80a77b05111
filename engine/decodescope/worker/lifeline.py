"""Passes the client's bytes on to the engine, and ends the engine once the client has gone.

It is a process of its own, because an engine that is stuck in native code may hold the GIL.
"""

import os
import queue
import sys
import threading
import time
from contextlib import suppress

import psutil

# A remote client pings every few seconds, since sshd may never notice that a link has dropped.
SILENCE_SECONDS = 20


def main(engine_pid: int, is_remote: bool) -> None:
    engine = psutil.Process(engine_pid)
    pending: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    heard, gone = time.monotonic(), threading.Event()

    def read() -> None:
        nonlocal heard
        with suppress(OSError):
            while data := os.read(0, 2**16):
                heard = time.monotonic()
                pending.put(data)
        gone.set()

    def write() -> None:
        with suppress(OSError):
            while True:
                sys.stdout.buffer.write(pending.get())
                sys.stdout.buffer.flush()
        gone.set()

    for work in (read, write):
        threading.Thread(target=work, daemon=True).start()
    while not gone.wait(SILENCE_SECONDS / 10 if is_remote else None):
        if time.monotonic() - heard > SILENCE_SECONDS:
            break
    with suppress(psutil.Error):
        for process in [*engine.children(recursive=True), engine]:
            with suppress(psutil.Error):
                if process.pid != os.getpid():
                    process.kill()
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), "--remote" in sys.argv)
