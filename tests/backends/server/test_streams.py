"""What a stream is taken to say, and what it is not."""

import json
import math

import numpy as np
import pytest

import decodescope
from decodescope.presentation.notes import notes
from stand_in import DONE, chunk, paced, says, usage


def only_request(session):
    (request,) = decodescope.report(session)["requests"]
    return request


def kinds(session):
    return [finding["kind"] for finding in decodescope.report(session)["findings"]]


def test_a_role_alone_is_no_token_and_reasoning_is(stand_in, run_on):
    script = [chunk("", role="assistant"), 0.1, chunk(reasoning_content="Hm"), 0.1, chunk("\n")]
    script += [0.1, chunk("Yes"), chunk(finish="length"), usage(3), DONE]
    session = run_on(stand_in(lambda body: script).url)
    request, times = only_request(session), session.tokens["time_ms"]
    assert (request["reasoning"], request["text"], request["output_tokens"]) == ("Hm", "\nYes", 3)
    assert request["ttft_ms"] == times[0] >= 100 and request["first_answer_ms"] == times[2] >= 300
    assert request["token_ids"] is request["queue_ms"] is request["server_tpot_ms"] is None


@pytest.mark.parametrize(
    "pieces",
    [["<think>", "a", "</think>", "b"], ["<th", "ink>a</thi", "nk>", "b"], ["<think>a</think>b"]],
)
def test_reasoning_that_is_left_in_the_text_is_set_apart(stand_in, run_on, pieces):
    session = run_on(stand_in(lambda body: says(*pieces)).url)
    request = only_request(session)
    assert (request["reasoning"], request["text"]) == ("<think>a</think>", "b")
    assert request["first_answer_ms"] == session.tokens["time_ms"][-1]


def test_a_total_at_the_end_counts_the_tokens_and_invents_no_times(stand_in, run_on):
    script = [
        chunk("a b c"),
        0.05,
        chunk(" d e f"),
        0.05,
        chunk(" g h i", "length"),
        usage(9),
        DONE,
    ]
    session = run_on(stand_in(lambda body: script).url)
    data, (first, _, last) = decodescope.report(session), session.tokens["time_ms"]
    assert data["summary"]["tokens"] == data["requests"][0]["output_tokens"] == 9
    assert data["summary"]["tpot_ms"] == pytest.approx((last - first) / 8)
    assert data["summary"]["tokens_per_second"] == pytest.approx(8000 / (last - first))
    assert data["latency"]["gap"]["count"] == 2
    assert any("9 tokens were streamed in 3 chunks" in note for note in notes(session))


def test_a_running_count_gives_each_chunk_its_tokens(stand_in, run_on):
    script = [chunk("", count=0), chunk("a", count=1), 0.02, chunk("bcd", count=4), 0.02]
    script += [chunk("", "stop", count=5), usage(5, cached=4), DONE]
    session = run_on(stand_in(lambda body: script, "vllm").url)
    assert session.tokens["step"].tolist() == [0, 1, 1, 1, 2]
    request = only_request(session)
    assert (request["text"], request["finish_reason"], request["cached_tokens"]) == (
        "abcd",
        "eos",
        4,
    )
    assert kinds(session) == ["cache_hits"]


def test_with_no_count_there_is_no_tpot(stand_in, run_on):
    script = [chunk("a"), 0.01, chunk("b"), chunk(finish="stop"), DONE]
    session = run_on(stand_in(lambda body: script).url)
    data = decodescope.report(session)
    absent = [data["requests"][0][name] for name in ("output_tokens", "prompt_tokens", "tpot_ms")]
    absent += [data["summary"]["tokens_per_second"], data["throughput"]["output_tokens_per_second"]]
    assert set(absent) == {None} and data["latency"]["gap"]["count"] == 1
    assert any("no token count" in note for note in notes(session))


def test_events_may_be_split_anywhere_and_have_comments_between(stand_in, run_on):
    events = [chunk("né"), chunk("😀", "stop"), usage(2)]
    text = "".join(
        f": ping\r\n\r\ndata:{json.dumps(one, ensure_ascii=False)}\r\n\r\n" for one in events
    )
    script = [step for byte in text.encode() for step in (bytes([byte]), 0.0)]
    assert only_request(run_on(stand_in(lambda body: script).url))["text"] == "né😀"


def test_a_call_of_a_tool_is_timed_and_not_held_to_the_grammar(stand_in, run_on):
    calls = [{"name": "tide", "arguments": ""}, {"arguments": '{"port": 1}'}]
    script = [chunk(tool_calls=[{"function": call}]) for call in calls]
    server = stand_in(lambda body: [*script, chunk(finish="tool_calls"), usage(2), DONE])
    tools, grammar = (
        [{"name": "tide", "parameters": {}}],
        {"format": "json", "text": '{"type": "array"}'},
    )
    request = only_request(run_on(server.url, tools=tools, grammar=grammar))
    assert (request["text"], request["valid"]) == ('tide{"port": 1}', None)
    assert server.bodies[0]["tools"][0]["function"]["name"] == "tide"


