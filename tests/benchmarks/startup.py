"""The time from starting `decodescope` to its window's first paint."""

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
    times = []
    for _ in range(9):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", _CHILD], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    seconds = statistics.median(times)
    yield Row(
        "Start to the window's first paint", "within 1.5 s", f"{seconds:.2f} s", seconds <= 1.5
    )
