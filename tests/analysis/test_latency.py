import csv
import json
import math

import numpy as np
import pytest
from scipy import stats

import tiny
from decodescope.analysis.findings import findings
from decodescope.analysis.report import session_report
from decodescope.analysis.requests.latency import latencies
from decodescope.analysis.requests.outputs import request_reports, suppressed
from decodescope.analysis.requests.slo import audits, check_slo, requests_needed
from decodescope.spec.arrivals import arrival_times
from decodescope.spec.groups.slo import SLO
from decodescope_app.cli.export import export_result
from paper import EOS, paper_session, paper_set, save

PROMPTS = [f"Prompt {'x' * number}" for number in range(12)]
LETTERS = {"format": "regex", "text": "[a-z]{2,12}[0-9]"}


def test_eos_alone_is_left_out_of_the_percentiles():
    data = session_report(paper_session([EOS]))
    assert data["requests"][0]["tpot_ms"] is data["latency"]["tpot"]["p99_ms"] is None
    assert data["latency"]["tpot_left_out"] == 1


def test_short_outputs_are_left_out_and_counted():
    latency = session_report(paper_set([[], [50], [100, 120, 140, 160, 180]]))["latency"]
    assert (latency["tpot"]["count"], latency["tpot"]["mean_ms"]) == (1, 20)
    assert (latency["tpot_left_out"], latency["ttft"]["count"]) == (2, 2)
    assert [output["request"] for output in latency["short_outputs"]] == [0, 1]


def test_tpot_counts_tokens_and_a_gap_counts_rounds():
    latency = session_report(paper_set([[100, 130, 130, 130, 160, 160, 160]]))["latency"]
    assert (latency["tpot"]["mean_ms"], latency["gap"]["mean_ms"]) == (10, 30)


@pytest.mark.parametrize(
    ("count", "over", "verdict"),
    [
        (458, 0, "too few requests"),
        (459, 0, "pass"),
        (459, 1, "too few requests"),
        (662, 1, "pass"),
        (500, 4, "too few requests"),
        (500, 5, "fail"),
        (3, 1, "fail"),
    ],
)
def test_the_verdict_by_mlperfs_rule(count, over, verdict):
    session = paper_set([[900, 901]] * over + [[100, 101]] * (count - over))
    result = check_slo(session, SLO(ttft_ms=500, tpot_ms=2, mlperf_rule=True))
    assert result.verdict == result.checks["ttft_ms"].verdict == verdict
    assert result.goodput == pytest.approx((count - over) / (0.901 if over else 0.101))


def test_a_small_set_passes_by_its_measured_percentile_and_says_how_sure_that_is():
    check = check_slo(paper_set([[100, 101]] * 20), SLO(ttft_ms=500)).checks["ttft_ms"]
    assert (check.verdict, check.confidence) == ("pass", pytest.approx(1 - 0.99**20))
    assert check.most_share_over == pytest.approx(1 - 0.05 ** (1 / 20))
    assert (
        check_slo(paper_set([[100, 101]] * 19 + [[900, 901]]), SLO(ttft_ms=500)).verdict == "fail"
    )


def test_the_probe_is_not_held_against_a_limit():
    session = paper_session([b"a", b"b", EOS], [100, 110, 120], forward_ms=[90, 7, 7], probe_ms=2)
    verdicts = [check_slo(session, SLO(tpot_ms=limit)).verdict for limit in (7.9, 8.1)]
    assert verdicts == ["fail", "pass"]


@pytest.mark.parametrize("over", [0, 1, 7, 300])
def test_the_requests_needed_are_the_fewest_that_give_99_percent(over):
    needed = requests_needed(over)
    assert stats.binom.cdf(over, needed, 0.01) <= 0.01 < stats.binom.cdf(over, needed - 1, 0.01)


def test_a_failed_request_is_over_the_limit_and_a_stopped_run_cannot_pass():
    limits = SLO(ttft_ms=500)
    assert check_slo(paper_set([[], [100, 101]]), limits).verdict == "fail"
    session = paper_set([[100, 101]] * 500 + [[200, 300]])
    assert check_slo(session, limits).verdict == "pass"
    assert check_slo(session.until(2), limits).verdict == "too few requests"


def test_the_three_audits():
    twice = [(EOS, 20), (EOS, 30)]
    session = paper_set([twice, [10, *twice], [10, 20], [10, 20, 40], []])
    results = session.tables["results"]
    results["first_id"][results["request"] == 2] = 0
    results["token_count"][results["request"] == 3] = 2
    assert audits(session) == {"first_token": [2], "eos": [1], "token_count": [3]}


def test_the_limits_set_the_exit_status(cli, tmp_path):
    save(paper_set([[100, 110]] * 459), tmp_path / "a.h5")
    assert cli("report", "a.h5", "--limits", "Llama2-70B").returncode == 0
    failed = cli("report", "a.h5", "--limits", "llama2-70b", "--tpot-limit", 9, "--json")
    limits = json.loads(failed.stdout)["limits"]
    assert (failed.returncode, limits["ttft"]["verdict"], limits["tpot"]["over"]) == (
        1,
        "pass",
        459,
    )


