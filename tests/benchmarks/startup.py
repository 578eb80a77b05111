"""The time from starting `decodescope` to its window's first paint, and to the end of `doctor`."""

import statistics
import subprocess
import sys
import time

from benchmarks.common import Row

_CHILD = """
import os
from decodescope_app.cli.main import main
from decodescope_app.gui.window import Window
Window.paintEvent = lambda self, event: os._exit(0)
main()
"""


def rows(device):
    seconds = _median_seconds("-c", _CHILD)
    yield Row(
        "Start to the window's first paint", "within 1.5 s", f"{seconds:.2f} s", seconds <= 1.5
    )
    seconds = _median_seconds("-c", "from decodescope_app.cli.main import main; main()", "doctor")
    yield Row("`decodescope doctor`", "within 2.5 s", f"{seconds:.2f} s", seconds <= 2.5)


def _median_seconds(*arguments):
    times = []
    for _ in range(9):
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)
