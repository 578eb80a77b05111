"""A verdict is given only on figures that are defined alike, of runs that did the same work."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

import decodescope
from decodescope.backends.server.server import Server
from decodescope.errors import DecodescopeError
from decodescope.session.info import Observed, ServerInfo
from decodescope.spec.arrivals import arrival_times
from decodescope.studies.experiment import plans
from decodescope.studies.load_sweep.wording import describe_sweep
from paper import paper_session
from served import LONG, conversation, kinds
from stand_in import DONE, chunk, paced, usage


def failing_every_other(server, body):
    if len(server.bodies) % 2:
        return paced(0.02, 0.005)(body)
    return [chunk("a"), chunk("b"), {"error": "Out of memory"}]


@pytest.mark.parametrize("again", [False, True])
def test_failed_requests_fail_the_gate_and_come_first(stand_in, run_on, cli, again):
    good, bad = stand_in(paced(0.02, 0.005)), stand_in(lambda body: failing_every_other(bad, body))
    for server in (good, bad):
        run_on(server.url, requests=4, max_tokens=10)
    words = ["compare", "served-0.h5", "served-1.h5", "--threshold", 10]
    words += ["--repeats", 2, "--server", good.url, "--server", bad.url] if again else []
    done, data = cli(*words), json.loads(cli(*words, "--json").stdout)
    assert done.returncode == 1 and done.stdout.startswith("More requests failed")
    assert (data["errors"]["base"], data["errors"]["variant"]) == (0, 4 if again else 2)
    assert {(one["ratio"], one["verdict"]) for one in data["metrics"].values()} == {(None, None)}


def test_a_side_on_which_everything_failed_is_a_result(stand_in, run_on, cli):
    for answer in (paced(0, 0), lambda body: [500, b"Broken"]):
        run_on(stand_in(answer).url, requests=2, max_tokens=3)
    for names in (["served-0.h5", "served-1.h5"], ["served-1.h5"] * 2):
        done = cli("compare", *names, "--threshold", 10, "-o", "both.h5", "--overwrite")
        assert done.returncode == 1 and "Broken" in done.stdout and "faster" not in done.stdout
        assert not cli("export", "both.h5", "-o", "both.png", "--overwrite").returncode


def test_the_latencies_leave_out_the_requests_that_failed(stand_in, run_on):
    server = stand_in(lambda body: failing_every_other(server, body))
    data = decodescope.report(run_on(server.url, requests=4, max_tokens=10))
    totals = [one["total_ms"] for one in data["requests"] if one["finish_reason"] != "error"]
    assert data["latency"]["total"]["mean_ms"] == pytest.approx(sum(totals) / 2)
    assert data["latency"]["ttft"]["count"] == 2 and data["findings"][0]["kind"] == "error"


def test_stalls_stay_in_beside_a_server_whose_own_cannot_be_seen():
    times = [100 + 30 * token for token in range(40)]
    stalled, idle = (paper_session([b"a"] * 40, times, stalled_ms=ms) for ms in (24, 0))
    server = ServerInfo(kind="openai", title="Paper", url="")
    facts = {"server": server, "observed": Observed(stage_times=False)}
    served = replace(idle, info=idle.info.model_copy(update=facts))
    (variant,) = decodescope.compare(stalled, served).variants
    assert [one.ratio for one in (*variant.metrics.values(), variant.stages["total"])] == [1] * 5
    assert decodescope.compare(stalled, idle).variants[0].metrics["tpot"].ratio == pytest.approx(5)


def test_running_again_keeps_the_arrivals(stand_in, run_on, cli):
    servers = [stand_in(paced(0.05, 0.001), slots=slots) for slots in (8, 1)]
    for server in servers:
        session = run_on(server.url, requests=12, rate=300, max_tokens=3)
    for spec in plans.both_again({"A": session, "B": session}).specs.values():
        assert list(arrival_times(spec)) == list(session.requests["due_ms"])
    urls = [word for server in servers for word in ("--server", server.url)]
    done = cli("compare", "served-0.h5", "served-1.h5", "--repeats", 2, "--json", *urls)
    # With one slot, the last request waits for the eleven before it.
    assert json.loads(done.stdout)["metrics"]["ttft"]["ms"] > 11 * 50 / 2 - 40


def test_a_local_repeat_keeps_the_arrivals_of_its_forced_tokens(run):
    session = run(prompts=["a", "b", "c"], rate=50, max_tokens=3)
    plan = plans.vary(session, {"other": {"sampling.top_k": 3}})
    for spec in plan.specs.values():
        assert spec.prompts[2].forced
        assert list(arrival_times(spec)) == list(session.requests["due_ms"])


def caching(reports_hits):
    """A server that keeps every prompt, and has a token for every four characters."""
    seen = [""]

    def answer(body):
        text = "".join(turn["content"] for turn in body["messages"])
        hits = max(len(os.path.commonprefix([text, one])) for one in seen) // 4  # noqa: RUF071
        seen.append(text)
        total = usage(2, len(text) // 4 + 1, hits if reports_hits else None)
        return [chunk("a"), 0.001, chunk("b", "length"), total, DONE]

    return answer


@pytest.mark.parametrize("reports_hits", [True, False])
def test_a_cache_that_was_not_empty_leaves_no_verdict_on_ttft(stand_in, run_on, reports_hits):
    server = stand_in(caching(reports_hits))
    broken, fixed = conversation(lambda turn: f"{turn}th trace. "), conversation(lambda turn: "")
    fresh, seen, mended = (
        run_on(server.url, prompts=prompts, keep_cache=True) for prompts in (broken, broken, fixed)
    )
    assert ["warm_cache" in kinds(one) for one in (fresh, seen, mended)] == [
        False,
        reports_hits,
        False,
    ]
    metrics = decodescope.compare(seen, mended).variants[0].metrics
    assert "earlier run" in metrics["ttft"].withheld and metrics["ttft"].verdict is None
    assert metrics["tpot"].verdict
    assert (
        bool(decodescope.compare(fresh, mended).variants[0].metrics["ttft"].verdict) == reports_hits
    )


def test_answers_that_a_log_brought_along_do_not_explain_a_warm_cache(stand_in, run_on):
    server, roles = stand_in(caching(True)), ("system", "user", "assistant", "user")
    prompts = [
        {
            "messages": [
                {"role": role, "content": text} for role, text in zip(roles, texts, strict=True)
            ]
        }
        for texts in (("Be brief. " * 9, f"{n}?", f"{n} {LONG}", "And?") for n in range(3))
    ]
    runs = [run_on(server.url, prompts=prompts, keep_cache=True) for _ in range(2)]
    assert ["warm_cache" in kinds(one) for one in runs] == [False, True]


def test_a_run_that_was_stopped_on_a_hanging_server_fails_the_gate(stand_in, run_on, cli, tmp_path):
    def answer(body):
        if len(hanging.bodies) > 2:
            stop.set()
            return [60.0]
        return paced(0, 0.005)(body)

    hanging, stop = stand_in(answer), threading.Event()
    spec = run_on(stand_in(paced(0, 0.005)).url, requests=5, max_tokens=5).whole_spec()
    with Server(hanging.url) as backend:
        assert backend.run(spec, tmp_path / "hung.h5", stop=stop).outcome.status == "stopped"
    done = cli("compare", "served-0.h5", "hung.h5", "--threshold", 10)
    assert done.returncode == 1 and "3 of 5" in done.stdout and "same tokens" not in done.stdout


def test_the_finished_repeats_are_kept_when_a_server_goes_away(stand_in, run_on, cli, tmp_path):
    def listing():
        return [503] if len(dying.bodies) > 5 else {"data": [{"id": "m"}]}

    good, dying = (
        stand_in(paced(0, 0.005)),
        stand_in(paced(0, 0.005), routes={"/v1/models": listing}),
    )
    for server in (good, dying):
        run_on(server.url, max_tokens=5)
    servers = ["--server", good.url, "--server", dying.url]
    done = cli("compare", "served-0.h5", "served-1.h5", "--repeats", 20, *servers, "-o", "both.h5")
    data = decodescope.report(tmp_path / "both.h5")
    assert done.returncode == 1 and "broke down" in done.stdout and 1 <= data["repeats"] < 20


def test_a_run_that_keeps_the_cache_has_one_salt_of_its_own(stand_in, run_on):
    server = stand_in(paced(0, 0), "vllm")
    for _ in range(2):
        run_on(server.url, prompt=LONG, requests=2, max_tokens=2, keep_cache=True)
    salts = [body["cache_salt"] for body in server.bodies]
    assert salts[0] == salts[1] != salts[2] == salts[3]


def sweep(server, **options):
    with Server(server.url) as backend:
        return decodescope.sweep_load({"max_tokens": 2}, engine=backend, input_tokens=2, **options)


def test_a_server_that_refuses_more_has_the_capacity_below_that(stand_in):
    server = stand_in(lambda body: [429] if server.open_streams > 8 else paced(0.25, 0)(body))
    result = sweep(server, time_limit=14)
    solid = [one for one in result.points if one.concurrency == 8 and not one.errors]
    assert result.capacity_reached and result.capacity_rps >= solid[0].requests_per_second
    assert result.capacity_rps > 1.5 * result.points[1].requests_per_second
    facts = describe_sweep(result)
    assert list(facts)[:2] == ["Failed requests", "Capacity"]
    assert f"{result.capacity_rps:.1f} requests/s" in facts["Capacity"]


def test_a_server_that_dies_fails_the_sweep_and_has_reached_nothing(stand_in, cli, tmp_path):
    def answer(body):
        dead.extend([True] * (server.open_streams > 6))
        return [502, b"No upstream"] if dead else paced(0.1, 0)(body)

    server, dead = stand_in(answer), []
    done = cli("load", "--server", server.url, "--max-tokens", 2, "--time-limit", 20, "-o", "a.h5")
    assert done.returncode == 2 and "no longer answers" in done.stderr
    data = decodescope.report(tmp_path / "a.h5")
    assert "No upstream" in data["failure"] and not data["capacity_reached"]
    assert data["capacity_rps"] >= data["points"][1]["requests_per_second"]
    assert "at least" in done.stdout
    with pytest.raises(DecodescopeError, match="No upstream"):
        sweep(server, time_limit=2)


@pytest.mark.parametrize(("then", "said"), [([600.0], "got nothing"), ([429], "has succeeded")])
def test_a_server_that_hangs_or_refuses_for_good_fails_the_sweep(stand_in, monkeypatch, then, said):
    monkeypatch.setattr("decodescope.studies.load_sweep.running._PROBE_SECONDS", 1)
    server = stand_in(lambda body: then if len(server.bodies) > 12 else paced(0.05, 0)(body))
    with pytest.raises(DecodescopeError, match=said):
        sweep(server, concurrencies=[1, 2, 3, 4, 5], time_limit=5)


def test_a_rate_limiters_burst_is_not_its_capacity(stand_in):
    def answer(body):
        now = time.monotonic()
        bucket[:] = min(40, bucket[0] + 3 * (now - bucket[1])), now
        if bucket[0] < 1:
            return [429]
        bucket[0] -= 1
        return paced(0.02, 0)(body)

    bucket = [40, time.monotonic()]
    result = sweep(stand_in(answer), time_limit=15)
    assert result.capacity_reached and 2 < result.capacity_rps < 6


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGHUP", "SIGKILL"])
def test_a_sweep_that_is_killed_keeps_its_finished_loads(stand_in, tmp_path, name):
    server = stand_in(paced(0.05, 0))
    command = [Path(sys.executable).with_name("decodescope"), "load", "--server", server.url]
    command += ["--max-tokens", "2", "--time-limit", "60", "-o", "a.h5"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        while not (tmp_path / "a.h5").exists() or not (tmp_path / "a.h5").stat().st_size:
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(getattr(signal, name))
    assert decodescope.report(tmp_path / "a.h5")["points"][0]["concurrency"] == 1
    assert len(decodescope.load(tmp_path / "a.points" / "point-1.h5").tokens) == 24
    assert not [one for one in tmp_path.glob(".*") if one.is_dir()]
