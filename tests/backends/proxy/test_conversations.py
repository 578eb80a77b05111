"""Which turn a recorded request goes on from, and what can be done with a recording."""

import json
import subprocess
import sys
import time
from pathlib import Path
from signal import SIGTERM

import pytest

import decodescope
from applications import TIDE, post, user
from decodescope.analysis.requests.turns import time_by_tool
from decodescope.presentation.request import find_in_requests, request_page
from stand_in import DONE, chunk, says, usage

CHAT = "/v1/chat/completions"
CALL = {"index": 0, "id": "c", "function": {"name": "tide", "arguments": '{"port":"Hull"}'}}


def answer(body):
    last = body["messages"][-1]["content"]
    if last == "Tide?":
        thought = chunk(reasoning_content="Hm.")
        return [thought, chunk(tool_calls=[CALL]), chunk(finish="tool_calls"), usage(2), DONE]
    return says("About ", last)


def chat(system, *texts):
    roles = ("user", "assistant")
    turns = [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]
    return user("") | {"messages": [{"role": "system", "content": system}, *turns]}


@pytest.fixture
def server(stand_in):
    return stand_in(answer)


@pytest.fixture
def recorded(server, tmp_path):
    def record(*bodies, pause=0):
        with decodescope.record(server.url, tmp_path / "a.h5") as url:
            for body in bodies:
                post(url, CHAT, body)
                time.sleep(pause)
        return decodescope.load(tmp_path / "a.h5")

    return record


@pytest.fixture
def agent(recorded):
    first = chat("It is 12:00.", "Tide?") | {"tools": [{"type": "function", "function": TIDE}]}
    call = CALL | {"function": {"name": "tide", "arguments": '{"port": "Hull"}'}}
    later = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "High."}]
    messages = chat("It is 12:01.", "Tide?")["messages"] + later
    return recorded(first, first | {"messages": messages, "temperature": 0.5}, pause=0.3)


def test_parents_are_found_through_interleaving_a_new_system_message_and_trimming(recorded):
    session = recorded(
        chat("s", "cats"),
        chat("s", "dogs"),
        chat("s2", "cats", "About cats", "fur"),
        chat("s", "dogs", "About dogs", "bones"),
        chat("title", "Name this chat: cats"),
        chat("s3", "fur", "About fur", "claws"),
        # The user has edited the last question.
        chat("s", "dogs", "About dogs", "sticks"),
        chat("s", "birds", "Something that was never said here", "wings"),
    )
    assert session.requests["parent"].tolist() == [-1, -1, 0, 1, -1, 2, 1, -1]


def test_the_time_between_turns_is_shown_with_its_tool(agent, cli):
    first, second = decodescope.report(agent)["requests"]
    assert (first["tool_calls"], second["parent"], second["protocol"]) == (["tide"], 0, "chat")
    assert second["since_parent_ms"] >= 300
    assert "tide" in cli("report", "a.h5").stdout.partition("between turns")[2]


def test_the_pages_of_a_request_and_their_search(agent):
    assert "The tide at a port." in request_page(agent, 0, "Messages")
    reply = request_page(agent, 0, "Reply")
    assert "Reasoning ──\nHm." in reply and 'Calls tide ──\n{"port":"Hull"}' in reply
    changes = request_page(agent, 1, "Changes")
    assert "- It is 12:00.\n+ It is 12:01." in changes and "Temperature" in changes
    assert "data: [DONE]" in request_page(agent, 0, "Raw")
    assert find_in_requests(agent, "is 12:01") == [(1, "Messages")]
    assert find_in_requests(agent, "reasoning_content") == [(0, "Raw")]


def test_its_curl_command_sends_the_same(recorded, server, cli):
    recorded(body := user("$(touch x) 'a' `b`\nBODY\n"))
    command = cli("report", "a.h5", "--request", 0, "--curl").stdout
    subprocess.run(["sh", "-c", command], check=True, capture_output=True)
    assert server.bodies == [body, body]


