"""Where a request's time went, on sessions whose times were chosen."""

import json
import random
from dataclasses import replace

import numpy as np
import openai
import pytest

import decodescope
from applications import TIDE, post, user
from decodescope.session.info import Observed, ServerInfo
from decodescope.session.records import partial_rows
from paper import paper_inside_a_server, paper_set
from stand_in import DONE, chunk, says, usage


def served(outputs, arrivals, slots=None, **told):
    """Streams from llama-server. Each column of `told` has one value a request."""
    session, count = paper_set(outputs), len(outputs)
    starts = session.tables["starts"]
    starts["arrival_ms"] = np.array(arrivals)[starts["request"]]
    told = {"prompt_tokens": 10, "hidden_tokens": 0, "reasoning_length": 0} | told
    ends = [times[-1] for times in outputs]
    session.tables["responses"] = partial_rows(
        "responses", count, request=range(count), ended_ms=ends, first_answer_ms=0, **told
    )
    facts = {
        "server": ServerInfo(kind="llama.cpp", title="llama-server", url="http://a", slots=slots),
        "observed": Observed(stage_times=False, token_ids=False, whole_distributions=False),
    }
    return decodescope.report(replace(session, info=session.info.model_copy(update=facts)))


def kinds(report):
    return [finding["kind"] for finding in report["findings"]]


def parts(report, request):
    return {cause: ms for cause, ms in report["requests"][request]["breakdown"].items() if ms}


def test_steps_are_shared_out_by_their_stages():
    report = decodescope.report(paper_inside_a_server())
    # A usual forward pass takes 9 ms, so the other's prompt added 18 and 9.
    first = {"queue": 10, "prefill": 40, "blocked": 27, "decode": 9 + 9 + 7 + 9, "sampling": 9}
    assert parts(report, 0) == first | {"unexplained": 4}
    assert sum(parts(report, 299).values()) == report["requests"][299]["total_ms"] == 104


def test_a_local_runs_parts_add_up(run):
    grammar = {"format": "regex", "text": "[a-z]{9}"}
    report = decodescope.report(run(prompts=["a", "b", "c"], concurrency=2, grammar=grammar))
    assert {"prefill", "decode", "sampling", "grammar", "blocked"} <= set(report["breakdown"])
    for request in report["requests"]:
        assert sum(request["breakdown"].values()) == pytest.approx(request["total_ms"])


def test_a_pause_belongs_to_the_prompt_that_was_read_meanwhile():
    chat = [100, 120, 140, 160, 2160, 2180, 2200]
    told = {"server_prefill_ms": [100, 2000], "prompt_tokens": [10, 4000]}
    report = served([chat, [2160, 2180]], [0, 160], **told)
    assert parts(report, 0) == {"prefill": 100, "decode": 120, "blocked": 1980}
    (finding,) = report["findings"]
    assert (finding["kind"], finding["cost_ms"]) == ("blocked_by_prefill", 1980)
    assert "request 1's prompt of 4,000" in finding["evidence"] and "size 256" in finding["advice"]


def test_a_pause_with_no_other_request_is_unexplained_and_gets_no_advice():
    report = served([[100, 120, 140, 160, 2160, 2180]], [0], server_prefill_ms=100)
    assert parts(report, 0) == {"prefill": 100, "decode": 100, "unexplained": 1980}
    assert [(one["kind"], one["advice"]) for one in report["findings"]] == [("unexplained", "")]


@pytest.mark.parametrize(("slots", "found"), [(1, ["queued"]), (2, [])])
def test_a_wait_is_for_a_slot_only_if_there_were_too_few(slots, found):
    outputs = [list(range(100, 1001, 20)), list(range(1100, 2001, 20))]
    report = served(outputs, [0, 10], slots, server_prefill_ms=100)
    assert parts(report, 1) == {"queue": 990, "prefill": 100, "decode": 900}
    assert kinds(report) == found and report["breakdown"]["queue"]["is_estimate"]


@pytest.mark.parametrize(("drafted", "found"), [(-1, ["stream_buffered"]), (50, [])])
def test_chunks_that_come_in_blocks_were_buffered_unless_they_were_drafted(drafted, found):
    blocks = [start + n / 100 for start in (1100, 2100) for n in range(30)]
    report = served([blocks], [0], server_prefill_ms=100, server_decode_ms=2000, drafted=drafted)
    assert ("stream_buffered" in kinds(report)) == bool(found)
    assert parts(report, 0).get("delivery", 0) == pytest.approx(1000 * len(found), abs=1)


def prose(seed, words=400):
    return " ".join(f"w{number}" for number in random.Random(seed).choices(range(999), k=words))


