"""The engine in another Python, and behind a real sshd on loopback."""

import signal
import subprocess
import sys

import psutil
import pytest

from decodescope.analysis.requests.outputs import request_reports
from decodescope.backends.local.engine import Engine
from decodescope.backends.local.location import Location
from decodescope.errors import DecodescopeError
from decodescope.session.reader import read_session
from decodescope.session.session import Session
from later_build import LaterBuild
from loopback_ssh import wait_until

ENDLESS = {
    "grammar": {"format": "regex", "text": "[a-z]{8000}"},
    "max_tokens": 4000,
    "batch_size": 64,
}


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


def engines_under(server):
    return [
        child
        for child in server.children(recursive=True)
        if "decodescope.worker" in " ".join(child.cmdline())
    ]


def script(folder, text):
    (path := folder / "my python").write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_a_remote_run_is_live_in_the_window_and_saved_here(
    qtbot, window, host, run, tiny_spec, tmp_path
):
    python = script(tmp_path, f'echo "Welcome"; exec "{sys.executable}" "$@"')
    settings = {"prompts": ["a", "b"], "grammar": ENDLESS["grammar"], "max_tokens": 4000}
    window.form.fill(tiny_spec(**settings))
    window.form.set_location(Location(host[0], python))
    window.run()
    qtbot.waitUntil(lambda: window.playhead.length > 8, timeout=120_000)
    engines = engines_under(host[1])
    assert window.live.busy and engines
    window.close()
    session = read_session(window.workbench.path)
    assert session.outcome.status == "stopped"
    here = request_reports(run(**settings | {"max_tokens": 8}))[0]
    assert request_reports(session)[0].token_ids[:8] == here.token_ids
    wait_until(lambda: have_ended(engines))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["cut", "silent"])
def test_a_dropped_link_leaves_an_interrupted_session_and_no_orphan(host, tiny_spec, tmp_path, how):
    engines, links = [], []

    def drop(update):
        if isinstance(update, Session) and len(update.tokens) > 5 and not engines:
            engines.extend(engines_under(host[1]))
            links.append(engines[0].parent())
            links[0].send_signal(how)

    with Engine(host[0], sys.executable) as engine:
        engine.run(tiny_spec(**ENDLESS), tmp_path / "a.h5", on_update=drop)
    session = read_session(tmp_path / "a.h5")
    assert session.outcome.status == "interrupted" and "link" in session.outcome.message
    assert len(session.tokens) > 5 and len(engines) == 2
    wait_until(lambda: have_ended(engines))
    if how == signal.SIGSTOP:
        links[0].kill()


def test_what_is_wrong_with_the_other_side_is_named(host, tmp_path):
    older = script(tmp_path, 'echo "decodescope engine 0.0.1"; cat')
    for ssh, python, message in (
        (host[0], older, r"is decodescope 0\.0\.1, and this is 0\.1"),
        (host[0], "/no/python", "did not start in /no/python on"),
        (f"-l no-such-user {host[0]}", None, "Cannot reach .* Permission denied"),
        (None, "/no/python", "Cannot start /no/python"),
    ):
        with Engine(ssh, python) as engine, pytest.raises(DecodescopeError, match=message):
            engine.ask("doctor")


def test_an_engine_that_cannot_run_python_does_not_outlive_its_client(tmp_path):
    start = (
        "from decodescope.backends.local.engine import Engine\n"
        "e = Engine(); e.ask('doctor'); print(e.pid, flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", start], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as client:
        engine = psutil.Process(int(client.stdout.readline()))
        family = [engine, *engine.children()]
        engine.suspend()
        client.kill()
    wait_until(lambda: have_ended(family))


def test_an_engine_whose_nested_settings_differ_is_refused(tmp_path):
    later = LaterBuild(tmp_path)
    python = script(tmp_path, f'PYTHONPATH="{later.root}" exec "{sys.executable}" "$@"')
    with Engine(python=python) as engine:
        assert "cpu" in engine.ask("doctor")["devices"]
    later.insert("spec/groups/sampling.py", "    top_k: ", "    typical_p: float = 1.0\n")
    with Engine(python=python) as engine, pytest.raises(DecodescopeError, match="same version"):
        engine.ask("doctor")
