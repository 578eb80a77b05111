"""What a recording holds of unusual requests, and what a replay makes of them."""

import pytest

import decodescope
from applications import post
from decodescope.backends.server.server import Server
from decodescope.spec.resolving import changed
from stand_in import says

CHAT = "/v1/chat/completions"


def answer(body):
    if "input" in body:
        return [{"type": "response.completed", "response": {"status": "completed"} | body}]
    return says("a", "b")


@pytest.fixture
def server(stand_in):
    return stand_in(answer, "vllm")


@pytest.fixture
def record(server, tmp_path):
    def record(route, *bodies, headers=None):
        with decodescope.record(server.url, tmp_path / "a.h5") as url:
            for body in bodies:
                post(url, route, body, headers)
        server.received.clear()
        return decodescope.load(tmp_path / "a.h5")

    return record


@pytest.fixture
def replay(server, tmp_path):
    def replay(session, changes, url=server.url):
        with Server(url) as backend:
            spec = changed(session.spec_to_repeat(), changes)
            return backend.run(spec, tmp_path / "b.h5", overwrite=True)

    return replay


def test_several_answers_in_one_stream_are_not_read(record, replay, server):
    fields = [{"prompt": ["x", "y"]}, {"prompt": [[1], [2]]}, {"prompt": "x", "n": 2}]
    fields += [{"prompt": [1, 2]}, {"prompt": ["x"], "n": 1}]
    recorded = record("/v1/completions", *({"model": "m", "stream": True} | one for one in fields))
    for session in (recorded, replay(recorded, {})):
        requests = decodescope.report(session)["requests"]
        read = [(one["finish_reason"], one["text"]) for one in requests]
        assert read == [("unread", "")] * 3 + [("eos", "ab")] * 2
        assert [one["tpot_ms"] for one in requests[:3]] == [None] * 3
    assert len(server.bodies) == 5