@pytest.fixture
def record(stand_in, tmp_path):
    """On a server that counts four characters as a token, and caches one prompt's start."""

    def record(*bodies, answer=None, caches=True):
        last = ""

        def cached(body):
            nonlocal last
            text = json.dumps([body.get("tools"), body["messages"]])
            shared = next(
                (n for n, (a, b) in enumerate(zip(text, last, strict=False)) if a != b), 0
            )
            last, hits = text, shared // 4 * caches
            wait = (len(text) // 4 - hits) / 2000
            return [wait, chunk("Yes."), chunk(finish="stop"), usage(1, len(text) // 4, hits), DONE]

        with decodescope.record(stand_in(answer or cached).url, tmp_path / "a.h5") as url:
            for body in bodies:
                post(url, "/v1/chat/completions", body)
        return decodescope.report(tmp_path / "a.h5")

    return record


def chat(*texts, **fields):
    roles = ["system", *["user", "assistant"] * len(texts)]
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return user("", **fields) | {"messages": turns}


def tool(name):
    return {"type": "function", "function": TIDE | {"name": name, "description": prose(name)}}


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (chat(f"id=7 {prose(0)}", "a"), chat(f"id=8 {prose(0)}", "a", "Yes.", "b"), "character 3,"),
        (chat(f"id=7 {prose(0)}", "a"), chat(f"id=8 {prose(0)}", "b"), "message 0 (system)"),
        (
            chat("s", "a", tools=[tool("x"), tool("y")]),
            chat("s", "a", "Yes.", "b", tools=[tool("y"), tool("x")]),
            "in the tools",
        ),
        (
            chat("s", "Old.", "Fine.", prose(1)),
            chat("s", prose(1), "Yes.", "b"),
            "drops message 1 (user)",
        ),
    ],
)
def test_a_change_near_the_start_is_named(record, first, second, words):
    (finding,) = (report := record(first, second))["findings"]
    assert finding["kind"] == "prefix_changed" and words in finding["evidence"]
    assert finding["cost_ms"] == pytest.approx(report["requests"][1]["ttft_ms"], rel=0.15)


@pytest.mark.parametrize(
    "bodies",
    [
        [chat(prose(0), "a"), chat(prose(0), "a", "Yes.", prose(1))],
        [chat(f"{prose(0)} id={n}", prose(n + 1)) for n in range(3)],
        [chat(prose(n), "a") for n in range(3)],
    ],
)
def test_text_that_is_new_is_no_loss(record, bodies):
    report = record(*bodies)
    assert not report["findings"] and "cache_miss" not in report["breakdown"]


def test_a_prompt_that_did_not_change_is_the_servers_loss(record):
    turns = chat(prose(0), "a"), chat(prose(0), "a", "Yes.", "b")
    assert kinds(record(*turns, caches=False)) == ["cache_unused"]


@pytest.mark.parametrize(
    ("fields", "script", "found"),
    [
        ({"max_tokens": 2}, says("a", "b", finish="length"), []),
        ({"max_tokens": 2}, says(*"abcde"), ["limit_ignored"]),
        ({"stop": ["b"]}, says(*"abc"), ["stop_ignored"]),
        ({"stop": ["b"]}, says(*"ab"), []),
        ({"tools": [tool("x")], "tool_choice": "required"}, says("No"), ["tool_not_called"]),
        ({"tools": [tool("x")]}, says("<tool_call>", "{}"), ["tool_call_as_text"]),
        ({"tools": [tool("x")]}, says("It uses ", "<tool_call> tags."), []),
        ({}, says("Hi<|eot_id|>", "user"), ["turn_mark_as_text"]),
    ],
)
def test_each_demand_is_checked(record, fields, script, found):
    assert kinds(record(user("Hi", **fields), answer=lambda body: script)) == found


def test_a_comparison_and_a_load_tell_of_a_fault(record, stand_in, tmp_path):
    def script(body):
        return [0.01, chunk("a"), 0.01, *says(*"bcde")]

    record(user("Hi", max_tokens=2), answer=script)
    recording = decodescope.load(tmp_path / "a.h5")
    with decodescope.Server(stand_in(script).url) as server:
        sweep = decodescope.sweep_load(recording, engine=server, concurrencies=[1], time_limit=2)
    for result in (decodescope.compare(recording, recording), sweep):
        assert any("ignored the token limit" in note for note in result.notes)


def picture(name):
    parts = [
        {"type": "image_url", "image_url": {"url": name * 3000}},
        {"type": "text", "text": "?"},
    ]
    return user(parts)


@pytest.mark.parametrize(
    "bodies",
    [
        [picture("a"), picture("b")],
        [chat(prose(0), "a"), chat(prose(0), "a", model="other")],
        [chat("You help.", prose(0)), chat("Write a title for this chat.", f"User: {prose(0)}")],
    ],
)
def test_other_pictures_models_and_tasks_have_no_cache_to_lose(record, bodies):
    assert kinds(record(*bodies, caches=False)) == []


def test_a_slower_models_pace_is_no_pause():
    outputs = [list(range(100, 600, 5)), list(range(1000, 3000, 130))]
    assert kinds(served(outputs, [0, 900], server_prefill_ms=100)) == []


def test_many_short_prefills_fill_a_pause_together():
    others = [[260 + 100 * n] for n in range(20)]
    arrivals = [0, *(160 + 100 * n for n in range(20))]
    report = served([[100, 120, 140, 160, 2160, 2180], *others], arrivals, server_prefill_ms=100)
    assert parts(report, 0) == {"prefill": 100, "decode": 100, "blocked": 1980}


def test_whole_replies_that_overlap_did_not_queue():
    report = served([[1500], [1510], [1520]], [0, 10, 20], is_whole=1)
    assert parts(report, 2) == {"unexplained": 1500} and "queued" not in kinds(report)


def test_a_client_that_times_out_and_retries(stand_in, tmp_path):
    server, path = stand_in(lambda body: [0.6, *says("a", "b")]), tmp_path / "a.h5"
    with decodescope.record(server.url, path) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0)
        with pytest.raises(Exception, match="timed out"):
            list(client.chat.completions.create(**user("Hi"), timeout=0.2))
        list(client.chat.completions.create(**user("Hi")))
    assert kinds(decodescope.report(path)) == ["client_gave_up"]
