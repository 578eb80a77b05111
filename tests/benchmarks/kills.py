"""Kills the app or the engine at random moments, and opens what is left."""

import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

import tiny
from benchmarks.common import SCRATCH, Row, spec_for
from decodescope.errors import DecodescopeError
from decodescope.session.reader import read_session

KILLS = 100
_APP = """
import os, pathlib, sys, time
from decodescope.backends.local.engine import Engine
from decodescope.spec.run_spec import RunSpec
def tell(update):
    if hasattr(update, "tokens") or update.text == "Reading the prompt":
        # One write, so that a kill leaves no half line.
        os.write(1, b"%f %d\\n" % (time.time(), len(getattr(update, "tokens", ()))))
Engine().run(RunSpec.model_validate_json(sys.argv[1]), pathlib.Path(sys.argv[2]), on_update=tell)
"""


def rows(device):
    model = tiny.save(SCRATCH / "tiny")
    spec = spec_for(
        device, model=model, random_weights=False, max_tokens=4000, batch_size=4, threads=1
    )
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda number: _kill(spec, number), range(KILLS)))
    unreadable = found.count(None)
    figure = f"Of {KILLS} kills of the app or the engine, sessions that do not open"
    yield Row(figure, "none", str(unreadable), unreadable == 0)
    lost = max(it for it in found if it is not None)
    yield Row("… the most that one lost", "under 1 s", f"{lost:.2f} s", lost < 1)


def _kill(spec, number):
    """The seconds of tokens that were lost, or None if the file cannot be read."""
    path, chance, seen = SCRATCH / f"killed{number}.h5", random.Random(number), []
    command = [sys.executable, "-c", _APP, spec.model_dump_json(), path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as app:
        app.stdout.readline()
        reader = threading.Thread(target=lambda: seen.extend(map(bytes.split, app.stdout)))
        reader.start()
        # A quarter fall while the file is being made.
        time.sleep(chance.uniform(0, 0.05 if number % 8 < 2 else 2))
        killed = time.time()
        (psutil.Process(app.pid).children()[0] if number % 2 else app).kill()
        reader.join()
    if not path.exists():
        return None if seen else 0
    try:
        saved = len(read_session(path).tokens)
    except DecodescopeError:
        return None
    finally:
        path.unlink()
    return max([0, *(killed - float(when) for when, count in seen if int(count) > saved)])
