"""A back end that sees as little as a server does: pieces of text, and when they arrived."""

import json

import numpy as np
import pytest

import decodescope
from decodescope.backends.backend import Backend, Begin
from decodescope.errors import DecodescopeError
from decodescope.session.info import Observed, Outcome, Progress
from decodescope.session.records import make_rows, partial_rows
from decodescope.spec.resolving import make_spec
from paper import paper_session

PIECES = [b"Hel", b"lo", b" there"]
TIMES_MS = [100, 130, 170]


class TextOnly(Backend):
    name = "text-only"

    def __init__(self, cut_after=None):
        self.cut_after = cut_after

    def records(self, spec, stop):
        observed = Observed(stage_times=False, token_ids=False)
        info = paper_session([]).info
        model = info.model.model_copy(update={"eos_ids": ()})
        yield Progress(text="Connecting")
        yield Begin(
            info.model_copy(update={"spec": spec, "observed": observed, "model": model}),
            {"requests": partial_rows("requests", prompt_start=0, prompt_length=9)},
        )
        for step, (piece, start, end) in enumerate(
            zip(PIECES, [0, *TIMES_MS], TIMES_MS, strict=False)
        ):
            if step == self.cut_after:
                raise DecodescopeError("The stream was cut.")
            yield None
            yield {
                "vocabulary": make_rows("vocabulary", end=len(b"".join(PIECES[: step + 1]))),
                "vocabulary_bytes": make_rows("vocabulary_bytes", len(piece), byte=list(piece)),
                "starts": partial_rows("starts", int(step == 0), request=0, step=0, arrival_ms=0),
                "steps": partial_rows(
                    "steps", prefill=step == 0, batch=1, start_ms=start, total_ms=end - start
                ),
                "tokens": partial_rows("tokens", request=0, step=step, id=step, time_ms=end),
            }
        ending = {"finish_reason": "length", "text_length": 11, "first_id": 0, "token_count": 3}
        yield {"results": partial_rows("results", request=0, step=2, **ending)}
        yield Outcome(status="finished")

    def close(self):
        pass


@pytest.fixture
def path(tmp_path):
    TextOnly().run(make_spec({"prompt": "Hi"}), tmp_path / "a.h5")
    return tmp_path / "a.h5"


def test_what_it_saw_is_reported_and_the_rest_is_absent(cli, path):
    data = json.loads(cli("report", path, "--json").stdout)
    (request,) = data["requests"]
    assert (request["text"], request["ttft_ms"], request["tpot_ms"]) == ("Hello there", 100, 35)
    assert (request["prompt_tokens"], request["output_tokens"]) == (9, 3)
    absent = ("token_ids", "prompt_ids", "prefill_ms", "first_sample_ms")
    assert {request[name] for name in absent} == {None} and data["stages"] == {}
    assert data["summary"]["sampling_p50_ms"] is data["summary"]["probe_share"] is None
    assert "Hello there" in cli("report", path).stdout
    tokens = decodescope.table(path, "tokens")
    assert np.isnan([tokens[name] for name in ("token_id", "forward_ms", "unaccounted_ms")]).all()
    assert list(decodescope.compare(path, path).variants[0].stages) == ["total"]


def test_the_window_shows_its_steps_whole(window, path):
    window.open(path)
    steps, sampling, _ = window.dashboard.timing.plots
    assert [bar.times for bar in steps.bars.bars] == [[0], [30], [40]]
    assert sampling.isHidden()
    window.dashboard.show_tab("Requests")
    assert "of 170 ms went to" in window.dashboard.summary.sentence.text()


def test_a_failure_keeps_what_had_arrived(tmp_path):
    TextOnly(cut_after=2).run(make_spec({"prompt": "Hi"}), tmp_path / "a.h5")
    data = decodescope.report(tmp_path / "a.h5")
    assert (data["status"], data["message"], data["requests"][0]["text"]) == (
        "failed",
        "The stream was cut.",
        "Hello",
    )


def test_a_setting_that_it_does_not_honour_is_refused(tmp_path):
    with pytest.raises(DecodescopeError, match="dtype has no effect on the text-only back end"):
        TextOnly().run(make_spec({"prompt": "Hi", "dtype": "float32"}), tmp_path / "a.h5")
    assert not (tmp_path / "a.h5").exists()
