"""What a client costs and how true its times are, beside AIPerf and guidellm if on PATH."""

import resource
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

import decodescope
from benchmarks.common import SCRATCH, Row
from decodescope.spec.groups.model import DEFAULT_MODEL
from real_servers import ask

OURS = str(Path(sys.executable).with_name("decodescope"))


@contextmanager
def stand_in(ttft, tpot, slots=0):
    command = [sys.executable, "-m", "stand_in", *map(str, (ttft, tpot, slots))]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        yield server.stdout.readline().strip()


def _ours(url, streams, tokens, arrivals="--concurrency {}"):
    words = f"{arrivals.format(streams)} --max-tokens {tokens} --detail timing --overwrite"
    return [OURS, "run", "--server", url, "--prompt", "Hi", "-o", "run.h5", *words.split()]


def aiperf(url, streams, tokens, requests=None, model="m", prompt_tokens=16):
    # Without the two --no- options it polls other ports.
    return (
        f"aiperf profile --model {model} --url {url} --endpoint-type chat --streaming "
        f"--concurrency {streams} --request-count {requests or streams} --isl {prompt_tokens} "
        f"--osl {tokens} --tokenizer {DEFAULT_MODEL} --use-server-token-count --no-gpu-telemetry "
        "--no-server-metrics --ui-type none --artifact-dir aiperf"
    ).split()


def _guidellm(url, streams, tokens):
    folder = snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "*.txt"])
    return (
        f"guidellm run --backend kind=openai_http,target={url},model=m "
        f"--profile kind=concurrent,streams={streams} "
        f"--constraint kind=max_requests,count={streams} "
        f"--data kind=synthetic_text,prompt_tokens=16,output_tokens={tokens} "
        f"--tokenizer kind=hf_auto,model={folder} --output kind=json,path=b.json --disable-progress"
    ).split()


def _measure(command, url):
    """Its processes' CPU seconds, the seconds to its first request, and the server's log."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run(command, cwd=SCRATCH, check=True, capture_output=True)
    after, log = resource.getrusage(resource.RUSAGE_CHILDREN), ask(f"{url}/log")
    return sum(after[:2]) - sum(before[:2]), min(log["posted"]) - began, log


def _costs():
    """A short run is taken from a long one, which leaves what the chunks cost."""
    clients = {"decodescope": _ours, "aiperf": aiperf, "guidellm": _guidellm}
    with stand_in(0.01, 0.01) as url:
        for name, client in clients.items():
            if name == "decodescope" or shutil.which(name):
                short, long = (_measure(client(url, 32, tokens), url) for tokens in (150, 4150))
                yield name, (long[0] - short[0]) / (32 * 4000) * 1e6, min(short[1], long[1])


def _errors(streams, how, arrivals):
    """Against the moments at which the server really wrote."""
    with stand_in(0.2, 0.02) as url:
        first, last = (
            1000 * np.array(_measure(_ours(url, streams, 200, arrivals), url)[2]["waited"]).T
        )
    latency = decodescope.report(SCRATCH / "run.h5")["latency"]
    for name, truth in (("ttft", first.mean()), ("tpot", (last - first).mean() / 199)):
        error = latency[name]["mean_ms"] - truth
        yield Row(
            f"The error of the mean {name.upper()}, with {streams} streams that open {how}",
            "within 1 ms or 2%",
            f"{error:+.3f} ms of {truth:.1f} ms",
            bool(abs(error) <= max(1, 0.02 * truth)),
        )


def rows(device):
    yield from _errors(256, "within two seconds", "--requests {} --rate 128")
    yield from _errors(256, "at once", "--concurrency {}")
    (_, ours, start), *peers = _costs()
    yield Row("A server run's CPU for each chunk", "", f"{ours:.1f} µs", None)
    yield Row(
        "From the command to its first request", "within 1.5 s", f"{start:.2f} s", start <= 1.5
    )
    for name, theirs, their_start in peers:
        measured = f"{ours / theirs:.2f}× of {theirs:.1f} µs; it starts in {their_start:.1f} s"
        yield Row(f"… that CPU against {name}'s", "at most 0.5×", measured, ours <= theirs / 2)
