"""What the plug-in costs a real vLLM, beside vLLM's torch profiler."""

import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np

import decodescope
from benchmarks.common import SCRATCH, Row, ratio
from decodescope.api import _recording
from decodescope.backends.inside.bundle import plug_in_environment, write_plug_in
from decodescope.backends.inside.inside import InsideVllm
from decodescope.spec.groups.model import DEFAULT_MODEL
from real_servers import ask, find, free_port, vllm_command, vllm_environment


def _step_times():
    write_plug_in(SCRATCH / "plug-in")
    (logs := SCRATCH / "logs").mkdir()
    own = {"PYTHONPATH": str(SCRATCH / "plug-in"), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    env = os.environ | vllm_environment() | plug_in_environment(str(logs), "full") | own
    script = Path(__file__).with_name("vllm_steps.py").read_text()
    command = [Path(find("vllm")).with_name("python"), "-c", script, DEFAULT_MODEL, "48"]
    output = subprocess.run(command, env=env, cwd=SCRATCH, capture_output=True, text=True)
    assert "TIMES " in output.stdout, output.stderr[-3000:]
    return json.loads(output.stdout.partition("TIMES ")[2].splitlines()[0])


def _seconds_to_open():
    """From the stop to a session that has been read. Ending vLLM comes after that."""
    inside = InsideVllm(vllm_command(free_port()), detail="full")
    with inside:
        with _recording(inside, path := SCRATCH / "inside.h5", overwrite=True):
            while not inside.is_ready:
                time.sleep(0.1)
            body = {"prompt": ["Once"] * 32, "max_tokens": 80, "ignore_eos": True}
            ask(f"{inside.url}/v1/completions", body)
            began = time.perf_counter()
        assert len(decodescope.load(path).tokens) == 32 * 80
        return time.perf_counter() - began


def rows(device):
    if not find("vllm"):
        yield Row("The plug-in for vLLM", "", "not measured: run `make test-servers` first", None)
        return
    for batch, times in _step_times().items():
        where = f"batch {batch}, of a {np.median(times['without']):.1f} ms step"
        for side, limit in (("timing", 0.01), ("full", 0.03)):
            cost = ratio(times[side], times["without"])
            figure = f"The plug-in's cost, {side}, {where}"
            yield Row(figure, f"≤ {limit:.0%}", cost.percent(), cost.within(high=1 + limit))
        slowed = np.mean(times["profiler"]) / np.mean(times["before"]) - 1
        measured = f"{slowed:+.0%}, and {times['stopping_s']:.1f} s to save 8 steps"
        yield Row(f"vLLM's torch profiler, {where}", "", measured, None)
    seconds = _seconds_to_open()
    yield Row(
        "From Stop to the open session, 2,560 tokens", "≤ 1 s", f"{seconds:.2f} s", seconds <= 1
    )
