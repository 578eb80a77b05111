"""Asking Ollama for a rendered prompt never has it load the model anew."""

import json
import time
from threading import Event

import pytest

import decodescope
from applications import post, user

DONE = {"message": {"content": "a"}, "done": True, "done_reason": "stop", "eval_count": 1}


def answer(body):
    if "_debug_render_only" in body:
        return [json.dumps({"_debug_info": {"rendered_template": "<Hi>"}}).encode()]
    return [json.dumps(DONE).encode() + b"\n"] if "messages" in body else [b"{}"]


@pytest.fixture
def ollama(stand_in):
    def start(on_ps=lambda: None):
        def loaded():
            on_ps()
            return {"models": [{"name": "m", "context_length": 512}]}

        routes = {"/api/version": {"version": "0.30.0"}, "/api/tags": {"models": []}}
        return stand_in(answer, "library", routes=routes | {"/api/ps": loaded})

    return start


def chat(url, context=512, **fields):
    post(url, "/api/chat", user("Hi", options={"num_ctx": context}, **fields))


def renders(server):
    return [body for body in server.bodies if "_debug_render_only" in body]


def test_a_prompt_is_rendered_in_a_pause(ollama, tmp_path):
    server, deadline = ollama(), time.monotonic() + 10
    with decodescope.record(server.url, tmp_path / "a.h5") as url:
        chat(url)
        while not renders(server) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert renders(server)
    assert decodescope.load(tmp_path / "a.h5").text_in("renderings", "text", 0) == b"<Hi>"


def test_a_request_that_overtakes_a_rendering_calls_it_off(ollama, tmp_path):
    is_asked = Event()
    server = ollama(lambda: is_asked.is_set() or (is_asked.set(), time.sleep(0.3)))
    with decodescope.record(server.url, tmp_path / "a.h5") as url:
        chat(url)
        assert is_asked.wait(10)
        chat(url, 768)
    assert [body["options"]["num_ctx"] for body in renders(server)] == [768]


def test_with_two_sets_of_load_options_the_renderings_wait_for_the_end(ollama, tmp_path):
    server = ollama()
    with decodescope.record(server.url, tmp_path / "a.h5") as url:
        chat(url)
        chat(url, 768)
        time.sleep(1.2)
        assert not renders(server)
    assert len(renders(server)) == 1


@pytest.mark.parametrize(("latest", "sent"), [(-1, [-1, -1]), (0, []), ("0s", [])])
def test_a_rendering_keeps_to_the_latest_keep_alive(ollama, tmp_path, latest, sent):
    server = ollama()
    with decodescope.record(server.url, tmp_path / "a.h5") as url:
        chat(url, keep_alive="1s")
        chat(url, keep_alive=latest)
    assert [body["keep_alive"] for body in renders(server)] == sent
