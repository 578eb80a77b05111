"""A thread for the profiler's own work. An executor's hand-over would cost the step 60 µs."""

from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread
from typing import Self


class Helper:
    """It takes one piece of work at a time."""

    def __init__(self) -> None:
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._errors: SimpleQueue[Exception | None] = SimpleQueue()
        self._is_busy = False

    def __enter__(self) -> Self:
        Thread(target=self._serve, name="profiler's helper", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._work.put(None)

    def start(self, work: Callable[[], None]) -> None:
        self._is_busy = True
        self._work.put(work)

    def finish(self) -> None:
        """Waits for the work, if there is any, and raises what that raised."""
        was_busy, self._is_busy = self._is_busy, False
        if was_busy and (error := self._errors.get()):
            raise error

    def _serve(self) -> None:
        while work := self._work.get():
            try:
                work()
                self._errors.put(None)
            except Exception as error:
                self._errors.put(error)
