"""A changing start of a prompt is moved or held still, and nothing else about a request changes."""

import json

import pytest

import decodescope
from applications import post
from decodescope.analysis.breakdown.prompt_edits import prompt_edit
from decodescope.analysis.findings import findings
from decodescope.formatting import common_prefix_length
from stand_in import DONE, chunk, usage

RULES = " ".join(f"Rule {number} is to answer plainly." for number in range(60))
UNPUNCTUATED = " ".join(f"word{number}" for number in range(400))


def caching_server(stand_in):
    """It takes 0.1 ms for each character that is not at the start of an earlier prompt."""
    seen = [""]

    def answer(body):
        text = json.dumps([body.get("tools"), body.get("messages"), body.get("prompt")])
        cached = max(common_prefix_length(text, earlier) for earlier in seen)
        seen.append(text)
        counts = usage(2, len(text) // 4, cached // 4)
        ending = [chunk(finish="stop"), counts, DONE]
        return [(len(text) - cached) / 10_000, chunk("Very"), 0.01, chunk(" well."), *ending]

    return stand_in(answer)


def record(server, path, system):
    history = []
    with decodescope.record(server.url, path) as url:
        for turn in range(4):
            history.append({"role": "user", "content": f"Question {turn}?"})
            messages = [{"role": "system", "content": system(turn)}, *history]
            post(url, "/v1/chat/completions", {"messages": messages, "stream": True, "x": turn})
            history.append({"role": "assistant", "content": "Very well."})
    return decodescope.load(path)


@pytest.mark.parametrize(
    ("system", "still", "moved"),
    [
        (lambda turn: f"It is 12:0{turn}. {RULES}", RULES, "It is 12:03."),
        (lambda turn: f"trace={turn}f; {RULES} Turn {turn}.", f"{RULES} ", "trace=3f; Turn 3."),
        (lambda turn: f"at 9:0{turn} {UNPUNCTUATED}", f"at {UNPUNCTUATED}", "9:03"),
        (
            lambda turn: [{"type": "text", "text": f"Day {turn}.\n{RULES}"}],
            [{"type": "text", "text": RULES}],
            "Day 3.",
        ),
    ],
)
def test_what_changes_goes_to_the_last_message(stand_in, tmp_path, system, still, moved):
    session = record(caching_server(stand_in), tmp_path / "a.h5", system)
    finding = findings(session)[0]
    assert finding.kind == "prefix_changed" and finding.has_prompt_edit
    edit = prompt_edit(session, finding.requests)
    bodies = [json.loads(edit.apply(one).recorded.body) for one in session.spec_to_repeat().prompts]
    assert [body["messages"][0]["content"] for body in bodies] == [still] * 4
    assert bodies[3]["messages"][-1]["content"] == f"Question 3?\n{moved}"
    assert [body["x"] for body in bodies] == [0, 1, 2, 3]


def test_the_cure_is_proved_on_a_running_server_whose_cache_is_warm(stand_in, tmp_path, cli):
    server = caching_server(stand_in)
    record(server, tmp_path / "a.h5", lambda turn: f"It is 12:0{turn}. {RULES}")
    done = cli("sweep", "a.h5", "--try", "prefix_changed", "--server", server.url, "--repeats", 4)
    text = " ".join(done.stdout.split())
    assert text.startswith("The cure works: with the change moved, TTFT went from")
    assert "The answers are the same." in text and "The edit to keep: Move `It is 12:0" in text
