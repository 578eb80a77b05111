"""Work under way: its progress bar, and stopping it."""

import signal
import sys
from collections.abc import Callable
from threading import Event
from typing import TypeVar

from rich import progress
from typer import Exit

from decodescope.formatting import visible
from decodescope.session.info import Progress
from decodescope.session.session import Session
from decodescope_app.cli.shared.terminal import err, say

R = TypeVar("R")


def stop_on_signals() -> Event:
    stop = Event()
    numbers = [signal.SIGINT, signal.SIGTERM]
    # A terminal that closes sends this, and under nohup it is ignored on purpose.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, lambda *_: stop.set())
    return stop


def stopped(message: str) -> Exit:
    say(message)
    return Exit(130)


class RunProgress(progress.Progress):
    def __init__(self) -> None:
        super().__init__(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TimeElapsedColumn(),
            console=err,
            transient=True,
            # Drawing takes a core from a model that runs on the CPU.
            refresh_per_second=4,
            disable=not err.is_terminal,
        )
        self._warned = False
        self._task = self.add_task("Starting", total=None)

    def show(self, update: Progress | Session) -> None:
        # A pass over the same tokens again tells of its own progress.
        if isinstance(update, Session) and len(update.tables["results"]) == len(update.requests):
            return
        if isinstance(update, Session):
            # While there is still time to stop a long run.
            if len(update.requests) > 1 and not self._warned:
                for check in update.info.checks:
                    say(check.message)
            self._warned = True
            count, limit = len(update.tokens), update.spec_of(0).max_tokens
            text = f"Token {count:,} of at most {limit:,}"
            if len(update.requests) > 1:
                count, limit = len(update.tables["results"]), len(update.requests)
                text = f"{count:,} of {limit:,} requests done, {len(update.tokens):,} tokens"
            update = Progress(text=text, fraction=count / limit)
        # `update` cannot take a total back to None, which is what makes the bar pulse.
        self.tasks[0].total = None if update.fraction is None else 1.001
        self.update(self._task, description=visible(update.text), completed=update.fraction)


def followed(work: Callable[..., R | None], if_stopped: str) -> R:
    """Does a study under a progress bar. A signal stops it."""
    with RunProgress() as bar:
        result = work(stop=stop_on_signals(), on_update=bar.show)
    if result is None:
        raise stopped(if_stopped)
    return result
