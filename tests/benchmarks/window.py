"""Whether an open window keeps up with a run, and whether it changes the figures."""

import time

import numpy as np
from PySide6.QtCore import QEventLoop

from benchmarks.common import Row, alternate, ratio, record, spec_for
from decodescope.analysis.timing.stages import decode_steps, stage_times
from decodescope.session.stages import stages_of_a_run
from decodescope_app.gui.window import Window
from decodescope_app.qt import application


def rows(device):
    spec = spec_for(device, max_tokens=100 if device == "cpu" else 1000)
    application(headless=False)
    window = Window()
    window.resize(1440, 900)
    window.show()
    window.draw()
    window.form.fill(spec)
    # For each run, the wall clock and the window's CPU clock at each frame.
    runs = []
    window.playhead.advanced.connect(
        lambda: runs[-1].append((time.perf_counter(), time.thread_time()))
    )

    def in_window():
        runs.append([])
        window.live.ended.connect((loop := QEventLoop()).quit)
        window.run()
        loop.exec()
        return decode_steps(window.playhead.session)

    shown, headless = alternate(
        in_window, lambda: decode_steps(record(window.live.engine, spec)), pairs=16
    )
    window.close()
    wall, cpu = np.concatenate([np.diff(frames, axis=0) for frames in runs[1:]]).T
    rate, share = 1 / wall.mean(), cpu.sum() / wall.sum()
    yield Row("Live frames", "10 a second", f"{rate:.1f} a second", round(rate) >= 10)
    yield Row("… the median frame's CPU time", "", f"{np.median(cpu) * 1000:.1f} ms", None)
    yield Row("… the window's share of one core", "", f"{share:.1%}", None)
    for stage in ("total", *stages_of_a_run(has_grammar=True, speculates=False)):
        change = ratio(
            *([stage_times(steps, stage).mean() for steps in side] for side in (shown, headless))
        )
        subject = "the whole step, stalls included" if stage == "total" else f"mean of `{stage}`"
        figure = f"Window open against headless: {subject}"
        yield Row(figure, "within 3%", change.percent(), change.within(0.97, 1.03))
