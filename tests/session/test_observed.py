"""A session can have both a server and stage times. `paper_inside_a_server` has the numbers."""

import json
from dataclasses import replace

import pytest

import decodescope
from decodescope.analysis.requests.outputs import suppressed
from decodescope.errors import DecodescopeError
from decodescope.export.trace import export_trace
from decodescope.presentation.summary import headline_figures
from decodescope.session.info import Observed
from decodescope.session.reader import read_session
from decodescope.session.records import partial_rows
from decodescope_app.cli.export import export_result
from exported import csv_rows
from paper import paper_inside_a_server, save


@pytest.fixture
def path(tmp_path):
    return save(paper_inside_a_server(), tmp_path / "inside.h5")


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ("{}", (True, True)),
        ('{"stage_times": true}', (True, True)),
        ('{"stage_times": false}', (False, False)),
        ('{"stage_times": false, "engine_steps": true}', (True, False)),
        ('{"stage_times": true, "decisions": false}', (True, False)),
    ],
)
def test_what_a_file_does_not_say_follows_from_its_stage_times(saved, expected):
    observed = Observed.model_validate_json(saved)
    assert (observed.engine_steps, observed.decisions) == expected


def test_a_step_holds_any_number_of_the_sessions_requests(path, tmp_path):
    assert read_session(path).steps["batch"].tolist() == [299, 300, 300, 300, 300]
    session = paper_inside_a_server()
    session.steps["batch"][-1] = 301
    with pytest.raises(DecodescopeError, match="damaged"):
        read_session(save(session, tmp_path / "more.h5"))


def test_its_latencies_follow_the_engines_steps(path):
    data = decodescope.report(path)
    names = ("queue_ms", "prefill_ms", "first_sample_ms", "ttft_ms", "tpot_ms", "total_ms")
    early, late = ([data["requests"][request][name] for name in names] for request in (0, 299))
    assert early == [10, 37, 3, 50, 18.5, 124]
    assert late == [30, 49, 1, 80, 12, 104]
    assert data["requests"][0]["longest_gap_ms"] == 30
    assert data["requests"][299]["token_ids"] == [1, 1, 1]
    # The two steps that only decoded gave 600 tokens in 24 ms.
    assert data["summary"]["tokens_per_second"] == 25_000
    means = {name: stage["mean_ms"] for name, stage in data["stages"].items()}
    assert means == {"forward": 8, "sampling": 3, "unaccounted": 1}
    assert data["server"] is None and "server_prefill" not in data["latency"]


def test_its_reports_have_the_stages_and_name_the_server(cli, path):
    for text in (cli("report", path).stdout, decodescope.markdown(path)):
        lines = [" ".join(line.replace("|", " ").split()) for line in text.splitlines()]
        assert "Sampling 3.00 ms 4.00 ms 4.00 ms 4.00 ms 25.0% 2.00 ms" in lines
        assert "Sampling p99" in text and "vLLM at http" in text
        # Nothing is claimed of what it did not see.
        assert not any(word in text for word in ("Stalls", "Prompt cache", "untimed request"))


def test_its_exports_have_the_stages(path, tmp_path):
    session = read_session(path)
    export_result(session, tmp_path / "steps.csv", table="steps")
    names = ("batch", "tokens", "forward_ms", "sampling_ms", "unaccounted_ms")
    steps = [[float(row[name]) for name in names] for row in csv_rows(tmp_path / "steps.csv")]
    assert steps[1] == [300, 299, 27, 2, 1] and steps[4] == [300, 300, 9, 4, 1]
    export_trace(session, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    sampling = {(event["ts"], event["dur"]) for event in events if event["name"] == "sampling"}
    assert sampling == {
        (46_000, 3000),
        (77_000, 2000),
        (98_000, 1000),
        (107_000, 2000),
        (119_000, 4000),
    }


def test_the_window_shows_its_stages_and_its_queue(window, path):
    window.open(path)
    steps, sampling, _ = window.dashboard.timing.plots
    assert steps.bars.stages == ["forward", "sampling", "unaccounted"]
    # The steps that read the late prompt were also waits between the others' tokens.
    assert [bar.times for bar in steps.bars.bars[1:]] == [
        [27, 2, 1],
        [18, 1, 1],
        [7, 2, 1],
        [9, 4, 1],
    ]
    assert sampling.isVisible()
    window.dashboard.inspector.tabs.setCurrentWidget(causes := window.dashboard.inspector.causes)
    window.playhead.select_request(299)
    assert causes.cells()[1][:2] == [
        ["Waiting behind other requests", "30.0 ms", "28.8%"],
        ["Prefill", "50.0 ms", "48.1%"],
    ]


def test_two_of_them_are_compared_by_stage(path):
    slower = paper_inside_a_server()
    slower.steps["sampling_ms"] *= 1.25
    (variant,) = decodescope.compare(path, slower).variants
    assert variant.stages["sampling"].ratio == pytest.approx(1.25)
    assert variant.stages["total"].ratio == 1


def test_what_the_server_reports_stands_beside_the_stages():
    session = paper_inside_a_server()
    session.tables["responses"] = partial_rows(
        "responses", 300, request=range(300), step=4, prompt_tokens=2, cached_tokens=1
    )
    figures = headline_figures(session)
    assert (figures["cached_share"], figures["sampling_p99_ms"]) == ("50.0%", "4.00 ms")


def test_a_minimum_length_whose_work_was_not_seen_is_not_counted_as_idle():
    session = paper_inside_a_server()
    spec = session.info.spec.model_copy(update={"min_tokens": 3})
    assert suppressed(replace(session, info=session.info.model_copy(update={"spec": spec}))) is None