def test_a_concurrency_is_kept_and_a_set_goes_one_at_a_time_unasked(stand_in, run_on):
    def most_open(**settings):
        counts = []
        server = stand_in(lambda body: counts.append(server.open_streams) or paced(0.1, 0)(body))
        session = run_on(server.url, requests=6, max_tokens=2, **settings)
        assert [body["seed"] for body in server.bodies if body["seed"] == 5] == [5]
        return max(counts), session

    (one, _), (three, session) = most_open(), most_open(concurrency=3)
    assert (one, three) == (1, 3)
    assert decodescope.report(session)["summary"]["tokens"] == 12


def test_arrivals_at_a_rate_do_not_wait_for_the_server(stand_in, run_on):
    server = stand_in(paced(0.1, 0), slots=1)
    session = run_on(server.url, requests=8, rate=200, max_tokens=1)
    requests = decodescope.report(session)["requests"]
    last = max(requests, key=lambda request: request["arrival_ms"] + request["ttft_ms"])
    assert (
        last["arrival_ms"] + last["ttft_ms"] >= 800 > 2 * max(one["arrival_ms"] for one in requests)
    )


@pytest.mark.parametrize(
    ("grammar_format", "text", "output", "finish", "valid"),
    [
        ("json", '{"required": ["a"]}', '{"a": 1}', "stop", True),
        ("json", '{"required": ["a"]}', '{"b": 1}', "stop", False),
        ("json", '{"type": "object"}', "Sure! Here", "length", False),
        ("json", '{"type": "object", "required": ["a"]}', '{"b": "unfini', "length", None),
        ("json", '{"properties": {"a": {"type": "integer"}}}', '{"a": "x", "', "length", False),
        ("gbnf", 'root ::= "yes" "\\n"', "yes", "stop", True),
        ("gbnf", 'root ::= "yes" | "no"', "ye", "stop", False),
        ("gbnf", 'root ::= "yes" | "no"', "ye", "length", None),
        ("gbnf", 'root ::= "yes" | "no"', "Well", "length", False),
        ("regex", "[0-9]{3}", "991", "stop", True),
        ("regex", "[0-9]{3}", "9a", "length", False),
        ("lark", 'start: "a"+ "b"', "aab", "stop", True),
        ("lark", 'start: "a"+ "b"', "ba", "length", False),
    ],
)
def test_each_output_is_held_to_its_grammar(
    stand_in, run_on, grammar_format, text, output, finish, valid
):
    server = stand_in(lambda body: says(output[:1], output[1:], finish=finish), "vllm")
    session = run_on(server.url, grammar={"format": grammar_format, "text": text})
    assert only_request(session)["valid"] is valid
    assert ("grammar_ignored" in kinds(session)) == (valid is False)


def with_logprobs(*places):
    """Each is the token that was put out, and the probabilities of the likeliest."""

    def event(token, top):
        listed = [{"token": name, "logprob": math.log(share)} for name, share in top.items()]
        content = [{"token": token, "logprob": math.log(top[token]), "top_logprobs": listed}]
        return {"choices": [{"delta": {"content": token}, "logprobs": {"content": content}}]}

    return [*(event(*place) for place in places), chunk(finish="length"), usage(len(places)), DONE]


def test_probabilities_end_where_the_second_text_departs(stand_in, run_on, tmp_path):
    again = with_logprobs(("a", {"a": 0.5, "z": 0.25}), ("X", {"X": 0.9}), ("c", {"c": 0.8}))
    server = stand_in(lambda body: again if body.get("logprobs") else says("a", "b", "c"))
    run_on(server.url, detail="full")
    timed, untimed = server.bodies
    assert untimed == timed | {"logprobs": True, "top_logprobs": 20}
    tokens = decodescope.table(tmp_path / "served-0.h5", "tokens")
    assert tokens["probability"] == pytest.approx([0.5, np.nan, np.nan], nan_ok=True)
    assert np.isnan(tokens["entropy_bits"]).all()


def test_the_likeliest_tokens_show_the_least_distortion(stand_in, run_on):
    # The first choice is passed over at one place, and the grammar bars a lesser one at the other.
    places = ("y", {"W": 0.75, "y": 0.2}), ("es", {"es": 0.5, "ak": 0.5, "e": 1e-9})
    server = stand_in(lambda body: with_logprobs(*places), "llamacpp")
    grammar = {"format": "gbnf", "text": 'root ::= "yes"'}
    data = decodescope.report(
        run_on(server.url, detail="full", grammar=grammar, sampling={"temperature": 0})
    )
    assert data["grammar"]["distortion"] is None
    assert data["grammar"]["known_masks"] == pytest.approx(
        {"tokens": 2, "least_bits": 2 + 1, "overridden": 1, "rejections": 1, "draws": 2}
    )


def test_a_refusal_of_logprobs_loses_no_timing(stand_in, run_on):
    server = stand_in(
        lambda body: [400, b"no logprobs"] if body.get("logprobs") else paced(0, 0.05)(body)
    )
    session = run_on(server.url, detail="full", max_tokens=8)
    assert session.outcome.status == "finished" and "no logprobs" in session.outcome.message
    assert only_request(session)["tpot_ms"] is not None
