"""The time from starting `decodescope` to its window's first paint."""

import statistics
import subprocess
import sys
import time

_CHILD = """
import os
from decodescope_app.cli.main import main
from decodescope_app.gui.window import Window
Window.paintEvent = lambda self, event: os._exit(0)
main()
"""


def first_paint_seconds(repeats=5):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", _CHILD], check=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


if __name__ == "__main__":
    print(f"{first_paint_seconds():.2f} s")
