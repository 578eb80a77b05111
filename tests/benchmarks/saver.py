"""The real client, saving the runs of the process that started it instead of an engine's."""

import io
import queue
import sys
import threading
from contextlib import suppress
from pathlib import Path

from decodescope.backends.local import wire
from decodescope.backends.local.engine import Engine
from decodescope.backends.local.pacing import PIPE_BYTES, PacedPipe, widen_pipe
from decodescope.backends.local.process import EngineProcess
from decodescope.errors import DecodescopeError
from decodescope.spec.run_spec import RunSpec


class Parent(EngineProcess):
    alive = True

    def __init__(self):
        self._inbox = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        pipe = PacedPipe(io.FileIO(0, closefd=False))
        stream = io.BufferedReader(pipe, PIPE_BYTES)
        with suppress(EOFError):
            while True:
                self._inbox.put(message := wire.receive(stream))
                if sys.platform == "linux":
                    pipe.saw(message)
        self._inbox.put(DecodescopeError())

    def send(self, kind, body=None, rows=None):
        if kind == "go":
            print(end=".", flush=True)

    def kill(self):
        pass


widen_pipe(0)
engine = Engine()
engine._process = Parent()
with suppress(DecodescopeError):
    while True:
        engine.run(RunSpec(), Path(sys.argv[1]), overwrite=True)
        print(end=".", flush=True)
