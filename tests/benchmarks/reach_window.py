"""The window's side of `reach`. It prints what it measured."""

import json
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from PySide6.QtCore import QEventLoop, QTimer

from decodescope.backends.local import location, wire
from decodescope.session.reader import read_session
from decodescope_app.gui.tabs.tab_bar import SESSION_TABS
from decodescope_app.gui.window import Window
from decodescope_app.qt import application

SECONDS, RATE, BATCH = 15, 20_000, 32


def seconds_for(app, action):
    """With the painting."""
    start = time.perf_counter()
    action()
    app.processEvents()
    app.processEvents()
    return time.perf_counter() - start


def tabs(window, app, path):
    """In each tab that the session has: showing it, a click, a range, and a frame of a replay."""
    timed, dashboard, playhead = partial(seconds_for, app), window.dashboard, window.playhead
    found = {"open": timed(lambda: window.open(path))}
    steps = np.random.default_rng(0).integers(playhead.length, size=5).tolist()
    for index in range(dashboard.tabs.count()):
        if (
            tab := dashboard.tabs.tabText(index)
        ) not in SESSION_TABS or not dashboard.tabs.isTabVisible(index):
            continue
        dashboard.show_tab("Model")
        found[tab] = own = {"show": timed(partial(dashboard.show_tab, tab))}
        own["click"] = np.median([timed(partial(playhead.select_step, step)) for step in steps])
        own["range"] = timed(
            partial(playhead.select_span, (playhead.length // 4, playhead.length // 2))
        )
        playhead.select_span(None)
        playhead.seek(playhead.length // 2)
        playhead.toggle()
        own["replay"] = np.median([timed(partial(playhead.advance, 33)) for _ in range(9)])
        playhead.seek(playhead.length)
    return found | {"compare": timed(lambda: dashboard.compare_with(path))}


def saved(window, app, path):
    timed = partial(seconds_for, app)
    found = {"open": timed(lambda: window.open(path))}
    session, timeline = window.playhead.session, window.playhead.timeline
    moves = [partial(timeline.scale, session, 0.8), partial(timeline.shift, session, 0.1)] * 40
    for name in ("pan and zoom", "with the heat map"):
        timeline.fit(session)
        window.dashboard.timing.shows_heat.setChecked(name != "pan and zoom")
        found[name] = len(moves) / sum(map(timed, moves))
    window.dashboard.timing.shows_heat.setChecked(False)
    timeline.fit(session)
    steps = np.random.default_rng(0).integers(len(session.steps), size=30).tolist()
    found["click"] = 1000 * np.median(
        [timed(partial(window.playhead.select_step, it)) for it in steps]
    )
    peak = next(it for it in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in it)
    return found | {"memory": int(peak.split()[1]) * 1024 / 1e9}


def live(window, app, path):
    """An engine that sends recorded rows at a set pace stands in for a GPU."""
    location.engine_command = lambda *_: [
        sys.executable,
        "-m",
        "benchmarks.reach_window",
        "engine",
        path,
    ]
    ticks, loop = [], QEventLoop()
    timer = QTimer(
        interval=5, timeout=lambda: window.playhead.length and ticks.append(time.perf_counter())
    )
    timer.start()
    window.live.ended.connect(loop.quit)
    window.run()
    loop.exec()
    assert window.workbench.path, window.workbench.run_start.detail
    waits, count = np.diff(ticks) * 1000, len(read_session(window.workbench.path).tokens)
    # An event that comes at a random moment is likelier to meet a long wait.
    p99 = np.percentile(waits, 99, weights=waits, method="inverted_cdf")
    rate = count / (ticks[-1] - ticks[0])
    return {
        "sent": SECONDS * RATE,
        "saved": count,
        "rate": rate,
        "p99": float(p99),
        "longest": waits.max(),
    }


def engine(path):
    session, out = read_session(path), sys.stdout.buffer
    opening = {it: session.tables[it] for it in ("vocabulary", "vocabulary_bytes")}
    opening["requests"] = session.requests.repeat(BATCH)
    wire.greet(out)
    wire.send(out, "begin", session.info.model_dump(mode="json"), opening)
    wire.receive(sys.stdin.buffer), wire.receive(sys.stdin.buffer)
    start = time.perf_counter()
    for step in range(SECONDS * RATE // BATCH):
        own = slice(step * BATCH, (step + 1) * BATCH)
        tokens = session.tokens[own].copy()
        tokens["step"], tokens["request"] = step, range(BATCH)
        rows = {
            "steps": session.steps[step : step + 1],
            "tokens": tokens,
            "probes": session.probes[own],
        }
        time.sleep(max(0, start + step * BATCH / RATE - time.perf_counter()))
        wire.send(out, "rows", rows=rows | {"distributions": session.wide["distributions"][own]})
    wire.send(out, "end", {"status": "finished"})
    sys.stdin.buffer.read()


def main(part, path):
    if part == "engine":
        engine(path)
        return
    app, window = application(headless=False), Window()
    window.resize(1440, 900)
    window.show()
    window.draw()
    app.processEvents()
    print(json.dumps({"tabs": tabs, "saved": saved, "live": live}[part](window, app, path)))
    window.close()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
