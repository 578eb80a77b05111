"""The window with a million tokens, and live at 20,000 tokens a second."""

import json
import os
import subprocess
import sys

import numpy as np

from benchmarks.common import SCRATCH, Row
from paper import paper_session, save

TOKENS = 1_000_000


def rows(device):
    path = _million(SCRATCH / "million.h5")
    # Or the disk would still be busy with it.
    os.sync()
    runs = [_measure("saved", path) for _ in range(3)]
    found = {name: np.median([run[name] for run in runs]).item() for name in runs[0]}
    yield Row(
        "A million tokens: opening the session",
        "within 2 s",
        f"{found['open']:.2f} s",
        found["open"] <= 2,
    )
    for name in ("pan and zoom", "with the heat map"):
        rate = found[name]
        yield Row(f"… {name}", "30 frames/s", f"{rate:.0f} frames/s", rate >= 30)
    yield Row(
        "… the median click", "within 50 ms", f"{found['click']:.0f} ms", found["click"] <= 50
    )
    yield Row(
        "… the window's peak memory", "under 1 GB", f"{found['memory']:.2f} GB", found["memory"] < 1
    )
    found = _measure("live", path)
    saved = f"{found['saved']:,} of {found['sent']:,}, at {found['rate']:,.0f} a second"
    yield Row(
        "Live at 20,000 tokens/s: tokens saved", "all", saved, found["saved"] == found["sent"]
    )
    waits = f"{found['p99']:.0f} ms at p99, {found['longest']:.0f} ms at most"
    yield Row("… the window's wait to answer an event", "", waits, None)


def _measure(part, path):
    """In a process that has not imported torch, as the window's has not."""
    command = [sys.executable, "-m", "benchmarks.reach_window", part, path]
    return json.loads(subprocess.check_output(command))


def _million(path):
    """One request, so that every token has a step of its own: the most rows that so many need."""
    random = np.random.default_rng(0)
    stages = {"forward_ms": 5, "sampling_ms": 0.2, "grammar_mask_ms": 0.4, "probe_ms": 0.1}
    stages = {name: it * random.lognormal(0, 0.3, TOKENS) for name, it in stages.items()}
    words = [b" w%d" % number for number in range(200)]
    pieces = [words[it] for it in random.integers(200, size=TOKENS)]
    session = paper_session(pieces, sum(stages.values()).cumsum().tolist(), grammar=True, **stages)
    session.probes["logprob"], session.tokens["mask_ms"] = (
        -random.exponential(size=TOKENS),
        stages["grammar_mask_ms"],
    )
    return save(session, path)
