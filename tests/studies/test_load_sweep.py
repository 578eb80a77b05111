"""Load sweeps: their figures on paper, and whole sweeps of a stand-in and of a model."""

import csv
import heapq
import json

import numpy as np
import pytest

import decodescope
from decodescope.analysis.findings import findings
from decodescope.analysis.requests.queueing import overload
from decodescope.errors import DecodescopeError
from decodescope.session.info import Observed, ServerInfo
from decodescope.session.recording import Recording
from decodescope.session.records import partial_rows
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.groups.slo import SLO
from decodescope.spec.prompt_sets.reading import read_prompts
from decodescope.spec.settings import with_values
from decodescope.studies.load_sweep.loads import Loads
from decodescope.studies.load_sweep.points import (
    around_the_limits,
    has_reached_capacity,
    highest_throughput,
    knee_of,
    measure_point,
)
from decodescope.studies.load_sweep.wording import describe_sweep
from decodescope_app.gui.tabs.tools.load_sweep import LoadSweepTab
from paper import paper_session
from shown_results import load_sweep
from stand_in import paced


def queued(
    count,
    slots,
    rate=None,
    concurrency=None,
    seconds=np.inf,
    failing=(),
    lag_ms=0,
    limits=None,
    gaps=None,
):
    """A session of a server with so many slots. A request has a token after 100 ms and 500 ms."""
    due = np.cumsum(gaps or np.random.default_rng(count).exponential(1, count))
    due = (due - due[0]) * 1000 * (count - 1) / (rate or 1) / (due[-1] - due[0])
    free, ends, lives = [0.0] * slots, [0.0] * (concurrency or 0), []
    for request in range(count):
        arrival = heapq.heappop(ends) if concurrency else due[request]
        began = max(arrival, heapq.heappop(free))
        for heap in (free, ends):
            heapq.heappush(heap, began + 500)
        lives.append((arrival, began + 100, began + 500))
    arrivals, firsts, _ = np.array(lives).T
    moments = [
        (time, request, place)
        for request in range(count)
        for place, time in enumerate(lives[request][1:])
    ]
    times, owners, places = np.array(sorted(one for one in moments if one[0] <= 1000 * seconds)).T
    owners, steps, is_first = owners.astype(int), np.arange(len(times)), places == 0
    starts = np.where(is_first, arrivals[owners], firsts[owners])
    sent, ended = np.flatnonzero(arrivals <= 1000 * seconds), owners[~is_first]
    info = paper_session([]).info
    settings = {"prompts": (Prompt(text="a"),) * count, "rate": rate, "concurrency": concurrency}
    facts = {
        "spec": with_values(info.spec, settings | {"limits": limits or SLO()}),
        "observed": Observed(stage_times=False, token_ids=False),
        "server": ServerInfo(kind="openai", title="Paper", url=""),
    }
    reasons = np.where(np.isin(ended, failing), "error", "length")
    tables = {
        "vocabulary": (1, {"end": 0}),
        "requests": (count, {}),
        "sends": (
            len(sent),
            {"request": sent, "arrival_ms": arrivals[sent], "sent_ms": arrivals[sent] + lag_ms},
        ),
        "steps": (
            len(steps),
            {"prefill": is_first, "batch": 1, "start_ms": starts, "total_ms": times - starts},
        ),
        "tokens": (len(steps), {"request": owners, "step": steps, "id": 0, "time_ms": times}),
        "starts": (
            is_first.sum(),
            {"request": owners[is_first], "step": steps[is_first], "arrival_ms": starts[is_first]},
        ),
        "results": (
            len(ended),
            {
                "request": ended,
                "step": steps[~is_first],
                "finish_reason": reasons,
                "token_count": 2,
            },
        ),
    }
    recording = Recording(info.model_copy(update=facts))
    recording.append(
        {name: partial_rows(name, rows, **values) for name, (rows, values) in tables.items()}
    )
    return recording.session


@pytest.mark.parametrize(
    ("concurrency", "rate", "ttft_ms"), [(1, 2, 100), (4, 8, 100), (12, 8, 1100)]
)
def test_a_closed_loop_leaves_out_its_first_wave_and_its_drain(concurrency, rate, ttft_ms):
    point = measure_point(queued(4 * concurrency, slots=4, concurrency=concurrency))
    assert (point.requests_per_second, point.ttft_mean_ms) == pytest.approx((rate, ttft_ms))
    assert (
        point.is_steady and point.tpot_p50_ms == 400 and point.output_tokens_per_second == 2 * rate
    )


def test_eight_offered_and_two_served_is_overloaded_and_six_of_eight_is_not():
    swamped = queued(16, slots=1, rate=8)
    assert "8.00 requests/s were offered and 2.00 were served" in findings(swamped)[0].message
    assert measure_point(swamped).requests_per_second == pytest.approx(2)
    assert not any(overload(queued(count, slots=4, rate=6)) for count in range(8, 200, 7))
    # An idle server that is still filling up has no queue.
    assert not overload(queued(20, slots=99, rate=50))


