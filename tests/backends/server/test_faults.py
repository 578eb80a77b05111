"""A server's faults, and the user's secrets."""

import base64
import itertools
import json
import re
import threading
import time

import pytest

import decodescope
from decodescope.backends.server.link.address import Address
from decodescope.backends.server.server import Server
from decodescope.errors import DecodescopeError
from decodescope.spec.resolving import make_spec
from real_servers import free_port
from stand_in import CUT, DONE, chunk, paced, says

KEY = "sk-0123456789abcdef"
FAULTS = {
    "401": (lambda: [401, b'{"error": {"message": "Bad key"}}'], "401 Unauthorized: Bad key"),
    "429": (lambda: [429, b'{"detail": "Slow down"}'], "429 Too Many Requests: Slow down"),
    "500": (lambda: [500, b"<h1>Oops</h1>"], "500 Internal Server Error: <h1>Oops</h1>"),
    "error event": (lambda: [chunk("a"), {"error": {"message": "Out of memory"}}], "Out of memory"),
    "named error": (
        lambda: [chunk("a"), b"event: error\ndata: GPU fell over\n\n", *says()],
        "reported an error: GPU fell over",
    ),
    "unknown reason": (lambda: says("a", finish="no_resources"), "reason no_resources"),
    "cut": (lambda: [chunk("a"), CUT], "no finish reason"),
    "no reason": (lambda: [chunk("a"), DONE], "no finish reason"),
    "abort": (lambda: [chunk("a", "abort"), DONE], "reason abort"),
    "malformed": (lambda: [chunk("a"), b"data: {oops\n\n", *says("b")], "malformed event: {oops"),
    "wrong type": (lambda: [{"choices": "many"}, *says("b")], "malformed event"),
    "a page": (lambda: [b"<html>Log in</html>\n"], "also sent: <html>Log in</html>"),
    "whole": (
        lambda: [b'{"choices": [{"message": {"content": "a"}}]}'],
        "did not stream its answer",
    ),
    "silent": (lambda: [chunk("a"), 60.0], "timed out"),
    "only pings": (lambda: itertools.cycle([b": ping\n\n", 0.01]), "timed out"),
    "endless": (lambda: itertools.cycle([chunk("a"), 0.0]), "past its limit"),
    "endless, empty": (lambda: itertools.cycle([chunk(), 0.0]), "past its limit"),
    "endless line": (lambda: itertools.cycle([b"x" * 65536, 0.0]), "does not end"),
    "huge count": (lambda: [chunk("a", count=10**9)], "past its limit"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_its_request_alone_and_is_not_retried(stand_in, run_on, tmp_path, fault):
    script, words = FAULTS[fault]
    server = stand_in(lambda body: script() if body["seed"] == 1 else says("a", "b"))
    timeout = 1 if words == "timed out" else 60
    run_on(
        server.url, requests=3, max_tokens=8, timeout=timeout, detail="full", sampling={"seed": 0}
    )
    data = decodescope.report(tmp_path / "served-0.h5")
    assert [request["finish_reason"] for request in data["requests"]] == ["eos", "error", "eos"]
    assert words in data["requests"][1]["problem"] and words in data["findings"][0]["message"]
    assert [body["seed"] for body in server.bodies].count(1) == 1


def test_a_run_with_no_answer_exits_2_with_one_message(stand_in, cli, tmp_path):
    refused = cli("run", "--server", f"127.0.0.1:{free_port()}", "--prompt", "Hi", "-o", "a.h5")
    assert (
        refused.returncode == 2 and "refused" in refused.stderr and not (tmp_path / "a.h5").exists()
    )
    server = stand_in(lambda body: [500, b"Broken \x1b[2J"])
    failed = cli("run", "--server", server.url, "--prompt", "Hi", "-o", "a.h5")
    assert failed.returncode == 2 and r"Broken \x1b[2J" in failed.stderr
    assert len(failed.stderr.splitlines()) == 1


def test_stop_closes_every_stream_and_keeps_what_came(stand_in, tmp_path):
    server, stop = stand_in(paced(0, 100)), threading.Event()

    def stop_once_all_began(update):
        if len(getattr(update, "tokens", ())) == 4:
            stop.set()

    spec = make_spec({"prompt": "Hi", "concurrency": 4})
    with Server(server.url) as backend:
        session = backend.run(spec, tmp_path / "a.h5", stop=stop, on_update=stop_once_all_began)
        deadline = time.monotonic() + 20
        while server.open_streams and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not server.open_streams and len(server.bodies) == 4
    assert (session.outcome.status, len(decodescope.load(tmp_path / "a.h5").tokens)) == (
        "stopped",
        4,
    )


@pytest.mark.parametrize("way", ["variable", "password", "query"])
def test_a_secret_is_sent_and_never_saved_or_printed(stand_in, cli, tmp_path, monkeypatch, way):
    def answer(body):
        echo = json.dumps({"error": f"Wrong: {KEY} {server.received[-1].headers}"}).encode()
        return [401, echo] if body["seed"] else says("a", "b")

    server, basic = stand_in(answer), base64.b64encode(f"me:{KEY}".encode()).decode()
    monkeypatch.setenv("MY_KEY", KEY)
    words, header = {
        "variable": ([server.url, "--api-key-env", "MY_KEY"], f"Bearer {KEY}"),
        "password": ([server.url.replace("//", f"//me:{KEY}@")], f"Basic {basic}"),
        "query": ([f"{server.url}/v1?key={KEY}"], None),
    }[way]
    done = cli(
        "run",
        "--prompt",
        "Hi",
        "--requests",
        2,
        "--seed",
        0,
        "-o",
        "a.h5",
        "--json",
        "--server",
        *words,
    )
    assert {request.headers.get("authorization") for request in server.received} == {header}
    assert (KEY in server.received[-1].path) == (way == "query")
    everything = done.stdout + done.stderr + (tmp_path / "a.h5").read_bytes().decode("latin-1")
    assert "Wrong: [secret]" in done.stdout and KEY not in everything and basic not in everything


@pytest.mark.parametrize(
    ("query", "key", "echo"),
    [
        ("?key=Zq9%2Fab%3D%3Dxw77", None, "no key Zq9%2Fab%3D%3Dxw77."),
        ("?key=Zq9/ab==xw77", None, "no key key%3DZq9%252fab%3d%3dxw77"),
        ("?sig=Zq9+ab+xw77", None, "no key Zq9+ab+xw77, or Zq9 ab xw77, or Zq9%2Bab%2Bxw77"),
        ("?k=Zq9", None, "no key /v1?k=Zq9&a, or k%3DZq9"),
        ("?authorization=Bearer%20Zq9xw77", None, "no key Zq9xw77"),
        ("?Zq9abxw77Q==", None, "no key Zq9abxw77Q=="),
        ("?api-version=1;key=Zq9xw77", None, "no key Zq9xw77"),
        ("", "Zq9/ab+xw77", r"no key Zq9&sol;ab&plus;xw77, or Zq9\x2fab+xw77"),
        ("", "Zq9-abcdefghij-xw77-0123", "no key Zq9-abcdefghij-xw77-..."),
        ("?Zq9xw77", None, "no key Zq9xw77"),
        ("", "Zq9/ab/xw77", r'{"no key": "Zq9\/ab\u002Fxw77", "nested": "Zq9\\\/ab/xw77"'),
        ("", "Zq9&ab/xw77", "<p>no key Zq9&amp;ab&#x2F;xw77</p>"),
    ],
)
def test_a_secret_is_hidden_however_its_echo_is_escaped(
    stand_in, run_on, tmp_path, query, key, echo
):
    server = stand_in(lambda body: [401, echo.encode()])
    message = run_on(server.url + query, key).outcome.message
    assert "no key" in message and "Zq9" not in message and "xw77" not in message
    assert b"Zq9" not in (tmp_path / "served-0.h5").read_bytes()


def test_a_secret_is_hidden_in_an_answer_and_in_a_finish_reason(stand_in, run_on, tmp_path):
    server = stand_in(lambda body: says(f"Bad key {KEY}", finish=KEY))
    assert "reason [secret]" in run_on(server.url, KEY).outcome.message
    assert KEY.encode() not in (tmp_path / "served-0.h5").read_bytes()


@pytest.mark.parametrize("size", [1, 3, 8])
def test_a_key_is_hidden_across_the_chunks_of_an_answer(stand_in, run_on, size):
    text = f"Bad key {KEY}. Use {KEY[:6]}"
    server = stand_in(
        lambda body: says(*(text[at : at + size] for at in range(0, len(text), size)))
    )
    (request,) = decodescope.report(run_on(server.url, KEY))["requests"]
    assert re.fullmatch(rf"Bad key .{{0,3}}\[secret\]\. Use {KEY[:6]}", request["text"])


def test_an_ordinary_value_in_the_query_changes_no_answer_and_no_figure(stand_in, run_on):
    server = stand_in(lambda body: says('"production"'))
    grammar = {"format": "json", "text": '{"enum": ["production"]}'}
    session = run_on(f"{server.url}/v1?stage=production", grammar=grammar)
    (request,) = decodescope.report(session)["requests"]
    assert (request["text"], request["valid"]) == ('"production"', True)
    server = stand_in(lambda body: [429, b"1 request in 1.5 s"])
    assert "1 request in 1.5 s" in run_on(f"{server.url}/v1?v=1").outcome.message


def test_a_redirect_is_not_followed(stand_in, run_on):
    other = stand_in(lambda body: says("a"))
    server = stand_in(lambda body: [307], routes={"location": f"{other.url}/v1/chat/completions"})
    assert "No redirect is followed" in run_on(server.url, KEY).outcome.message
    assert not other.received


def test_no_file_makes_us_contact_a_host(stand_in, run_on, cli, tmp_path):
    server = stand_in(lambda body: says("a", "b"))
    run_on(server.url)
    server.received.clear()
    (tmp_path / "named.yaml").write_text(f"prompt: Hi\nserver: {server.url}")
    (tmp_path / "model.yaml").write_text(f"prompt: Hi\nmodel: {server.url}")
    for words in (
        *(
            ["run", "-o", "b.h5", "--config", name]
            for name in ("served-0.h5", "named.yaml", "model.yaml")
        ),
        ["sweep", "served-0.h5", "--vary", "top-k=2"],
        ["compare", "served-0.h5", "served-0.h5", "--again"],
    ):
        done = cli(*words)
        assert done.returncode == 2 and "server" in done.stderr, words
    assert not server.received
    assert not cli(
        "run", "-o", "b.h5", "--config", "served-0.h5", "--server", server.url
    ).returncode


@pytest.mark.parametrize(
    ("pasted", "url", "api"),
    [
        ("localhost:8080", "http://localhost:8080", "/v1"),
        (" HTTP://Host:1/v1/ ", "http://host:1", "/v1"),
        ("http://host/v1/chat/completions", "http://host", "/v1"),
        ("http://host:11434/api/chat", "http://host:11434", "/v1"),
        ("https://me:pw@host/llm/v1?a=b", "https://host/llm", "/llm/v1"),
        ("https://host/v1beta/openai", "https://host/v1beta/openai", "/v1beta/openai"),
        (
            "http://host/openai/deployments/x?api-version=1",
            "http://host/openai/deployments/x",
            "/openai/deployments/x",
        ),
        ("http://host/llm/chat/completions", "http://host/llm/chat/completions", "/llm"),
        ("http://[::1]:80", "http://[::1]:80", "/v1"),
    ],
)
def test_a_url_is_read_as_users_paste_it(pasted, url, api):
    assert (Address(pasted).url, Address(pasted).api, Address(url).api) == (url, api, api)


def test_a_deployments_url_is_used_as_given(stand_in, run_on):
    server, route = (
        stand_in(lambda body: says("a")),
        "/openai/deployments/x/chat/completions?api-version=1",
    )
    assert run_on(server.url + route).outcome.status == "finished"
    assert (server.received[-1].path, server.bodies[0]["model"]) == (route, "x")


@pytest.mark.parametrize(
    "url", ["ftp://host", "http://", "http://me:hunter/2@host", "http://a b:hunter"]
)
def test_a_bad_url_is_refused_without_repeating_it(url):
    with pytest.raises(DecodescopeError, match="cannot be read") as caught:
        Address(url)
    assert "hunter" not in str(caught.value)
