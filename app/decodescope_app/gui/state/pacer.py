"""Draws each costly view only as often as its own cost allows."""

import math
import time
from collections.abc import Callable, Sequence

from PySide6.QtCore import QObject, QTimer

Draw = Callable[[], None]
# Qt lays out and paints later. This is about what that takes for one view.
_PAINTING_SECONDS = 0.002


class Pacer(QObject):
    def __init__(self, parent: QObject | None, catch_up: Callable[[], None]) -> None:
        """`catch_up` is called when a view that was passed over is due, if nothing else came."""
        super().__init__(parent)
        self._due: dict[Draw, float] = {}
        self._timer = QTimer(self, singleShot=True)
        self._timer.timeout.connect(catch_up)

    def reset(self) -> None:
        """Everything has just been drawn."""
        self._due.clear()
        self._timer.stop()

    def draw_what_is_due(self, draws: Sequence[Draw], share: float) -> None:
        """Together they take this share of a core."""
        now, soonest = time.monotonic(), math.inf
        for draw in draws:
            if (wait := self._due.get(draw, now) - now) > 0:
                soonest = min(soonest, wait)
                continue
            started = time.thread_time()
            draw()
            cost = (time.thread_time() - started) + _PAINTING_SECONDS
            self._due[draw] = now + cost * len(draws) / share
        if soonest < math.inf:
            # After the next frame, which draws it if the run goes on.
            self._timer.start(round(soonest * 1000) + 200)
        else:
            self._timer.stop()
