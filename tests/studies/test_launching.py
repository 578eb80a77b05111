"""Servers that we start: comparing their flags, and finding the best."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import decodescope
import mock_server
from applications import post, user
from decodescope.backends.launch.command import (
    as_shown,
    check_that_options_arrive,
    configurations,
    split_command,
    with_a_free_port,
    with_flag,
)
from decodescope.errors import DecodescopeError
from decodescope.results.kinds import read_result
from decodescope.stacks.flags import flag_named
from decodescope.studies.best_configuration.result import BestConfiguration, Candidate
from decodescope.studies.best_configuration.wording import decide_best
from decodescope_app.cli.export import export_result
from loopback_ssh import wait_until
from shown_results import load_sweep
from stand_in import paced


@pytest.fixture
def four_at_once(stand_in, run_on):
    """Four requests that arrive together."""
    prompts = [{"text": f"Question {number}", "timestamp_ms": number} for number in range(4)]
    return run_on(stand_in(paced(0.01, 0.005)).url, prompts=prompts, replay=True, max_tokens=8)


def servers():
    script = mock_server.__file__
    processes = psutil.process_iter(["cmdline", "cwd"])
    return [one for one in processes if script in (one.info["cmdline"] or ())[1:2]]


def test_one_slot_or_four(four_at_once, cli, tmp_path):
    command = mock_server.command("--parallel {slots} --tpot 30 --log log")
    words = ("--vary", "slots=1,4", "--repeats", 4, "--ttft-limit", 100, "-o", "r.h5", "--json")
    done = cli("sweep", "served-0.h5", "--launch", command, *words)
    result = json.loads(done.stdout)
    assert done.returncode == 0 and result["decision"].startswith("Use slots=4: against slots=1")
    # Alone in a slot, they wait 0, 220, 440 and 660 ms, and then 10.
    assert result["metrics"]["ttft"]["base_ms"] == pytest.approx(340, rel=0.25)
    assert result["errors"]["base"] == result["errors"]["variant"] == 0
    assert result["traffic"]["goodput"] > 4 * result["base"]["traffic"]["goodput"]
    lines = decodescope.markdown(tmp_path / "r.h5").split("\n\n")
    assert lines[1].startswith("**Use slots=4") and "| slots=1 | slots=4 |" in lines[2]
    assert lines[-1].startswith("- **Method:**") and "--parallel 4" in result["command"]
    sent = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    order = [slots for _, slots, body in sent if "Question 0" in str(body)]
    assert sorted(order) == [1] * 4 + [4] * 4 and order[:3] == [1, 4, 4]
    export_result(read_result(tmp_path / "r.h5"), tmp_path / "r.csv")
    assert cli("export", "r.h5", "-o", "r.png").returncode == 0 and not servers()


def test_a_pause_is_compared_and_limited(stand_in, run_on, cli):
    def pausing(seconds):
        return lambda body: [*(script := paced(0.01, 0.005)(body))[:2], seconds, *script[2:]]

    for seconds in (1.6, 0.2):
        run_on(stand_in(pausing(seconds)).url, max_tokens=8)
    pause = json.loads(cli("compare", "served-0.h5", "served-1.h5", "--json").stdout)["metrics"][
        "pause"
    ]
    assert pause["verdict"] == "faster" and pause["ratio"] == pytest.approx(1 / 8, rel=0.3)
    statuses = [cli("report", f"served-{n}.h5", "--itl-limit", 800).returncode for n in (0, 1)]
    assert statuses == [1, 0]


@pytest.mark.parametrize("faults", [("none", "start"), ("dies", "none")])
def test_a_server_that_fails_is_a_result(four_at_once, faults):
    command = mock_server.command("--fault {fault}")
    result = decodescope.sweep_launch(four_at_once, command, {"fault": faults}, repeats=2)
    (failed,) = result.variants
    words = "The model was not found." if "start" in faults else "Out of memory, so it goes."
    assert result.base.name == "fault=none" and failed.failure.endswith(words)
    page = decodescope.markdown(result)
    assert "Only fault=none could be used" in page and words in page and not servers()


def test_a_recording_gets_a_new_server_for_every_repeat(stand_in, tmp_path):
    with decodescope.record(stand_in(paced(0.01, 0.005)).url, path := tmp_path / "a.h5") as url:
        post(url, "/v1/chat/completions", body := user("Hello there", max_tokens=4, stream=True))
    command = mock_server.command("--parallel {n} --log", str(log := tmp_path / "log"))
    decodescope.sweep_launch(path, command, {"n": [1, 2]}, repeats=3)
    processes = [
        pid for pid, _, sent in map(json.loads, log.read_text().splitlines()) if sent == body
    ]
    assert len(set(processes)) == len(processes) == 6


def test_over_ssh(four_at_once, host):
    command = mock_server.command("--parallel {slots}")
    result = decodescope.sweep_launch(
        four_at_once, command, {"slots": [1, 4]}, repeats=1, ssh=host[0]
    )
    assert result.variants[0].errors.variant == 0 and result.variants[0].metrics["ttft"].ratio < 0.7
    assert not servers()


def test_no_process_outlives_us(tmp_path):
    """Not even one that a script has sent into the background, in a session of its own."""
    (script := tmp_path / "serve").write_text('#!/bin/sh\nsetsid "$@" &\n')
    script.chmod(0o755)
    ours = [Path(sys.executable).with_name("decodescope"), "load", "--launch"]
    with subprocess.Popen([*ours, f"{script} {mock_server.command()}"]) as process:
        wait_until(servers)
        process.kill()
    wait_until(lambda: not servers(), 20)


def test_it_finds_the_best_and_drops_the_losers(cli, tmp_path):
    """A request takes 10 + 3 × TPOT ms, so the capacity is the slots over that."""
    command = mock_server.command("--parallel {slots} --tpot {tpot}")
    varied = ("--vary", "slots=1,2,8", "--vary", "tpot=10,40", "--max-tokens", 4)
    done = cli(
        "load",
        "--launch",
        command,
        *varied,
        "--tpot-limit",
        30,
        "--time-limit",
        40,
        "-o",
        "b.h5",
        "--json",
    )
    result = json.loads(done.stdout)
    assert done.returncode == 0 and result["winner"] == "slots=8, tpot=10"
    assert 100 < result["confirmed_rps"] <= 205
    assert [one["name"] for one in result["candidates"] if one["sweep"]] == [result["winner"]]
    assert len(decodescope.table(tmp_path / "b.h5", "configurations")["name"]) == 6
    assert cli("export", "b.h5", "-o", "b.png").returncode == 0 and not servers()


def test_a_value_is_one_argument_and_never_shell_text():
    words = split_command("A={a} serve --port {port} --json '{\"n\": {n}}' {flag}")
    sides = configurations(words, ["a=x; rm -rf $HOME", "n=1", "flag=,--fast"])
    common = ["A=x; rm -rf $HOME", "serve", "--port", "{port}", "--json", '{"n": 1}']
    assert [side.words for side in sides] == [common, [*common, "--fast"]]


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("serve -n {n}", ["n=1"], "must hold {port}"),
        ("serve {port} {n}", [], "holds {n}, which has no values"),
        ("serve {port}", ["n=1,2"], "should name a placeholder"),
        ("serve {port} > log", [], "without a shell"),
        ("serve {port} {n}", ["n=" + ",".join(map(str, range(65)))], "the limit is 64"),
    ],
)
def test_a_command_that_cannot_work_is_refused(command, options, message):
    with pytest.raises(DecodescopeError, match=message.replace("{", r"\{")):
        configurations(split_command(command), options)


def test_a_cure_replaces_the_flag_and_the_page_shows_no_secret():
    words = split_command(
        "HF_TOKEN=hf_1 serve -np 1 --port=80 --api-key k1 k2 --max-tokens 9 -m 'a b'"
    )
    cured = with_flag(with_a_free_port(words, "llama.cpp"), flag_named("--parallel"), "4")
    shown = "HF_TOKEN=… serve --api-key … … --max-tokens 9 -m 'a b' --port {port} --parallel 4"
    assert as_shown(cured) == shown


def test_the_window_compares_flags_on_the_open_session(four_at_once, window, qtbot, tmp_path):
    window.open(tmp_path / "served-0.h5")
    tab = window.dashboard.tools["Flags"]
    tab.command.setText(mock_server.command("--fault {fault}"))
    tab.values.setText("fault=none,start")
    tab.traffic.setCurrentIndex(tab.traffic.findData("session"))
    with qtbot.waitSignal(window.live.ended, timeout=60_000):
        tab.start.click()
    decision = window.dashboard.tools["Compare"].decision
    assert decision.isVisible() and decision.decision.sentence.startswith("Only fault=none")


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("serve --api-key sk-1 -np 4 -c 8192", "serve --api-key … -np 4 -c 8192"),
        ("HF_TOKEN=sk-1 serve --api-key=sk-2", "HF_TOKEN=… serve --api-key=…"),
        ("bash -c 'serve --api-key sk-1 --port 1'", "bash -c 'serve --api-key … --port 1'"),
    ],
)
def test_a_command_is_shown_whole_but_for_its_keys(command, shown):
    assert as_shown(split_command(command)) == shown


def test_a_key_that_a_failing_server_echoes_is_not_saved(cli, tmp_path):
    command = mock_server.command("--parallel {n} --api-key sk-SECRET")
    done = cli("load", "--launch", command, "--vary", "n=1,2", "-o", "a.h5")
    assert "unrecognized arguments: --api-key …" in done.stdout
    assert b"sk-SECRET" not in (tmp_path / "a.h5").read_bytes() + done.stdout.encode()


@pytest.mark.parametrize("command", ["bash -c 'serve --port {port}'", "./serve.sh {port}"])
def test_a_cure_is_not_tried_through_a_shell_that_may_drop_it(command):
    with pytest.raises(DecodescopeError, match="may not pass the cure's option on"):
        check_that_options_arrive(split_command(command))


@pytest.mark.parametrize(("rate", "lead"), [(1.98, "a and b carry about the same"), (1, "Use a")])
def test_a_search_names_no_winner_in_a_tie(rate, lead):
    sweep = load_sweep()
    candidates = [
        Candidate(name=name, command="serve", is_tried=True, sweep=sweep, rate=own)
        for name, own in (("a", 2), ("b", rate))
    ]
    known = {"started": sweep.started, "limits": sweep.limits, "confirmation": sweep.points[:1]}
    ended = {"winner": "a", "confirmed_rps": 2, "seconds": 1, "is_finished": True, "notes": []}
    decision = decide_best(BestConfiguration(candidates=candidates, **known, **ended))
    assert decision.sentence.startswith(lead)
    assert decision.figures[1][:2] == ("Median TTFT at 4.00 requests/s", ["400 ms"] * 2)
