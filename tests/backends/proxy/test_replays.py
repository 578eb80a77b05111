"""What a recording holds of unusual requests, and what a replay makes of them."""

import pytest

import decodescope
from applications import post, user
from decodescope.backends.server.server import Server
from decodescope.errors import DecodescopeError
from decodescope.spec.resolving import changed
from served import kinds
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


def test_a_replay_refuses_a_new_setting_that_the_server_lacks(record, replay, server):
    session = record(CHAT, body := user("Hi", typical_p=0.9))
    with pytest.raises(DecodescopeError, match="vLLM has no field for"):
        replay(session, {"sampling.typical_p": 0.5})
    # The application's own still passes.
    replay(session, {"sampling.temperature": 0.5})
    assert server.bodies == [body | {"temperature": 0.5}]


def test_a_replay_of_raw_text_refuses_a_system_message(record, replay):
    session = record("/v1/completions", {"model": "m", "prompt": "x", "stream": True})
    with pytest.raises(DecodescopeError, match="is raw text"):
        replay(session, {"system": "Be brief."})


def test_a_replay_says_when_its_minimum_length_cannot_be_held(record, replay, stand_in):
    session, other = record(CHAT, user("Hi", min_tokens=2)), stand_in(answer).url
    assert "setting_ignored" in kinds(replay(session, {"min_tokens": 5}, other))
    assert "setting_ignored" not in kinds(replay(session, {}, other))
    assert "setting_ignored" not in kinds(replay(session, {"min_tokens": 5}))


@pytest.mark.parametrize(
    ("route", "name", "message"),
    [
        (CHAT, "messages", {"content": [{"type": "image_url", "image_url": {"url": "data:,A"}}]}),
        ("/v1/responses", "input", {"content": [{"type": "input_image", "image_url": "data:,A"}]}),
        ("/api/chat", "messages", {"content": "What is it?", "images": ["AAAA"]}),
    ],
)
def test_a_new_system_message_leaves_the_images(record, replay, server, route, name, message):
    message = {"role": "user"} | message
    replay(record(route, {"model": "m", name: [message], "stream": True}), {"system": "Be brief."})
    system, kept = server.bodies[0][name]
    assert (system["role"], system["content"], kept) == ("system", "Be brief.", message)


def test_a_new_system_message_has_its_own_field_in_ollamas_generate(record, replay, server):
    body = {"model": "m", "prompt": "What is it?", "images": ["AAAA"]}
    replay(record("/api/generate", body), {"system": "Be brief."})
    assert server.bodies == [body | {"system": "Be brief."}]


@pytest.mark.parametrize("field", [{"conversation": "conv_1"}, {"prompt": {"id": "pmpt_1"}}])
def test_responses_keeps_its_input_beside_a_stored_conversation_or_prompt(record, field):
    session = record("/v1/responses", {"model": "m", "input": "Soup?", "stream": True} | field)
    assert session.prompt(0).excerpt == "Soup?"
