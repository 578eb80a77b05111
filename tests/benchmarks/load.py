"""Whether a search finds a known capacity, and a real server's figures agree with AIPerf's."""

import json
import shutil
import subprocess
import time

import decodescope
import real_servers
from benchmarks.common import SCRATCH, Row
from benchmarks.server import aiperf, stand_in
from ggufs import quantised, save_smollm

# Slots, TTFT and TPOT in seconds, and output tokens.
_SERVERS = ((2, 0.1, 0.03, 16), (12, 0.05, 0.01, 32), (100, 0.02, 0.01, 32))


def _searches():
    for slots, ttft, tpot, tokens in _SERVERS:
        with stand_in(ttft, tpot, slots) as url, decodescope.Server(url) as server:
            began, spec = time.monotonic(), {"max_tokens": tokens, "limits": {"ttft_ms": 500}}
            found = decodescope.sweep_load(spec, engine=server).capacity_rps
        known, seconds = slots / (ttft + tpot * (tokens - 1)), time.monotonic() - began
        yield Row(
            f"The capacity that a search finds, of a stand-in that serves {known:.3g} requests/s",
            "within 10% in a minute",
            f"{found / known - 1:+.1%} in {seconds:.0f} s",
            abs(found / known - 1) <= 0.1 and seconds < 61,
        )


def _against_aiperf(url, concurrency, requests=24, tokens=32):
    held = ["--extra-inputs", "ignore_eos:true", "--extra-inputs", "cache_prompt:false"]
    command = [*aiperf(url, concurrency, tokens, requests, prompt_tokens=32), *held]
    subprocess.run(command, cwd=SCRATCH, check=True, capture_output=True)
    theirs = json.loads((SCRATCH / "aiperf" / "profile_export_aiperf.json").read_text())
    with decodescope.Server(url) as server:
        asked = {"concurrencies": [concurrency], "input_tokens": 32, "time_limit": 30}
        (ours,) = decodescope.sweep_load({"max_tokens": tokens}, engine=server, **asked).points
    for name, own, key in (
        ("mean TTFT, in ms", ours.ttft_mean_ms, "time_to_first_token"),
        ("mean TPOT, in ms", ours.tpot_mean_ms, "inter_token_latency"),
        ("requests/s", ours.requests_per_second, "request_throughput"),
        ("prompt tokens", ours.mean_prompt_tokens, "input_sequence_length"),
    ):
        other = theirs[key]["avg"]
        figure = f"llama-server at a concurrency of {concurrency}, against AIPerf: {name}"
        yield Row(
            figure, "within 10%", f"{own:.4g} against {other:.4g}", abs(own / other - 1) <= 0.1
        )


def rows(device):
    yield from _searches()
    if real_servers.find("llama-server") and shutil.which("aiperf"):
        with real_servers.llama_server(quantised(save_smollm(SCRATCH), "Q8_0")) as url:
            for concurrency in (1, 2):
                yield from _against_aiperf(url, concurrency)
