import json

import numpy as np
import pytest

from decodescope.analysis.findings import findings
from decodescope.analysis.report import session_report
from decodescope.analysis.requests.outputs import request_reports
from decodescope.analysis.statistics import spread
from decodescope.analysis.summary import summarise
from paper import EOS, paper_session


def test_stages_leave_out_the_prefill():
    session = paper_session(
        [b"a", b"b", EOS],
        [100, 110, 130],
        grammar=True,
        forward_ms=[90, 6, 12],
        sampling_ms=[5, 1, 3],
        grammar_mask_ms=[2, 1, 1],
        mask_apply_ms=0.5,
        probe_ms=0.75,
    )
    assert summarise(session)._asdict() == pytest.approx(
        {
            "tokens": 3,
            "tokens_per_second": 2 / 0.030,
            "ttft_ms": 100,
            "tpot_ms": 15,
            "sampling_p50_ms": 3,
            "sampling_p99_ms": 3,
            "grammar_share": 3 / (30 - 1.5),
            "probe_share": 1.5 / 30,
        }
    )
    data = session_report(session)
    assert (data["stages"]["forward"]["mean_ms"], data["prefill"]["forward_ms"]) == (9, 90)
    assert data["stages"]["unaccounted"]["mean_ms"] == pytest.approx((0.75 + 2.75) / 2)


def test_a_share_leaves_out_the_probe_and_the_stalls():
    session = paper_session(
        [b"a"] * 10,
        range(200, 2200, 200),
        grammar=True,
        forward_ms=53,
        grammar_mask_ms=13,
        probe_ms=4,
        stalled_ms=130,
    )
    assert summarise(session).grammar_share == pytest.approx(13 / 66)
    assert "slow_grammar" in [finding.kind for finding in findings(session)]


def test_percentiles_are_measured_values():
    assert spread(np.arange(200.0)[::-1]) == (99.5, 100, 180, 198, 199)


@pytest.mark.parametrize(
    ("times", "tpot"), [([100, 120, 140, 160, 180], 20), ([100, *[130] * 3, *[160] * 3], 10)]
)
def test_tpot_counts_tokens(times, tpot):
    (request,) = request_reports(paper_session([b"a"] * len(times), times))
    assert (request.ttft_ms, request.tpot_ms) == (100, tpot)


def test_eos_alone_has_no_tpot_and_is_flagged():
    data = json.loads(json.dumps(session_report(paper_session([EOS])), allow_nan=False))
    (request,) = data["requests"]
    assert (request["tpot_ms"], request["text"], request["flags"]) == (
        None,
        "",
        ["empty", "no_tpot"],
    )
    assert set(data["stages"]["sampling"].values()) == {None}
    assert data["summary"]["tokens_per_second"] is None
    assert [finding["kind"] for finding in data["findings"]] == ["empty"]


def test_what_was_not_measured_is_absent():
    data = session_report(paper_session([], finish=None))
    assert "grammar_mask" not in data["stages"]
    assert set(data["summary"].values()) == {0, None}
    assert data["requests"][0]["ttft_ms"] is data["requests"][0]["compile_ms"] is None


def test_tokens_are_counted_as_generated():
    (request,) = request_reports(paper_session([b" "] * 9 + [b"\xe2\x82", b"\xac"]))
    assert (len(request.token_ids), request.text) == (11, " " * 9 + "€")


def test_only_a_faulty_run_has_findings():
    assert findings(paper_session([b"a", EOS])) == []
    (finding,) = findings(paper_session([b"a", b"b"], finish="length", grammar=True))
    assert "limit of 2 tokens, though the grammar is complete" in finding.message


def test_an_earlier_moment_knows_nothing_of_later_ones():
    earlier = paper_session([b"a", b"b", b"c", EOS], [100, 110, 500, 900]).until(2)
    (request,) = request_reports(earlier)
    assert (request.text, request.tpot_ms, request.finish_reason) == ("ab", 10, None)
    assert len(earlier.steps) == 2


def test_a_stalled_run_says_so():
    session = paper_session(
        [b"a", EOS], [100, 2100], stalled_ms=[0, 1000], descheduled_ms=[0, 1000]
    )
    assert "stalled for 50.0%" in findings(session)[0].message
    assert session_report(session)["marked_steps"] == {"descheduled": 1, "gc": 0, "compile": 0}
    assert findings(paper_session([b"a", EOS], stalled_ms=0.1)) == []


def test_grammar_cost_is_given_twice():
    session = paper_session([b"a", EOS], grammar=True, grammar_mask_ms=1, grammar_hidden_ms=4)
    cost = session_report(session)["grammar"]
    assert (cost["took"]["mean_ms"], cost["unhidden"]["mean_ms"]) == (5, 1)
