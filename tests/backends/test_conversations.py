"""Conversations are played turn by turn, on the model's own answers."""

import json

import numpy as np
import pytest
from transformers import AutoTokenizer

import decodescope
from decodescope.backends.server.server import Server
from decodescope.errors import DecodescopeError
from decodescope.spec.arrivals import arrival_times
from decodescope.spec.resolving import make_spec
from decodescope.studies.experiment import plans
from served import kinds
from stand_in import DONE, chunk, paced, says, usage

MT_BENCH = [{"turns": ["a1", "a2", "a3"]}, {"turns": ["b1", "b2"], "system": "Be brief."}]
SHAREGPT = [
    {"from": who, "value": text}
    for who, text in zip(["human", "gpt"] * 2, ["q1", "old 1", "q2", "old 2"], strict=True)
]


@pytest.fixture
def saved(tmp_path):
    def save(rows):
        (path := tmp_path / "set.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return path

    return save


def echo(body):
    return says("re ", body["messages"][-1]["content"])


def said(body):
    return [message["content"] for message in body["messages"]]


def column(session, name):
    return [request[name] for request in decodescope.report(session)["requests"]]


def test_each_turn_goes_on_from_the_servers_answer(stand_in, run_on, saved):
    server = stand_in(echo, "vllm")
    session = run_on(server.url, prompts=saved(MT_BENCH))
    assert list(map(said, server.bodies))[1:] == [
        ["a1", "re a1", "a2"],
        ["a1", "re a1", "a2", "re a2", "a3"],
        ["Be brief.", "b1"],
        ["Be brief.", "b1", "re b1", "b2"],
    ]
    assert column(session, "parent") == [None, 0, 1, None, 3]
    assert [json.loads(session.body(request)) for request in range(5)] == server.bodies
    # Only a conversation's own turns share the cache.
    salts = [body["cache_salt"] for body in server.bodies]
    assert len({*salts[:3]}) == len({*salts[3:]}) == 1 and salts[0] != salts[3]
    with Server(server.url) as again:
        again.run(session.spec_to_repeat(), saved([]).with_name("again.h5"))
    assert list(map(said, server.bodies[5:10])) == list(map(said, server.bodies[:5]))


@pytest.mark.parametrize(
    ("rows", "turns", "expected"),
    [
        (MT_BENCH[:1], "one", [["a1"]]),
        ([{"conversations": SHAREGPT}], "auto", [["q1", "old 1", "q2"]]),
        ([{"conversations": SHAREGPT}], "all", [["q1"], ["q1", "re q1", "q2"]]),
    ],
)
def test_the_setting_chooses_which_turns_are_played(stand_in, run_on, saved, rows, turns, expected):
    server = stand_in(echo, "vllm")
    session = run_on(server.url, prompts=saved(rows), turns=turns)
    assert list(map(said, server.bodies)) == expected
    if turns == "all":
        assert [session.prompt(turn).reference for turn in (0, 1)] == ["old 1", "old 2"]


def test_a_user_keeps_a_place_in_the_concurrency_while_thinking(stand_in, run_on, saved):
    rows = [{"turns": [f"{name}1", f"{name}2"]} for name in "abc"]
    session = run_on(stand_in(echo).url, prompts=saved(rows), concurrency=2, think_time=0.3)
    arrivals, totals = (np.array(column(session, name)) for name in ("arrival_ms", "total_ms"))
    ends = arrivals + totals
    assert (arrivals[1::2] - ends[::2] > 298).all() and arrivals[4] >= min(ends[1], ends[3])


def test_a_rate_counts_every_turn(saved):
    times = arrival_times(make_spec({"prompts": saved(MT_BENCH), "requests": 5000, "rate": 10}))
    assert np.isnan(times).sum() == 3000 and np.nanmax(times) == pytest.approx(500_000, rel=0.08)


def test_a_failed_turn_ends_only_its_own_conversation(stand_in, run_on, saved):
    server = stand_in(lambda body: [500, b"No"] if said(body) == ["a1"] else echo(body), "vllm")
    session = run_on(server.url, prompts=saved(MT_BENCH))
    assert column(session, "finish_reason") == ["error"] * 3 + ["eos"] * 2
    assert "an earlier turn" in column(session, "problem")[2] and len(server.bodies) == 3
    assert session.outcome.status == "finished"


def test_the_hits_of_later_turns_are_no_finding(stand_in, run_on, saved):
    def cached(body):
        hits = 90 if len(body["messages"]) > 2 else 0
        return [chunk("a"), chunk("b"), chunk(finish="stop"), usage(2, 100, hits), DONE]

    session = run_on(stand_in(cached).url, prompts=saved(MT_BENCH))
    assert column(session, "cached_tokens") == [0, 90, 90, 0, 90] and not kinds(session)


def test_a_load_sweep_measures_users_who_think(stand_in, saved):
    """Four users, whose two turns of 50 ms lie 200 ms apart, make 4 × 2 / 0.3 requests a second."""
    settings = {"prompts": saved(MT_BENCH[1:]), "think_time": 0.2, "max_tokens": 2}
    with Server(stand_in(paced(0.04, 0.01)).url) as server:
        users = decodescope.sweep_load(settings, engine=server, concurrencies=[4], time_limit=2)
        rate = decodescope.sweep_load(settings, engine=server, rates=[60], time_limit=2)
    (point,) = users.points
    assert point.is_steady and point.requests_per_second <= 8 / 0.3 * 1.1
    assert point.requests_per_second > 8 / 0.3 / 2 and not point.errors
    (point,) = rate.points
    assert point.offered_rate == 60 and not point.overloaded and not point.errors


def test_a_turn_needs_a_chat_before_it():
    later = {"messages": [{"role": "user", "content": "b"}], "follows": True}
    for prompts in ([later], [{"ids": [1, 2]}, later]):
        with pytest.raises(DecodescopeError, match="follows another"):
            make_spec({"prompts": prompts})


@pytest.mark.parametrize(
    "settings",
    [
        {"concurrency": 2},
        {
            "rate": 200,
            "grammar": {"format": "regex", "text": "[a-z]{3,5}", "strategy": "sample-first"},
        },
        {"speculation": {"draft": "ngram"}, "batch_size": 2},
    ],
)
def test_a_local_turn_gets_the_templates_own_tokens(run, saved, tiny_model, engine, settings):
    session = run(prompts=saved(MT_BENCH), max_tokens=6, **settings)
    requests = decodescope.report(session)["requests"]
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    texts = ["a1", requests[0]["text"], "a2", requests[1]["text"], "a3"]
    messages = [
        {"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)
    ]
    expected = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert requests[2]["prompt_ids"] == expected and session.outcome.status == "finished"
    assert requests[2]["arrival_ms"] == pytest.approx(
        requests[1]["arrival_ms"] + requests[1]["total_ms"]
    )
    if "concurrency" in settings:
        result = decodescope.sweep(session, {"k": {"sampling.top_k": 2}}, repeats=1, engine=engine)
        assert result.forced and not result.variants[0].parting


def test_a_local_conversation_ends_where_it_outgrows_the_context(run, saved):
    session = run(prompts=saved([{"turns": ["a", "b" * 5000, "c"]}, MT_BENCH[1]]), max_tokens=4)
    problems = column(session, "problem")
    assert "context holds" in problems[1] and [bool(one) for one in problems] == [0, 1, 1, 0, 0]


def test_a_sweep_keeps_as_many_users_as_the_run_had(stand_in, run_on, saved):
    session = run_on(stand_in(echo).url, prompts=saved(MT_BENCH[:1] * 30), concurrency=6)
    for spec in plans.vary(session, {"k": {"sampling.top_k": 2}}).specs.values():
        assert [prompt.follows for prompt in spec.prompts] == [False, True, True] * 12


def test_a_sweep_too_short_for_its_think_time_is_refused(stand_in, saved):
    settings = {"prompts": saved(MT_BENCH[:1]), "think_time": 10}
    with (
        Server(stand_in(echo).url) as server,
        pytest.raises(DecodescopeError, match=r"at least 10\d s"),
    ):
        decodescope.sweep_load(settings, engine=server, concurrencies=[8, 16], time_limit=16)


def test_a_replay_keeps_each_turn_in_its_conversation():
    def turn(text, time_ms, follows):
        messages = [{"role": "user", "content": text}]
        return {"messages": messages, "timestamp_ms": time_ms, "follows": follows}

    prompts = [
        turn("b1", 100, False),
        turn("b2", 300, True),
        turn("a1", 0, False),
        turn("a2", 200, True),
    ]
    spec = make_spec({"prompts": prompts, "replay": True})
    assert [prompt.excerpt for prompt in spec.prompts] == ["a1", "a2", "b1", "b2"]