def test_a_last_burst_on_an_idle_server_is_no_overload():
    assert not overload(queued(12, slots=1, rate=1.5, gaps=[1] * 7 + [0.01] * 5))


def test_requests_that_time_ran_out_on_do_not_flatter():
    point = measure_point(queued(80, slots=1, rate=8, seconds=10, limits=SLO(ttft_ms=9000)))
    assert (
        point.overloaded and point.unfinished == 60 and not point.within_limits and not point.errors
    )
    # Warm-up and drain take 15% each.
    assert point.requests == pytest.approx(0.7 * 80, abs=4) and point.ttft_p50_ms > 3000


def test_waits_that_were_cut_off_under_the_limit_are_no_pass():
    point = measure_point(
        queued(200, slots=1, concurrency=100, seconds=5, limits=SLO(ttft_ms=9000))
    )
    assert point.within_limits is None and point.ttft_p99_ms < 9000 and not point.is_steady


def test_a_plateau_holds_though_a_heavier_load_was_cut_short():
    points = [measure_point(queued(6 * n, slots=2, concurrency=n, seconds=20)) for n in (2, 4, 200)]
    assert has_reached_capacity(points) and not points[-1].is_steady


def test_errors_count_against_goodput_and_the_limits():
    point = measure_point(
        queued(400, slots=9, rate=4, failing=range(0, 400, 4), limits=SLO(ttft_ms=200))
    )
    assert (point.errors, point.within_limits) == (100, False)
    assert point.goodput == pytest.approx(3, rel=0.03)


def test_one_slow_request_among_a_few_is_too_few_to_tell():
    def at(rate, failing):
        session = queued(12, slots=9, rate=rate, failing=failing, limits=SLO(ttft_ms=200))
        return measure_point(session)

    points = [at(1, []), at(2, [6]), at(3, [5, 6, 7])]
    assert [point.within_limits for point in points] == [True, None, False]
    assert around_the_limits(points, True) == (1, 3)
    facts = {"points": points, "max_rate_within_limits": 1, "min_rate_over_limits": 3}
    facts |= {"capacity_rps": None, "knee": None, "limits": SLO(ttft_ms=200)}
    said = describe_sweep(load_sweep().model_copy(update=facts))["Within limits"]
    assert "At 2.00 requests/s there were too few requests to tell" in said
    assert "as high as 3.00" in said and f"rests on {points[0].requests} requests" in said


def test_a_client_that_was_late_says_so():
    late, timely = (queued(20, slots=9, rate=4, lag_ms=lag_ms) for lag_ms in (40, 1))
    assert findings(late)[0].kind == "client_behind" and not measure_point(timely).client_behind


@pytest.mark.parametrize("slots", [1, 3, 20, 150])
def test_a_search_finds_a_known_capacity_within_its_minute(slots):
    points, left, limits = [], [60.0], SLO(ttft_ms=700)
    for load in Loads(points, lambda: left[0]).search(60, True, 1024):
        session = queued(
            load.requests, slots, load.rate, load.concurrency, load.seconds, limits=limits
        )
        left[0] -= session.tokens["time_ms"][-1] / 1000
        points.append(measure_point(session))
    assert has_reached_capacity(points) and highest_throughput(points) == pytest.approx(
        2 * slots, rel=0.1
    )
    assert left[0] >= 0 and 0.2 * slots < around_the_limits(points, True)[0] <= 2 * slots
    assert points[knee_of(points)].requests_per_second > slots


def test_the_command_sweeps_rates_and_saves_each_as_a_session(stand_in, cli, tmp_path):
    server = stand_in(paced(0.1, 0.05), "vllm", slots=1)
    words = [
        "load",
        "--server",
        server.url,
        "--max-tokens",
        3,
        "--input-tokens",
        20,
        "--time-limit",
        6,
    ]
    done = cli(*words, "--rates", "20,1", "--ttft-limit", 5000, "-o", "a.h5", "--json")
    data = json.loads(done.stdout)
    light, heavy = data["points"]
    assert (light["offered_rate"], light["overloaded"], heavy["overloaded"]) == (1, False, True)
    assert data["max_rate_within_limits"] == 1 and 0 < data["capacity_rps"] < 5.1
    texts = [body["messages"][0]["content"].split() for body in server.bodies]
    assert {len(text) for text in texts} == {20} and len({text[0] for text in texts}) == len(texts)
    assert all(body["ignore_eos"] for body in server.bodies)
    kinds = [
        one["kind"] for one in decodescope.report(tmp_path / "a.points" / "point-2.h5")["findings"]
    ]
    assert "overloaded" in kinds and cli(*words, "-o", "a.h5").returncode == 2
    assert cli("compare", "a.h5", "a.h5", "-o", "both.h5").returncode == 0
    assert [cli("export", "both.h5", "-o", f"a.{kind}").returncode for kind in ("png", "csv")] == [
        0,
        0,
    ]
    assert len(list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))) == 4


