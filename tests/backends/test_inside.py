"""Recording inside a server, through the keeper and the packed plug-in."""

import json
import math
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import decodescope
import mock_vllm
from decodescope.backends.inside.bundle import PACKAGE, write_plug_in
from decodescope.backends.inside.messages import Pass, Step
from decodescope.backends.inside.step_times import StepClock
from mock_vllm import expected_output

REQUESTS = [[[1, 2], 5], [[3], 4, True]]
OUTPUTS = [expected_output(*request) for request in REQUESTS]


def outputs(report):
    return [request["token_ids"] for request in report["requests"]]


def test_the_command_is_recorded_until_it_ends(cli):
    done = cli("record", "-o", "a.h5", "--json", "--", *mock_vllm.command(requests=REQUESTS))
    assert done.returncode == 0 and outputs(json.loads(done.stdout)) == OUTPUTS
    assert "served" in done.stderr


def test_over_ssh(tmp_path, host):
    command = mock_vllm.command(requests=REQUESTS, stays=60)
    with decodescope.record_vllm(command, tmp_path / "a.h5", ssh=host[0]) as url:
        assert url == "http://127.0.0.1:1"
        time.sleep(1)
    assert outputs(decodescope.report(tmp_path / "a.h5")) == OUTPUTS
    assert not running(command)


def running(command):
    return [one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == command]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_vllm_ends_with_us(tmp_path, how):
    command = mock_vllm.command(requests=REQUESTS, stays=100 + how)
    ours = [Path(sys.executable).with_name("decodescope"), "record", "-o", tmp_path / "a.h5", "--"]
    with subprocess.Popen([*ours, *command], stderr=subprocess.PIPE, text=True) as process:
        assert any("served" in line for line in process.stderr)
        (server,) = running(command)
        process.send_signal(how)
        process.communicate()
    server.wait(15)
    if how == signal.SIGINT:
        assert process.returncode == 0
        assert outputs(decodescope.report(tmp_path / "a.h5")) == OUTPUTS


def test_a_vllm_that_dies_leaves_its_session_and_its_last_words(cli, tmp_path):
    done = cli("record", "-o", "a.h5", "--", *mock_vllm.command(requests=REQUESTS, status=3))
    assert done.returncode == 2 and "vLLM ended with status 3" in done.stderr
    assert outputs(decodescope.report(tmp_path / "a.h5")) == OUTPUTS


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give --server URL"),
        (["--", "no-such-program"], "Cannot start no-such-program"),
        (["--", sys.executable, "-c", "pass"], "No vLLM loaded the plug-in"),
        (["--no-text", "--", "vllm"], "--no-text has no effect without --server"),
        (["--server", "http://127.0.0.1:1", "--detail", "full"], "--detail has no effect with"),
        (["--folder", "."], "holds no log"),
        (["--folder", "nowhere"], "there is no folder nowhere"),
    ],
)
def test_what_cannot_be_recorded_is_refused(cli, tmp_path, words, message):
    done = cli("record", "-o", "a.h5", *words)
    assert done.returncode == 2 and message in " ".join(done.stderr.split())
    assert not (tmp_path / "a.h5").exists()


def test_a_copy_of_the_plug_in_writes_a_folder_that_can_be_opened(cli, tmp_path):
    assert cli("plugin", "plug-in").returncode == 0
    (logs := tmp_path / "logs").mkdir()
    env = {"PYTHONPATH": str(tmp_path / "plug-in"), "DECODESCOPE_RECORD_TO": str(logs)}
    subprocess.run(mock_vllm.command(requests=REQUESTS), env=env, check=True)
    done = cli("record", "-o", "a.h5", "--folder", logs, "--json")
    assert outputs(json.loads(done.stdout)) == OUTPUTS
    # A server that was killed leaves a log that ends in mid-message.
    for path in logs.iterdir():
        path.write_bytes(path.read_bytes()[:-3])
    assert cli("record", "-o", "b.h5", "--folder", logs).returncode == 0
    (logs / "old.steps").write_bytes(b"decodescope plug-in 0.0.1\n")
    assert "was not written by" in cli("record", "-o", "c.h5", "--folder", logs).stderr


def test_the_plug_in_needs_only_what_vllm_brings(tmp_path):
    write_plug_in(tmp_path)
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["decodescope", "pydantic", "h5py", "llguidance", "regex"]))
from {PACKAGE}.worker.vllm_plugin import entry, model_runner
from {PACKAGE}.session import records
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_window_records_inside_vllm(window, qtbot):
    answer = window.start.vllm
    command = mock_vllm.command(requests=REQUESTS, stays=60)
    answer.command.setText(subprocess.list2cmdline(command))
    answer.record.click()
    qtbot.waitUntil(lambda: bool(window.playhead.frame()), timeout=60_000)
    qtbot.waitUntil(lambda: len(window.playhead.session.tokens) == 9, timeout=10_000)
    assert all(plot.isVisible() for plot in window.dashboard.timing.plots)
    with qtbot.waitSignal(window.live.ended, timeout=20_000):
        window.toolbar.stop.trigger()
    assert window.playhead.session.outcome.status == "finished" and not running(command)


def test_on_a_gpu_only_the_time_that_the_device_waited_is_charged():
    """Steps overlap. The device takes 8 + 1 ms, and then waits 2 ms for a mask that took 5."""
    clock, stages = StepClock(False, ()), {"forward": 8, "sampling": 1}
    columns = [
        clock.columns(
            Step(0, start, 3, {}, {}, 0, time_ms=end, mask_ms=mask, running=1),
            Pass("", 0, stages, {}, idle_ms=idle),
        )
        for start, end, mask, idle in [(0, 12, 0, 0), (4, 21, 5, 0), (13, 32, 5, 2)]
    ]
    names = ("start_ms", "total_ms", "schedule_ms", "grammar_mask_ms", "grammar_hidden_ms")
    assert [[one[name] for name in names] for one in columns] == [
        [0, 12, 3, 0, 0],
        [12, 9, 0, 0, 5],
        [21, 11, 0, 2, 3],
    ]
    assert math.isnan(
        StepClock(False, ["sampling"]).columns(Step(0, 0, 0, {}, {}, 0), None)["sampling_ms"]
    )
