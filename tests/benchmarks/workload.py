"""A set of 15,000 requests: the memory that it takes, and the time to open its Requests view."""

import time
import tracemalloc

import tiny
from benchmarks.common import SCRATCH, Row
from decodescope.backends.local.engine import Engine
from decodescope.session.session import Session
from decodescope.spec.resolving import make_spec
from decodescope_app.gui.window import Window
from decodescope_app.qt import application

REQUESTS = 15_000


def rows(device):
    prompts = [f"Prompt number {number}" for number in range(REQUESTS)]
    settings = {"prompts": prompts, "concurrency": 32, "max_tokens": 16, "device": device}
    spec = make_spec(settings | {"model": tiny.save(SCRATCH / "tiny")})
    path, samples = SCRATCH / "set.h5", []

    def sample(update):
        if isinstance(update, Session) and len(update.steps) % 50 == 0:
            samples.append((len(update.tokens), tracemalloc.get_traced_memory()[0]))

    # The resident size would hide growth into memory that earlier parts have freed.
    tracemalloc.start()
    with Engine() as engine:
        session = engine.run(spec, path, on_update=sample)
    tracemalloc.stop()
    used = session.tables["memory"]["used_bytes"]
    growth = used[-1] / used[len(used) // 10]
    name = (
        f"{REQUESTS:,} requests on a tiny model: the engine's memory at the end, over that at 10%"
    )
    yield Row(name, "flat", f"{growth - 1:+.1%}", bool(growth < 1.05))
    (first_tokens, first), (last_tokens, last) = samples[len(samples) // 10], samples[-1]
    each = (last - first) / (last_tokens - first_tokens)
    grown = f"{(last - first) / 1e6:.0f} MB, {each:.0f} bytes a token"
    yield Row("… the client's growth, which is the records", "", grown, None)

    app, window = application(headless=False), Window()
    window.show()
    window.dashboard.show_tab("Requests")
    app.processEvents()
    start = time.perf_counter()
    window.open(path)
    app.processEvents()
    seconds = time.perf_counter() - start
    window.close()
    yield Row("… opening it in the Requests view", "within 2 s", f"{seconds:.2f} s", seconds <= 2)