def test_it_is_sent_again_unchanged_with_its_timing_or_a_multiple(agent, server, cli, tmp_path):
    sent = list(server.bodies)
    for name, options, least, most in (("b", (), 0.29, 9), ("c", ("--speed", 100), 0, 0.29)):
        server.received.clear()
        again = cli("run", "--config", "a.h5", "--server", server.url, "-o", f"{name}.h5", *options)
        assert not again.returncode, again.stderr
        session = decodescope.load(tmp_path / f"{name}.h5")
        assert server.bodies == sent and session.body(1) == agent.body(1)
        assert least <= session.requests["due_ms"][1] / 1000 < most
    assert not cli("compare", "b.h5", "c.h5").returncode
    server.received.clear()
    done = cli("load", "--time-limit", 5, "--config", "a.h5", "--server", server.url, "--json")
    # A load sends it many times, so each time begins with characters that no cache has seen.
    systems = [body["messages"][0] for body in server.bodies[:3]]
    openings = [system["content"][:7] for system in systems]
    for system in systems:
        system["content"] = system["content"][7:]
    assert len(json.loads(done.stdout)["points"]) > 1 and server.bodies[:2] == sent
    assert openings[0] == openings[1] != openings[2]


def test_one_request_is_profiled_alone(agent, server, cli):
    server.received.clear()
    options = ("--request", 1, "--server", server.url, "--detail", "timing")
    assert not cli("run", "--config", "a.h5", "-o", "b.h5", *options).returncode
    (body,) = server.bodies
    assert body["temperature"] == 0.5 and body["messages"][-1]["content"] == "High."


def test_an_application_is_run_with_the_variables_and_needs_no_torch(server, cli):
    program = (
        "import os, sys; sys.path.insert(0, sys.argv[1]); from applications import *;"
        "post(os.environ['OLLAMA_HOST'], '/v1/chat/completions', user('Hi'));"
        "assert os.environ['OPENAI_BASE_URL'] == os.environ['ANTHROPIC_BASE_URL'] + '/v1'"
    )
    command = (sys.executable, "-c", program, Path(__file__).parents[2])
    done = cli("record", "-o", "a.h5", "--server", server.url, "--json", "--", *command)
    assert not done.returncode and "are saved" in done.stderr
    assert json.loads(done.stdout)["requests"][0]["text"] == "About Hi"
    failed = cli("record", "-o", "b.h5", "--server", server.url, "--", sys.executable, "-c", "1/0")
    assert failed.returncode == 2 and "status 1" in failed.stderr


def test_sigterm_is_its_normal_end(server, tmp_path):
    command = [Path(sys.executable).with_name("decodescope"), "record", "--server", server.url]
    command += ["-o", tmp_path / "a.h5", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        url = process.stderr.readline().split()[2].rstrip(",")
        post(url, CHAT, user("Hi"))
        process.send_signal(SIGTERM)
        assert process.wait(30) == 0
    assert decodescope.report(tmp_path / "a.h5")["status"] == "finished"


def test_requests_that_share_an_example_are_no_conversation(recorded, server):
    label = "About " + "a long label that the model repeats"
    server._answer = lambda body: says(label)
    session = recorded(*(chat("s", "Example", label, f"Review {n}") for n in range(3)))
    assert session.requests["parent"].tolist() == [-1] * 3


def test_a_retry_is_not_charged_to_the_tool(recorded, server):
    server._answer = lambda body: answer(body) if len(body["messages"]) < 3 else [503, 0.4, b"Busy"]
    later = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "High."}]
    again = (first := chat("s", "Tide?")) | {"messages": first["messages"] + later}
    session = recorded(first, again, again)
    _, tried_ms, retried_ms = session.tables["sends"]["arrival_ms"]
    pause_ms = decodescope.report(session)["requests"][2]["since_parent_ms"]
    assert pause_ms < retried_ms - tried_ms - 390
    assert {name: count for name, count, _ in time_by_tool(session)} == {"tide": 1, "": 1}


def test_odd_fields_and_a_placeholder_key_are_recorded_as_they_are(server, tmp_path):
    bodies = [user("I use lm-studio", stop=stop) for stop in (7, [7, "x"])]
    with decodescope.record(server.url, tmp_path / "a.h5") as url:
        for body in bodies:
            post(url, CHAT, body, {"Authorization": "Bearer lm-studio"})
    session = decodescope.load(tmp_path / "a.h5")
    assert [json.loads(session.body(request)) for request in range(2)] == bodies
    assert session.prompt(1).excerpt == "I use lm-studio"
