"""Three questions, each from a finding or one command to its verdict, on the real servers."""

import json
import shlex
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import decodescope
from applications import post, user
from decodescope.analysis.findings import findings
from real_servers import installed, llama_server, vllm, vllm_command

pytestmark = pytest.mark.servers
CHAT = "/v1/chat/completions"


def ask(url, text, tokens, after=0.0):
    time.sleep(after)
    post(url, CHAT, user(text, max_tokens=tokens, temperature=0, stream=True, ignore_eos=True))


def test_one_slot_or_four(gguf, tmp_path):
    with (
        llama_server(gguf, "-np", 1) as server,
        decodescope.record(server, path := tmp_path / "a.h5") as url,
        ThreadPoolExecutor() as pool,
    ):
        for chat in range(4):
            pool.submit(ask, url, f"Story {chat}", 50, chat / 20)
    command = shlex.join([installed("llama-server"), "-m", str(gguf), "-t", "1", "-c", "2048"])
    result = decodescope.try_cure(path, "queued", command=f"{command} --offline -np 1", repeats=4)
    (four,) = result.variants
    assert decodescope.report(result)["decision"].startswith(
        "The cure is a trade: with --parallel 4"
    )
    assert four.metrics["ttft"].ratio < 0.5 < 1 < four.metrics["tpot"].ratio
    assert four.traffic.breakdown_ms.get("queue", 0) < result.base.traffic.breakdown_ms["queue"] / 3
    assert four.command.endswith("--offline --port {port} --parallel 4")


def test_which_batch_size_stops_the_pauses(tmp_path, cli):
    with (
        vllm() as server,
        decodescope.record(server, tmp_path / "a.h5") as url,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(ask, url, "Tell a story", 100)
        pool.submit(ask, url, "The quick brown fox jumps over a dog. " * 190, 2, 0.6)
    words = vllm_command("{port}", "--max-num-batched-tokens", "{tokens}", "--max-num-seqs", 8)
    varied = ("--vary", "tokens=2048,128", "--repeats", 4)
    result = json.loads(
        cli("sweep", "a.h5", "--launch", shlex.join(words), *varied, "--json").stdout
    )
    assert result["metrics"]["pause"]["verdict"] == "faster"
    assert result["decision"].startswith(("Use tokens=128", "tokens=128 is a trade"))
    assert "the longest pause falls" in result["decision"]


def test_does_moving_the_timestamp_help(gguf, tmp_path):
    rules, history = " ".join(f"Rule {number}: be brief." for number in range(40)), []
    # With flash attention on a CPU, a prompt's short rest takes almost as long as all of it.
    with llama_server(gguf, "-np", 1, "-fa", "off") as server, decodescope.Server(server) as engine:
        with decodescope.record(server, path := tmp_path / "a.h5") as url:
            for turn in range(4):
                history.append({"role": "user", "content": f"Question {turn}?"})
                system = {"role": "system", "content": f"It is 12:0{turn}. {rules}"}
                body = {"messages": [system, *history], "max_tokens": 4, "temperature": 0}
                reply = json.loads(post(url, CHAT, body)[1])
                history.append(reply["choices"][0]["message"])
        (finding,) = findings(decodescope.load(path))
        result = decodescope.try_cure(path, finding.kind, engine=engine, repeats=4)
    (moved,) = result.variants
    assert decodescope.report(result)["decision"].startswith(
        "The cure works: with the change moved"
    )
    assert result.base.traffic.cached_share < 0.1 and moved.traffic.cached_share > 0.6
    saved_ms = result.base.traffic.total_ms - moved.traffic.total_ms
    assert saved_ms == pytest.approx(finding.cost_ms, rel=0.5)
