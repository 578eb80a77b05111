"""What a stream is taken to say, and what it is not."""

import json
import math
import shutil
import zlib

import numpy as np
import pytest

import decodescope
from decodescope.backends.server import recorder
from decodescope.backends.server.events import EventReader
from decodescope.grammar.validity import Validity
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


@pytest.mark.parametrize("line_end", ["\n", "\r", "\r\n"])
@pytest.mark.parametrize("size", [1, 3, 10_000])
def test_every_form_that_the_standard_allows_is_read(line_end, size):
    lines = [
        "\ufeffdata: a",
        "",
        ": note",
        "data",
        "data:b",
        "data:  c",
        "id: 1",
        "",
        "retry: 5",
        "",
    ]
    lines += ["data: d", "event: ping", "", "event: lost", "", "data: e", "", ""]
    data, reader = line_end.join(lines).encode(), EventReader()
    events = [one for at in range(0, len(data), size) for one in reader.feed(data[at : at + size])]
    assert events == [
        (b"message", b"a"),
        (b"message", b"\nb\n c"),
        (b"ping", b"d"),
        (b"message", b"e"),
    ]
    assert not reader.stray


def test_pings_are_no_tokens_however_many_come(stand_in, run_on):
    pings = [b"event: ping\ndata: 12:00\n\n", b'event: ping\ndata: {"type": "ping"}\n\n'] * 400
    pretty = "".join(f"data: {line}\n" for line in json.dumps(chunk("a"), indent=1).splitlines())
    server = stand_in(lambda body: [*pings, f"{pretty}\n".encode(), *says("b")])
    assert only_request(run_on(server.url, max_tokens=4))["text"] == "ab"


def test_the_json_of_other_languages_is_read(stand_in, run_on):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
    script = [
        chunk([thought]),
        chunk([{"type": "text", "text": "a"}]),
        chunk("\ud83d"),
        chunk("\ude00!"),
    ]
    server = stand_in(lambda body: [*script, chunk(finish="length"), usage(4.0), DONE])
    request = only_request(run_on(server.url))
    assert (request["reasoning"], request["text"], request["output_tokens"]) == ("Hm", "a😀!", 4)


def test_a_compressed_stream_is_read_as_it_comes(stand_in, run_on):
    def answer(body):
        packer = zlib.compressobj(wbits=31)
        for event in says("a", "b")[:-1]:
            packed = packer.compress(f"data: {json.dumps(event)}\n\n".encode())
            yield from (packed + packer.flush(zlib.Z_SYNC_FLUSH), 0.05)

    server = stand_in(answer, routes={"encoding": "gzip", "/v1/models": [404]})
    session = run_on(server.url, model="m")
    assert only_request(session)["text"] == "ab" and np.diff(session.tokens["time_ms"])[0] > 0


@pytest.mark.parametrize(
    ("word", "ours"),
    [("model_length", "context"), ("MAX_TOKENS", "length"), ("STOP", "eos"), ("SAFETY", "error")],
)
def test_the_servers_own_word_for_the_ending_is_kept(stand_in, run_on, word, ours):
    request = only_request(run_on(stand_in(lambda body: says("a", finish=word)).url))
    assert (request["finish_reason"], request["server_finish_reason"]) == (ours, word)


@pytest.mark.parametrize(("count", "hidden"), [(60, 55), (5, 0)])
def test_reasoning_that_is_not_streamed_is_no_part_of_tpot(stand_in, run_on, count, hidden):
    """Some servers leave it out of the count."""
    total = usage(count)
    total["usage"]["completion_tokens_details"] = {"reasoning_tokens": 55}
    script = [step for _ in range(5) for step in (0.02, chunk("a"))]
    session = run_on(stand_in(lambda body: [*script, chunk(finish="length"), total, DONE]).url)
    data, span_ms = decodescope.report(session), np.ptp(session.tokens["time_ms"])
    assert data["summary"]["tpot_ms"] == pytest.approx(span_ms / 4)
    assert data["summary"]["tokens_per_second"] == pytest.approx(4000 / span_ms)
    assert (data["summary"]["tokens"], data["requests"][0]["hidden_tokens"]) == (count, hidden)


@pytest.mark.parametrize(
    "opening", [chunk(reasoning="In short"), chunk("<think></think>"), chunk("a")]
)
def test_tpot_is_of_the_answer_after_hidden_reasoning(stand_in, run_on, opening):
    total = usage(206)
    total["usage"]["reasoning_tokens"] = 200
    script = [opening, 1.0, *(step for _ in range(5) for step in (0.02, chunk("a")))]
    session = run_on(stand_in(lambda body: [*script, chunk(finish="length"), total, DONE]).url)
    assert only_request(session)["tpot_ms"] == pytest.approx(
        np.ptp(session.tokens["time_ms"][1:]) / 4
    )


