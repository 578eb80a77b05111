"""Work that the user waits for, done off the window's thread so that it goes on drawing."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Event, Thread
from typing import TypeVar

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QDialog, QVBoxLayout, QWidget

from decodescope.errors import StoppedError
from decodescope.session.info import Progress
from decodescope_app.gui.widgets.messages import ProgressStrip

T = TypeVar("T")
# Work that ends sooner shows no dialog, which would only flash.
_QUICK_SECONDS = 0.2
_FRAME_MS = 100


def wait_for(parent: QWidget, text: str, work: Callable[[Callable[[float], None]], T]) -> T:
    """Raises StoppedError if the user stops it. `work` ends when it next reports its share done."""
    outcome, stopped, progress = Future[T](), Event(), Progress(text=text)

    def report(fraction: float) -> None:
        nonlocal progress
        if stopped.is_set():
            raise StoppedError
        progress = Progress(text=text, fraction=fraction)

    def run() -> None:
        try:
            outcome.set_result(work(report))
        except Exception as error:
            outcome.set_exception(error)

    def draw() -> None:
        strip.show_progress(progress)
        if outcome.done():
            dialog.accept()

    Thread(target=run, daemon=True).start()
    if wait([outcome], _QUICK_SECONDS).not_done:
        dialog = QDialog(parent.window())
        dialog.setWindowTitle("decodescope")
        dialog.setMinimumWidth(560)
        QVBoxLayout(dialog).addWidget(strip := ProgressStrip())
        strip.stop.clicked.connect(dialog.reject)
        strip.start_clock()
        strip.show_progress(progress)
        timer = QTimer(dialog)
        timer.timeout.connect(draw)
        timer.start(_FRAME_MS)
        is_done = dialog.exec()
        timer.stop()
        dialog.deleteLater()
        if not is_done:
            stopped.set()
            raise StoppedError
    return outcome.result()