def test_a_files_own_timestamps_are_replayed(stand_in, tmp_path):
    rows = [
        {"timestamp": time, "input_length": 5, "output_length": 2}
        for time in (1300, 1000, 1100, 99_000)
    ]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with decodescope.Server(stand_in(paced(0, 0), "vllm").url) as server:
        result = decodescope.sweep_load(
            {"prompts": read_prompts(path)}, tmp_path / "a.h5", engine=server, time_limit=9
        )
    requests = decodescope.report(tmp_path / "a.points" / "point-1.h5")["requests"]
    assert [one["arrival_ms"] for one in requests] == pytest.approx([0, 100, 300], abs=1.5)
    assert "3 of its 4 requests" in result.notes[0] and not any(
        "not used" in note for note in result.notes
    )


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("timestamp", ["0", "1500"]),
        ("Timestamp", ["0,5", "2"]),
        ("timestamp_s", ["7", "8.5"]),
        ("timestamp", ["1700000000.0", "1700000001.5"]),
        ("timestamp", ["1700000000000", "1700000001500"]),
        ("TIMESTAMP", ["2023-11-16 18:15:46.0000000", "2023-11-16 18:15:47.5000000"]),
    ],
)
def test_timestamps_in_any_unit(tmp_path, column, cells):
    (path := tmp_path / "a.csv").write_text(
        f"{column};prompt\n" + "".join(f"{cell};Hi\n" for cell in cells)
    )
    assert [prompt.timestamp_ms for prompt in read_prompts(path)] == pytest.approx([0, 1500])


@pytest.mark.parametrize(
    ("cells", "place"),
    [
        (["0", "n/a", "20"], "row 3"),
        (["", "10", "20"], "row 2"),
        (["01/02/2030 10:00"] * 3, "row 2"),
        (["0", "10", "inf"], "row 4"),
        (["45246.76095", "45246.76097", "45246.76101"], "row 2"),
        (["2030-01-02 10:00:00", "2030-01-02 10:00:01", "7"], "row 4"),
    ],
)
def test_a_trace_with_a_bad_timestamp_is_refused(stand_in, tmp_path, cells, place):
    (path := tmp_path / "a.csv").write_text(
        "timestamp,prompt\n" + "".join(f"{cell},Hi\n" for cell in cells)
    )
    with (
        decodescope.Server(stand_in(paced(0, 0), "vllm").url) as server,
        pytest.raises(DecodescopeError, match=rf"\({place}\) has no timestamp.* of its 3"),
    ):
        decodescope.sweep_load({"prompts": read_prompts(path)}, engine=server, time_limit=3)


def test_a_local_model_is_swept_too(engine, tiny_model):
    spec = {"model": tiny_model, "device": "cpu", "max_tokens": 6}
    result = decodescope.sweep_load(
        spec, engine=engine, concurrencies=[1, 4], input_tokens=3, time_limit=3
    )
    assert [(point.concurrency, point.mean_output_tokens) for point in result.points] == [
        (1, 6),
        (4, 6),
    ]
    with pytest.raises(DecodescopeError, match="Keep one"):
        decodescope.sweep_load(spec | {"prompt": "Hi"}, engine=engine, input_tokens=3)


def test_a_point_opens_with_a_click_and_another_sweep_lies_over(window, qtbot, stand_in):
    tab = window.dashboard.tool(LoadSweepTab)
    window.form.model.setText(stand_in(paced(0.05, 0.01), "vllm").url)
    window.form.decoding.set_value("max_tokens", 3)
    tab.mode.setCurrentText("Fixed concurrencies")
    tab.loads.setText("1, 2")
    tab.seconds.setText("2")
    with (
        qtbot.waitSignal(window.live.ended, timeout=60_000),
        qtbot.waitSignal(window.live.advanced, timeout=60_000),
    ):
        tab.start.click()
    (path,) = window.workbench.saved_at.values()
    tab.lay_over(path)
    assert tab.table.topLevelItemCount() == 4 and window.dashboard.tab == "Load"
    mark = tab.plots[0].marks[False][1]
    tab.plots[0].view.clicked.emit(mark.x, mark.y)
    assert window.playhead.session.info.spec.concurrency == 2 and window.dashboard.tab == "Timing"


def closed_point(concurrency, requests, rate):
    changes = {"concurrency": concurrency, "requests": requests, "requests_per_second": rate}
    return load_sweep().points[0].model_copy(update=changes | {"offered_rate": None})


def test_a_few_requests_set_the_capacity_only_as_a_rough_last_resort():
    def capacity(*points):
        changes = {"points": points, "capacity_rps": highest_throughput(points), "knee": None}
        return describe_sweep(load_sweep().model_copy(update=changes))["Capacity"]

    lucky = closed_point(1, 1, 0.8)
    assert capacity(lucky, closed_point(4, 40, 0.6)) == "0.600 requests/s"
    assert "roughly 0.800 requests/s, from only 1 request" in capacity(
        lucky, closed_point(4, 2, 0.6)
    )


def test_a_search_that_runs_out_of_time_says_how_much_it_needs():
    loads = Loads([closed_point(1, 2, 0.5)], lambda: 1)
    list(loads.search(10, has_limits=False, max_concurrency=8))
    assert " ".join(loads.notes).count("Raise") == 1 and "to about 120 s" in loads.notes[-1]
