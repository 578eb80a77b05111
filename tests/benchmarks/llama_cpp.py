"""The llama.cpp runtime against llama.cpp's own calls, in the same library."""

import subprocess
import sys
import time
from pathlib import Path

import llama_cpp
import numpy as np
import torch

import ggufs
from benchmarks.common import SCRATCH, Row, alternate, mean_step_ms, ratio, record
from decodescope.analysis.findings import findings, is_ready_for_findings
from decodescope.backends.local.engine import Engine
from decodescope.session.records import partial_rows
from decodescope.session.session import Session
from decodescope.spec.resolving import make_spec
from decodescope.worker.environment import usable_cores
from decodescope.worker.kernels.probe import probe
from decodescope.worker.kernels.sampler import apply_masks, distribution, pick

COMMAND = Path(sys.executable).with_name("decodescope")
TOKENS = 48
STORY = "Once upon a time, in a village by the sea,"
# It never ends, and its masks cost next to nothing.
ENDLESS = {
    "format": "regex",
    "text": "[A-Za-z ,.]{20000}",
    "strategy": "mask-first",
    "other_stacks": "off",
}


def rows(device):
    if device != "cpu":
        return
    with Engine() as engine:
        for size in ("135M", "360M"):
            source = _convert(size)
            for kind in ("Q8_0", "Q4_0"):
                path = ggufs.quantised(source, kind)
                yield from _against_llama_cpp(engine, path, f"{size} {kind}")
        path, fewer = ggufs.quantised(SCRATCH / "135M.gguf", "Q8_0"), usable_cores() - 1 or 1
        yield next(_against_llama_cpp(engine, path, "135M Q8_0, with a core free", fewer))
        yield _in_the_loop(engine, path, "every core in use", usable_cores())
        yield _in_the_loop(engine, path, "a core free", fewer)
        yield _until_the_findings(engine, path)
    yield _growth()
    yield from _starting(path)


def _convert(size):
    return ggufs.save_smollm(SCRATCH, size)


def _spec(path, **more):
    return make_spec(
        {"model": path, "prompt": STORY, "raw": True, "like": "llama.cpp", "max_tokens": TOKENS}
        | more
    )


def _against_llama_cpp(engine, path, case, threads=None):
    threads = threads or torch.get_num_threads()
    spec = _spec(path, threads=threads)
    session = record(engine, spec)
    prompt, tokens = session.prompt_ids(0).tolist(), session.output_ids(0).tolist()
    options = {
        "n_ctx": 256,
        "n_threads": threads,
        "n_threads_batch": threads,
        "flash_attn": True,
        "verbose": False,
    }
    bare = llama_cpp.Llama(path, **options)

    def bare_step_ms():
        bare.reset()
        bare.eval(prompt)
        one, context = (llama_cpp.llama_token * 1)(), bare.ctx
        start = time.perf_counter()
        for one[0] in tokens[:-1]:
            llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(one, 1))
            llama_cpp.llama_synchronize(context)
        return (time.perf_counter() - start) * 1000 / (len(tokens) - 1)

    def our_step_ms():
        return mean_step_ms(record(engine, spec))

    speed = ratio(*alternate(bare_step_ms, our_step_ms, pairs=10))
    figure = f"Tokens/s with full recording against a bare `llama_decode` loop: {case}"
    yield Row(figure, "at least 0.98×", speed.times(), speed.within(low=0.98))
    peer = llama_cpp.Llama(path, logits_all=True, **options)

    def peer_step_ms():
        stream = peer.create_completion(STORY, max_tokens=12, logprobs=10, seed=0, stream=True)
        return np.median(np.diff([time.perf_counter() for _ in stream][:-1])) * 1000

    speed = ratio(*alternate(peer_step_ms, our_step_ms, pairs=3))
    yield Row(
        "… against `create_completion` with ten logprobs",
        "at least 2×",
        speed.times(),
        speed.within(low=2),
    )


def _in_the_loop(engine, path, case, threads):
    steps = np.concatenate(
        [record(engine, _spec(path, grammar=ENDLESS, threads=threads)).steps[1:] for _ in range(5)]
    )
    spent = 1000 * np.median(steps["probe_ms"] + steps["mask_apply_ms"] + steps["sampling_ms"])
    figure = f"The stages `probe`, `mask_apply` and `sampling` together, at 49k tokens: {case}"
    return Row(figure, "at most 200 µs", f"{spent:,.0f} µs", bool(spent <= 200))


def _until_the_findings(engine, path):
    """Under sample-first, whose further passes once came before them."""
    spec, moments = _spec(path, grammar={"format": "json", "text": "{}"}, max_tokens=256), []

    def watch(update):
        if isinstance(update, Session) and not moments:
            moments.append(time.perf_counter())
        elif isinstance(update, Session) and len(moments) == 1 and is_ready_for_findings(update):
            findings(update)
            moments.append(time.perf_counter() - update.tokens["time_ms"][-1] / 1000)

    engine.run(spec, SCRATCH / "run.h5", overwrite=True, on_update=watch)
    wait = moments[1] - moments[0]
    return Row("From the last token to the findings", "under 1 s", f"{wait:.2f} s", bool(wait < 1))


def _growth():
    def kernels_us(width):
        random = np.random.default_rng(0)
        logits = 3 * random.standard_normal((1, width), np.float32)
        bits = random.integers(256, size=(1, width // 8), dtype=np.uint8)
        tables, times = [partial_rows(table) for table in ("probes", "distributions")], []
        for _ in range(200):
            start = time.perf_counter()
            allowed, masked = apply_masks(logits, bits)
            drawn_from = distribution(masked[0], (0.8, 40.0, 0.95, 0.05, 3.0, 0.0, 1.0, 2.0))
            probe(logits[0], masked[0], allowed[0], pick(*drawn_from, 0.5), *drawn_from, *tables, 0)
            times.append(time.perf_counter() - start)
        return np.median(times) * 1e6

    small, large = kernels_us(49_152), kernels_us(262_144)
    measured = f"{small:,.0f} µs and {large:,.0f} µs"
    return Row(
        "… their kernels alone, at 49k and 256k", "linear (5.3×)", measured, bool(large / small < 6)
    )


def _starting(path):
    def seconds(*command):
        start = time.perf_counter()
        subprocess.run(command, capture_output=True, check=True)
        return time.perf_counter() - start

    run = COMMAND, "run", "-o", SCRATCH / "first.h5", "--overwrite", "--model", path
    ours, importing = alternate(
        lambda: seconds(*run, "--prompt", "Hi", "--max-tokens", "1"),
        lambda: seconds(sys.executable, "-c", "import torch"),
        pairs=3,
    )
    wait = ratio(ours, importing)
    measured = f"{wait.times()}, {np.median(ours):.1f} s"
    yield Row(
        "A run of one token on a GGUF, against `import torch`",
        "at most 1.3×",
        measured,
        wait.within(high=1.3),
    )
    inspecting = np.median([seconds(COMMAND, "inspect", path, "--prompt", "Hi") for _ in range(3)])
    yield Row(
        "`inspect` on a GGUF, with a prompt",
        "under 2 s",
        f"{inspecting:.2f} s",
        bool(inspecting < 2),
    )