@pytest.mark.parametrize("reasoning", [20, 200])
def test_reasoning_that_is_counted_beside_the_completion_hides_nothing(stand_in, run_on, reasoning):
    total = usage(30)
    total["usage"] |= {"reasoning_tokens": reasoning, "total_tokens": 35 + reasoning}
    server = stand_in(lambda body: [*[chunk("abc")] * 10, chunk(finish="length"), total, DONE])
    assert only_request(run_on(server.url))["hidden_tokens"] == 0


@pytest.mark.parametrize(
    "ending",
    [
        [chunk(finish="stop"), chunk(finish="error")],
        [{"choices": [{"delta": {}, "finish_reason": "stop", "error": {"message": "No"}}]}],
        [{"type": "error", "message": "No"}, chunk(finish="stop")],
    ],
)
def test_an_error_beside_a_normal_ending_fails_the_request(stand_in, run_on, ending):
    session = run_on(stand_in(lambda body: [chunk("a"), *ending, DONE]).url)
    assert only_request(session)["finish_reason"] == "error"


def test_events_with_no_blank_line_between_them_keep_their_times(stand_in, run_on):
    lines = [f"data: {json.dumps(one)}\n".encode() for one in (chunk("a"), chunk("b", "length"))]
    session = run_on(stand_in(lambda body: [lines[0], 0.2, lines[1] + b"data: [DONE]\n"]).url)
    assert only_request(session)["text"] == "ab" and np.ptp(session.tokens["time_ms"]) > 0


def test_reasoning_that_may_have_been_cut_off_is_named_beside_an_ignored_grammar(stand_in, run_on):
    server = stand_in(lambda body: says("Let", " me", finish="length"))
    session = run_on(server.url, grammar={"format": "json", "text": '{"type": "object"}'})
    assert "thinking block" in decodescope.report(session)["findings"][0]["message"]


def test_a_block_that_the_template_opened_is_reasoning(stand_in, run_on):
    session = run_on(stand_in(lambda body: says("Hm", "</think>", "\n", "b")).url)
    request = only_request(session)
    assert (request["reasoning"], request["text"]) == ("Hm</think>", "\nb")
    assert request["first_answer_ms"] == session.tokens["time_ms"][-1]
    for text in ("Use <think> and </think>.", "Strip it up to </think> first."):
        about_them = run_on(stand_in(lambda body, text=text: says(text)).url)
        assert only_request(about_them)["reasoning"] is None


@pytest.mark.parametrize("finish", ["length", "stop"])
@pytest.mark.parametrize("thought", [chunk(reasoning="Hm"), chunk("<think>Hm")])
def test_reasoning_that_never_ends_is_not_an_ignored_grammar(stand_in, run_on, thought, finish):
    server = stand_in(lambda body: [thought, thought, chunk(finish=finish), usage(2), DONE])
    session = run_on(server.url, grammar={"format": "json", "text": '{"type": "object"}'})
    assert kinds(session) == ["grammar_not_started"]


def test_a_stop_string_that_cuts_the_grammar_is_named(stand_in, run_on):
    server = stand_in(lambda body: says("{", '"a'))
    session = run_on(
        server.url, grammar={"format": "json", "text": '{"type": "object"}'}, stop=['"']
    )
    (finding,) = decodescope.report(session)["findings"]
    assert (finding["kind"], finding["advice"]) == ("invalid", "Clear the stop strings.")


@pytest.mark.parametrize(
    ("kind", "text", "piece"),
    [
        ("gbnf", 'root ::= part+\npart ::= [a-z ]+ "."?', "ebb and flow " * 9),
        ("json", '{"pattern": "^(a|aa)+$"}', f'"{"a" * 70}!"'),
    ],
)
def test_a_check_that_would_never_end_is_given_up(stand_in, run_on, kind, text, piece):
    pieces = [piece] * (200 if kind == "gbnf" else 1)
    server = stand_in(lambda body: says(*pieces), "llamacpp")
    session = run_on(server.url, grammar={"format": kind, "text": text})
    request = decodescope.report(session)["requests"][0]
    assert request["valid"] is None and request["problem"].startswith("not checked")
    assert request["text"] == "".join(pieces)
    assert any("could not be checked" in note for note in notes(session))


def test_the_tokens_are_on_disk_before_they_are_checked(stand_in, run_on, tmp_path, monkeypatch):
    saved = []

    def look(stream):
        shutil.copy(tmp_path / "served-0.h5", tmp_path / "copy.h5")
        saved.append(len(decodescope.load(tmp_path / "copy.h5").tokens))
        return Validity(None)

    monkeypatch.setattr(recorder, "judge", look)
    server = stand_in(lambda body: [chunk("a"), 0.2, *says("b", "c", finish="length")])
    run_on(server.url, grammar={"format": "json", "text": '{"type": "object"}'})
    assert saved == [3]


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
        session = run_on(server.url, requests=6, max_tokens=2, sampling={"seed": 0}, **settings)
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