def test_the_figures_agree_with_the_csv_of_tokens(run, tmp_path):
    session = run(prompts=PROMPTS, batch_size=3, rate=300, grammar=LETTERS)
    tables = {}
    for table in ("tokens", "requests"):
        export_result(session, path := tmp_path / f"{table}.csv", table)
        tables[table] = list(csv.DictReader(path.read_text().splitlines()))
    data, tpots = session_report(session), []
    for request, shown in zip(tables["requests"], data["requests"], strict=True):
        times = [
            float(row["time_ms"])
            for row in tables["tokens"]
            if row["request"] == request["request"]
        ]
        parts = [
            float(request[f"{part}_ms"]) for part in ("queue", "compile", "prefill", "first_sample")
        ]
        ttft = times[0] - float(request["arrival_ms"])
        assert min(parts) > -1e-9 and sum(parts) == pytest.approx(ttft)
        assert shown["ttft_ms"] == pytest.approx(ttft)
        assert shown["longest_gap_ms"] == pytest.approx(max(np.diff(times)))
        tpots.append((times[-1] - times[0]) / (len(times) - 1))
    assert data["latency"]["tpot"]["p90_ms"] == pytest.approx(sorted(tpots)[10])
    seconds = float(tables["tokens"][-1]["time_ms"]) / 1000
    read = sum(int(request["prompt_tokens"]) for request in tables["requests"])
    assert data["throughput"]["prompt_tokens_per_second"] == pytest.approx(read / seconds)
    assert all(audit["passed"] for audit in data["audits"].values())


def test_at_a_fixed_concurrency_each_end_brings_an_arrival(run):
    session = run(prompts=PROMPTS, concurrency=3, grammar=LETTERS)
    times = latencies(session)
    ends = np.sort(times.arrival_ms + times.total_ms)
    assert times.arrival_ms == pytest.approx([0, 0, 0, *ends[:-3]])
    assert session.steps["batch"].max() == 3


def test_poisson_arrivals_have_exponential_gaps(tiny_spec):
    times = arrival_times(tiny_spec(rate=50, requests=2000))
    assert times[0] == 0 and stats.kstest(np.diff(times), "expon", args=(0, 20)).pvalue > 0.01


def test_no_request_starts_early_and_idle_time_is_in_no_step(run):
    session = run(prompts=PROMPTS[:4], rate=2, max_tokens=2)
    steps, starts = session.steps, session.tables["starts"]
    assert (steps["start_ms"][starts["step"]] >= starts["arrival_ms"]).all()
    idle = steps["start_ms"][1:] - (steps["start_ms"] + steps["total_ms"])[:-1]
    assert idle.max() > 0 and (steps["prefill"][1:][idle > 1e-6] == 1).all()


def test_the_untimed_pass_finds_each_token_whatever_the_arrivals(run):
    common = {"prompts": PROMPTS, "batch_size": 3, "sampling": {"temperature": 0}}
    lazy = run(grammar=LETTERS | {"strategy": "sample-first"}, rate=100, **common)
    masked = run(grammar=LETTERS, **common)
    for request in range(len(PROMPTS)):
        own, other = (
            np.flatnonzero(session.tokens["request"] == request) for session in (lazy, masked)
        )
        assert lazy.probes["logprob"][own] == pytest.approx(
            masked.probes["logprob"][other], abs=1e-3
        )
        ids = (
            lazy.distribution(own[1])["candidate_id"],
            masked.distribution(other[1])["candidate_id"],
        )
        assert ids[0][0, 0] == ids[1][0, 0]


def test_a_minimum_length_matches_generate_and_tells_what_it_took(run, tmp_path, device):
    a, b = tiny.ids("ab")
    model = tiny.make_chain({a: b})
    model.lm_head.weight.data[a] += 0.1
    folder = tiny.save(tmp_path / "model", model)
    settings = {"model": folder, "prompts": ["z", "a"], "raw": True, "device": device}
    session = run(min_tokens=2, batch_size=2, sampling={"temperature": 0}, **settings)
    for request in request_reports(session):
        assert request.token_ids == tiny.greedy(model, request.prompt_ids, 24, min_new_tokens=2)
    # EOS is the first choice after z and after b, and is one of many after a.
    top, next_best = (math.exp(weight * math.sqrt(288)) for weight in (0.5, 0.1))
    whole, taken = top + next_best + len(tiny.make_tokenizer()) - 2, suppressed(session)
    assert (taken.tokens, taken.likeliest, taken.requests) == (4, 2, [0, 1])
    assert taken.probability_sum == pytest.approx((2 * top + 2) / whole, rel=1e-3)
    assert "suppressed_eos" in [finding.kind for finding in findings(session)]


def test_a_minimum_length_yields_to_a_grammar_that_has_ended(run):
    session = run(min_tokens=9, grammar={"format": "regex", "text": "x"})
    assert request_reports(session)[0].finish_reason == "eos" and suppressed(session).tokens == 0
