"""A back end whose requests arrive unannounced, as an application's do."""

import json
from threading import Event

import numpy as np
import pytest

import decodescope
from decodescope.backends.backend import Backend, Begin
from decodescope.backends.server.recorder import Pieces
from decodescope.session.info import Observed, Outcome
from decodescope.session.records import partial_rows
from decodescope.session.request_records import prompt_columns
from decodescope.session.texts import TextWriter
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.run_spec import RunSpec
from decodescope_app.cli.export import export_result
from paper import paper_session


class Overheard(Backend):
    """Request n arrives at n seconds, and gets two tokens, 100 and 130 ms later."""

    name = "overheard"

    def __init__(self, bodies):
        self.bodies = bodies

    def records(self, spec, stop):
        observed = Observed(stage_times=False, token_ids=False, whole_distributions=False)
        info = paper_session([]).info.model_copy(update={"spec": spec, "observed": observed})
        texts, pieces = TextWriter(), Pieces()
        yield Begin(info, pieces.new_rows())
        for number, body in enumerate(self.bodies):
            at, steps = 1000 * number, [2 * number, 2 * number + 1]
            settings = {"max_tokens": body["max_tokens"]}
            prompt = Prompt(messages=body["messages"], settings=settings, name=f"turn {number}")
            record = {"parent": number - 1, "protocol": "chat"} | prompt_columns(prompt, texts)
            sent = {"arrival_ms": at, "sent_ms": at, "body": texts.add(json.dumps(body).encode())}
            ids, ending = [pieces[b"Hi"], pieces[b"!"]], {"text_length": 3, "token_count": 2}
            times = {"start_ms": [at, at + 100], "total_ms": [100, 30]}
            rows = {
                "requests": partial_rows("requests", prompt_start=0, **record),
                "sends": partial_rows("sends", request=number, **sent),
                "starts": partial_rows("starts", request=number, step=steps[0], arrival_ms=at),
                "steps": partial_rows("steps", 2, prefill=[1, 0], batch=1, **times),
                "tokens": partial_rows(
                    "tokens", 2, request=number, step=steps, id=ids, time_ms=[at + 100, at + 130]
                ),
                "results": partial_rows(
                    "results", request=number, step=steps[1], finish_reason="eos", **ending
                ),
            }
            yield rows | texts.new_rows() | pieces.new_rows()
        yield Outcome(status="finished")

    def close(self):
        pass


def turns(count, system=lambda turn: "Be brief.", words=lambda turn: f"Question {turn}?"):
    history = []
    for turn in range(count):
        history.append({"role": "user", "content": words(turn)})
        opening = {"role": "system", "content": system(turn)}
        yield {"messages": [opening, *history], "max_tokens": 10 + turn}
        history.append({"role": "assistant", "content": "Hi!"})


def test_each_request_is_a_record_of_its_own(tmp_path):
    sizes, bodies = [], list(turns(3))
    Overheard(bodies).run(
        RunSpec(), tmp_path / "a.h5", on_update=lambda update: sizes.append(len(update.requests))
    )
    assert sizes == [0, 1, 2, 3, 3]
    session = decodescope.load(tmp_path / "a.h5")
    names = ("name", "parent", "protocol", "arrival_ms", "ttft_ms", "tpot_ms", "text")
    assert [[one[name] for name in names] for one in decodescope.report(session)["requests"]] == [
        [f"turn {turn}", turn - 1 if turn else None, "chat", 1000 * turn, 100, 30, "Hi!"]
        for turn in range(3)
    ]
    assert [json.loads(session.body(turn)) for turn in range(3)] == bodies
    assert [session.spec_of(turn).max_tokens for turn in range(3)] == [10, 11, 12]
    assert [len(prompt.messages) for prompt in session.spec_to_repeat().prompts] == [2, 4, 6]


@pytest.mark.parametrize("count", [0, 2])
def test_it_is_shown_and_exported_with_any_number_of_requests(cli, window, tmp_path, count):
    path = tmp_path / "a.h5"
    session = Overheard(turns(count)).run(RunSpec(), path, stop=Event())
    assert len(json.loads(cli("report", path, "--json").stdout)["requests"]) == count
    assert cli("export", path, "-o", "a.png").returncode == 0
    assert "Requests" in decodescope.markdown(session)
    assert len(decodescope.table(session, "requests")["prompt"]) == count
    for name in ("tokens.csv", "trace.json"):
        export_result(session, tmp_path / name)
    window.open(path)
    for title in ("Requests", "Timing"):
        window.dashboard.show_tab(title)
        assert not window.grab().isNull()


@pytest.mark.parametrize("filler", ["random", "repeated"])
def test_a_conversations_history_is_stored_once(tmp_path, filler):
    """200 turns that grow to 100,000 words, under a system message that changes at its start."""
    random = np.random.default_rng(0)

    def words(count):
        if filler == "repeated":
            return "word " * count
        return " ".join(f"{word:x}" for word in random.integers(2**16, size=count))

    rules = words(20_000)
    bodies = list(turns(200, lambda turn: f"It is {turn}. {rules}", lambda turn: words(400)))
    Overheard(bodies).run(RunSpec(), path := tmp_path / "a.h5")
    assert len(json.dumps(bodies[-1])) > 500_000 and path.stat().st_size < 6_000_000
    session = decodescope.load(path)
    assert json.loads(session.body(199)) == bodies[199]
    assert session.prompt(150).messages[-1].content == bodies[150]["messages"][-1]["content"]
