"""The window with a million tokens, and live at 20,000 tokens a second."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np

from benchmarks.common import SCRATCH, Row
from decodescope.session.records import Origin, make_rows
from paper import paper_session, paper_set, paper_speculation, save

TOKENS = 1_000_000


def rows(device):
    path = save(one_request(TOKENS), SCRATCH / "million.h5")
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
    for name, make in SHAPES.items():
        yield from _tab_rows(name, save(make(), SCRATCH / "tabs.h5"))
        (SCRATCH / "tabs.h5").unlink()


def _tab_rows(name, path):
    found = _measure("tabs", path)
    opening, comparing = found.pop("open"), found.pop("compare")
    yield Row(f"{name}: opening it", "within 2 s", f"{opening:.2f} s", opening <= 2)
    for tab, seconds in found.items():
        times = ", ".join(f"{action} {1000 * own:,.0f} ms" for action, own in seconds.items())
        yield Row(f"… {tab}", "each within 2 s", times, max(seconds.values()) <= 2)
    yield Row("… comparing it with itself", "", f"{comparing:.2f} s", None)


def _measure(part, path):
    """In a process that has not imported torch, as the window's has not."""
    command = [sys.executable, "-m", "benchmarks.reach_window", part, path]
    return json.loads(subprocess.check_output(command))


def one_request(count):
    """Every token has a step of its own: the most rows that so many need."""
    random = np.random.default_rng(0)
    stages = {"forward_ms": 5, "sampling_ms": 0.2, "grammar_mask_ms": 0.4, "probe_ms": 0.1}
    stages = {name: time * random.lognormal(0, 0.3, count) for name, time in stages.items()}
    words = [b" w%d" % number for number in range(200)]
    pieces = [words[word] for word in random.integers(200, size=count)]
    session = paper_session(pieces, sum(stages.values()).cumsum().tolist(), grammar=True, **stages)
    session.probes["logprob"], session.tokens["mask_ms"] = (
        -random.exponential(size=count),
        stages["grammar_mask_ms"],
    )
    return session


def many_requests():
    """In batches of 32."""
    session = paper_set(
        [
            [10 * (request // 32 * 100 + token + 1) for token in range(100)]
            for request in range(TOKENS // 100)
        ]
    )
    spec = session.info.spec.model_copy(update={"requests": len(session.requests)})
    return replace(session, info=session.info.model_copy(update={"spec": spec}))


def with_drafts():
    """Each round accepts two of its four draft tokens."""
    rounds = TOKENS // 3
    session = paper_session(
        [b" a", b" b", b" c"] * rounds, np.repeat(15.0 * np.arange(1, rounds + 1), 3).tolist()
    )
    session.tokens["origin"] = [Origin.ACCEPTED, Origin.ACCEPTED, Origin.CORRECTED] * rounds
    session.tables["rounds"] = make_rows(
        "rounds", rounds, request=0, step=range(rounds), drafted=4, accepted=2, copied=0
    )
    session.tables["drafts"] = make_rows("drafts", 4 * rounds, id=1)
    return replace(session, info=paper_speculation().info)


SHAPES = {
    "1,000 tokens": lambda: one_request(1000),
    "A million tokens in one request": lambda: one_request(TOKENS),
    "A million tokens in 10,000 requests": many_requests,
    "A million tokens with speculation": with_drafts,
}
