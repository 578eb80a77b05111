"""Ctrl+C, until a run or the window handles it. This is imported first, so it imports little."""

import os
import signal
from types import FrameType

_INTERRUPTED = 130


def interrupt_quietly() -> None:
    # A shell has its background jobs ignore the signal.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)


def exit_on_interrupt() -> None:
    """For Qt, which prints an exception from one of its callbacks and goes on."""
    if signal.getsignal(signal.SIGINT) is _interrupt:
        signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))


def _interrupt(number: int, frame: FrameType | None) -> None:
    """A library that is being imported may print an exception, or turn it into an ImportError."""
    while frame:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            os._exit(_INTERRUPTED)
        frame = frame.f_back
    raise SystemExit(_INTERRUPTED)
