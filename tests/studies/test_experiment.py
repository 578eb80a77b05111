import csv
import json
from dataclasses import replace
from threading import Event

import numpy as np
import pytest
from scipy import stats

from decodescope.analysis.requests.outputs import request_reports
from decodescope.errors import DecodescopeError
from decodescope.session.records import DTYPES, make_rows
from decodescope.spec.like import with_stack
from decodescope.spec.resolving import changed
from decodescope.spec.trust import Trust
from decodescope.studies.experiment import plans
from decodescope.studies.experiment.basis import conditions_of
from decodescope.studies.experiment.decision import decide
from decodescope.studies.experiment.intervals import from_repeats
from decodescope.studies.experiment.ratios import Measured, compare_sessions, judge_sides
from decodescope.studies.experiment.result import Errors
from decodescope.studies.experiment.sides import token_times
from decodescope.studies.experiment.trials import run_experiment
from decodescope.studies.experiment.wording import describe_differences, describe_variant
from in_process import run_here
from paper import EOS, paper_session, paper_set, save

RANDOM = np.random.default_rng(0)
LETTERS = {"format": "regex", "text": "[d-g]{12}"}


def recorded(pieces=(b"a",) * 40, drift=1, sampling=1):
    stages = {"forward_ms": 20 * drift, "sampling_ms": sampling * drift}
    stages = {
        name: times_ms * RANDOM.lognormal(0, 0.02, len(pieces)) for name, times_ms in stages.items()
    }
    return paper_session(list(pieces), sum(stages.values()).cumsum().tolist(), **stages)


def verdicts(result):
    return {stage: ratio.verdict for stage, ratio in result.variants[0].stages.items()}


def test_the_interval_of_repeats_is_a_paired_t_interval_corrected_for_the_claims():
    base, other = np.array([10, 20, 30, 15.0]), np.array([12, 23, 37, 18.0])
    expected = stats.ttest_rel(np.log(other), np.log(base)).confidence_interval(1 - 0.01 / 5)
    assert from_repeats(base, other, claims=5).interval == pytest.approx(np.exp(expected))


def test_repeats_seldom_claim_a_difference_and_find_ten_percent():
    def judged(effect):
        drift = RANDOM.lognormal(0, 0.3, 30)
        base, other = (drift * RANDOM.lognormal(0, 0.05, 30) for _ in range(2))
        return from_repeats(base, other * effect, claims=4).verdict

    assert sum(judged(1) != "no difference" for _ in range(500)) <= 2
    assert sum(judged(1.1) == "slower" for _ in range(100)) >= 95


def test_a_change_of_speed_within_some_pairs_does_not_hide_an_effect():
    jumps = np.exp(
        RANDOM.choice([-0.6, 0, 0.6], 60, p=[0.12, 0.76, 0.12]) + RANDOM.normal(0, 0.03, 60)
    )
    ratio = from_repeats(np.ones(60), 1.1 * jumps, claims=6)
    assert ratio.ratio == pytest.approx(np.exp(stats.trim_mean(np.log(1.1 * jumps), 0.25)))
    assert ratio.verdict == "slower"


def test_a_sure_effect_under_five_percent_is_no_difference():
    base = RANDOM.lognormal(0, 0.3, 9)
    assert [from_repeats(base, base * factor, 1).verdict for factor in (1.04, 1.06, 0.9)] == [
        "no difference",
        "slower",
        "faster",
    ]


def test_two_single_runs_allow_for_drift_that_their_steps_do_not_show():
    assert set(verdicts(compare_sessions(recorded(), recorded(drift=1.3))).values()) == {
        "inconclusive"
    }
    sessions = recorded(), recorded(drift=2)
    for session, pace_ms in zip(sessions, (1, 2), strict=True):
        session.tables["memory"] = np.zeros(1, DTYPES["memory"])
        session.tables["memory"]["pace_ms"] = pace_ms
        session.tables["prompts"] = make_rows("prompts", pace_ms, id=0)
    assert set(verdicts(compare_sessions(*sessions)).values()) == {"inconclusive"}
    by_stage = verdicts(compare_sessions(recorded(), recorded(sampling=3)))
    assert (by_stage["sampling"], by_stage["forward"]) == ("slower", "inconclusive")


def test_no_difference_must_rule_out_a_fifth_and_else_the_repeats_that_it_takes_are_told():
    def judged(count, effect=1):
        return from_repeats(np.ones(count), effect * RANDOM.lognormal(0, 0.25, count), claims=6)

    few = [judged(8) for _ in range(50)]
    assert sum(ratio.verdict == "inconclusive" for ratio in few) >= 48
    needed = int(np.median([ratio.repeats_needed or 8 for ratio in few]))
    caught = sum(judged(needed, 1.2).verdict == "slower" for _ in range(300))
    assert 200 <= caught < 300 and judged(4 * needed).verdict == "no difference"


def test_a_threshold_catches_a_ttft_that_no_stage_shows(cli, tmp_path):
    for name, ttft in (("a", 161), ("b", 1070)):
        times = (ttft + 20 * np.arange(40)).tolist()
        save(paper_session([b"a"] * 40, times, forward_ms=20), tmp_path / f"{name}.h5")
    ran = cli("compare", "a.h5", "b.h5", "--threshold", 10, "--json")
    ttft, tpot, _, throughput = json.loads(ran.stdout)["metrics"].values()
    assert ran.returncode == 1 and "TTFT is worse" in ran.stderr
    assert (ttft["ratio"], ttft["verdict"], tpot["ratio"]) == (
        pytest.approx(1070 / 161),
        "slower",
        1,
    )
    assert throughput["ratio"] == pytest.approx(941 / 1850)
    assert throughput["tokens_per_second"] == pytest.approx(40 / 1.85)


def test_a_grammar_that_one_side_lacks_is_one_difference():
    sessions = [paper_session([b"a"] * 40, grammar=has_one) for has_one in (True, False)]
    result = compare_sessions(*sessions)
    (variant,) = result.variants
    assert {"grammar.format", "grammar.text"} < variant.differences.keys()
    assert describe_differences(variant) == "grammar regex → none"


def measured(name, means):
    return Measured(
        name, session := recorded(), False, means, [conditions_of(session)] * len(means)
    )


def test_more_throughput_leads_the_verdict_though_each_step_is_slower():
    figures = {"one": {"total": 10, "throughput": 10}, "eight": {"total": 13, "throughput": 1.6}}
    sides = [measured(name, [means] * 4) for name, means in figures.items()]
    result = judge_sides(sides, True, [])
    assert decide(result).sentence.startswith(
        "eight is faster than one: the throughput rises from 100"
    )


def test_a_control_that_differs_from_itself_leaves_no_verdict():
    base, other, again = (
        measured(name, [{"total": ms}] * 4) for name, ms in zip("abc", (9, 5, 7), strict=True)
    )
    assert verdicts(judge_sides([base, other], False, [], other)) == {"total": "faster"}
    assert verdicts(judge_sides([base, other], False, [], again)) == {"total": "inconclusive"}


def test_where_outputs_part_and_what_differs():
    other = paper_session([b"a", b" ", b"c", EOS], grammar=True, forward_ms=1, grammar_mask_ms=1)
    (variant,) = compare_sessions(recorded([b"a", b" ", b"b"]), other).variants
    part, lengths = variant.parting, variant.lengths
    assert (part.token, part.after, part.base_text, part.text) == (2, "a·", "b", "c")
    assert (lengths.base_mean, lengths.mean, lengths.changed) == (3, 4, 1)
    assert variant.differences["grammar.engine"] == ("none", "llguidance")
    assert variant.stages["grammar"].ratio is None and variant.stages["grammar"].ms == 1


def test_compare_on_the_command_line(cli, tmp_path):
    save(recorded(), tmp_path / "a.h5"), save(recorded(sampling=3), tmp_path / "b.h5")
    ran = cli("compare", "a.h5", "b.h5", "--json", "-o", "c.h5")
    sampling = json.loads(ran.stdout)["stages"]["sampling"]
    assert ran.returncode == 0 and sampling["ratio"] == pytest.approx(3, rel=0.05)
    assert sampling["interval"][0] < sampling["ratio"] < sampling["interval"][1]
    assert cli("compare", "a.h5", "b.h5", "--threshold", 50).returncode == 1
    assert cli("compare", "b.h5", "a.h5", "--threshold", 50).returncode == 0
    assert cli("report", "c.h5", "--json").stdout == ran.stdout
    assert [cli("export", "c.h5", "-o", name).returncode for name in ("c.csv", "c.png")] == [0, 0]
    rows = csv.DictReader((tmp_path / "c.csv").read_text().splitlines())
    [in_csv] = [row["ratio"] for row in rows if row["stage"] == "sampling"]
    assert in_csv == f"{sampling['ratio']:.6g}"


def test_a_sweep_forces_the_sessions_tokens_and_takes_turns(run, engine, monkeypatch):
    session = run(prompts=["a", "b"], batch_size=2, grammar=LETTERS)
    options = ["grammar=none", "--grammar-engine=xgrammar", "sampler=transformers", "draft=ngram"]
    plan, trials, real = plans.vary(session, plans.parse_variants(options)), [], engine.run
    monkeypatch.setattr(
        engine, "run", lambda *it, **more: trials.append(real(*it, **more)) or trials[-1]
    )
    result = run_experiment(engine, plan, repeats=2)
    assert (result.repeats, result.forced, [variant.name for variant in result.variants]) == (
        2,
        True,
        options,
    )
    for trial in trials:
        assert [request.token_ids for request in request_reports(trial)] == [
            request.token_ids for request in request_reports(session)
        ]
    planned = [with_stack(spec, None, {}) for spec in plan.specs.values()]
    assert [trial.whole_spec() for trial in trials] == [*planned, *reversed(planned)]
    assert result.variants[0].stages["grammar"].ms is None
    assert result.variants[1].differences == {"grammar.engine": ("llguidance", "xgrammar")}


def test_a_variant_that_cannot_follow_the_text_is_left_out(run, engine):
    variants = {"digits": {"grammar.text": "[0-9]+"}, "lazy": {"grammar.strategy": "sample-first"}}
    result = run_experiment(engine, plans.vary(run(grammar=LETTERS), variants), repeats=1)
    assert [variant.name for variant in result.variants] == [
        "lazy"
    ] and "does not allow token 0" in result.notes[0]


def test_a_stop_keeps_the_whole_repeats(run, engine):
    stop = Event()
    plan = plans.vary(run(), {"greedy": {"sampling.temperature": 0}})
    result = run_experiment(
        engine,
        plan,
        9,
        stop=stop,
        on_update=lambda update: "Repeat 3" in update.text and stop.set(),
    )
    assert result.repeats == 2


def test_draft_lengths_are_checked_against_plain_decoding(run, engine):
    session = run(grammar=LETTERS, speculation={"draft": "ngram", "max_draft_len": 3})
    result = run_experiment(engine, plans.draft_lengths(session), repeats=2)
    assert result.base.name == "no speculation" and "draft length 3" in [
        variant.name for variant in result.variants
    ]
    assert result.base.acceptance_length is None and result.variants[0].acceptance_length >= 1


def test_a_sessions_code_runs_only_if_the_user_names_it(run, tmp_path):
    (path := tmp_path / "mine.py").write_text(
        "def pick(logits, **_):\n    return logits.argmax(-1)"
    )
    session = run(sampling={"sampler": f"{path}:pick"}, trust_remote_code=True)
    with pytest.raises(DecodescopeError, match="which is code"):
        plans.vary(session, {})
    (spec,) = plans.vary(session, {}, trust=Trust((f"{path}:pick",))).specs.values()
    assert not spec.trust_remote_code


def test_a_sweep_names_the_quickest_variant_and_what_it_cannot_tell():
    times = {"base": [10] * 4, "a": [5, 5.1, 5, 5.1], "b": [5.2, 5, 5.2, 5], "c": [6, 15, 7, 14]}
    sides = [measured(name, [{"total": ms} for ms in repeats]) for name, repeats in times.items()]
    clear, unclear = judge_sides(sides[:3], True, []), judge_sides(sides[::3], True, [])
    assert decide(clear).sentence.startswith("a is faster than base")
    assert "Inconclusive" not in describe_variant(clear, clear.variants[0])
    assert (
        "repeats would settle it" in describe_variant(unclear, unclear.variants[0])["Inconclusive"]
    )


def with_settings(session, changes):
    spec = changed(session.info.spec, changes)
    return replace(session, info=session.info.model_copy(update={"spec": spec}))


@pytest.mark.parametrize("option", ["batch-size=4", "concurrency=4"])
def test_a_sweep_fills_the_batch_that_it_names(run, option):
    plan = plans.vary(run(grammar=LETTERS), plans.parse_variants([option]))
    assert plan.forced
    assert [run_here(variant).steps["batch"].max() for variant in plan.specs.values()] == [1, 4]


def test_a_sweep_keeps_the_concurrency_and_tells_of_empty_slots(run):
    session = run(prompts=["a", "b", "c"], batch_size=3, concurrency=1, grammar=LETTERS)
    plan = plans.vary(session, plans.parse_variants(["concurrency=8"]))
    assert [run_here(variant).steps["batch"].max() for variant in plan.specs.values()] == [1, 3]
    assert plan.notes == ["With concurrency=8, the requests filled only 3 of 8 slots."]


@pytest.mark.parametrize("option", ["rate=2", "detail=timing"])
def test_what_a_repeat_cannot_vary_is_refused(option):
    with pytest.raises(DecodescopeError, match="A sweep"):
        plans.vary(recorded(), plans.parse_variants([option]))


def test_no_text_is_forced_on_settings_that_would_not_write_it():
    plain = recorded()
    drafted = with_settings(plain, {"speculation.draft": "ngram"})
    hotter = {"sampling.temperature": 2}
    assert plans.vary(plain, {"": hotter}).forced
    for changes in (hotter, {"speculation.relaxed": True}, {"stop": ["a"]}, {"prefix": "a"}):
        assert not plans.vary(drafted, {"": changes}).forced
    assert not plans.both_again({"A": plain, "B": with_settings(plain, {"max_tokens": 6})}).forced


@pytest.mark.parametrize("strategy", ["mask-first", "sample-first", "truncate-first"])
def test_a_forced_trial_makes_the_drafts_that_the_session_made(run, tiny_model, strategy):
    session = run(
        grammar={"format": "regex", "text": "[d-g]{3}", "strategy": strategy},
        sampling={"temperature": 0},
        max_tokens=30,
        speculation={"draft": tiny_model, "max_draft_len": 8},
    )
    trial = run_here(plans.vary(session, {}).specs["the session"])
    assert trial.tables["rounds"].tolist() == session.tables["rounds"].tolist()
    assert trial.tokens["id"].tolist() == session.tokens["id"].tolist()


def test_requests_that_did_not_end_are_not_short_outputs():
    whole = paper_set([[10, 20, 30], [40, 50, 60], [70, 80]])
    result = compare_sessions(whole, whole.until(5))
    (variant,) = result.variants
    assert variant.parting is None and "2 of 3 requests" in result.notes[0]
    assert (variant.lengths.base_mean, variant.lengths.mean, variant.lengths.changed) == (3, 3, 0)
    early = compare_sessions(whole, whole.until(2))
    assert "Lengths" not in describe_variant(early, early.variants[0])


def test_two_folders_of_one_name_differ_and_stay_private():
    sessions = (with_settings(recorded(), {"model": f"/{name}/final"}) for name in ("one", "two"))
    old, new = compare_sessions(*sessions).variants[0].differences["model"]
    assert old != new and old.startswith("final") and "/" not in old + new


def test_a_rounds_time_is_shared_among_its_own_tokens():
    session = paper_session([b"a"] * 7, [100, 150, 250, 250, 250, 250, 250])
    assert token_times(session, as_a_client=False)["total"].tolist() == [50, 20, 20, 20, 20, 20]


@pytest.mark.parametrize(("failures", "lead"), [(1, "quick is faster"), (5, "More requests")])
def test_a_stray_failure_does_not_overrule_the_times(failures, lead):
    sides = [measured(name, [{"total": ms}] * 4) for name, ms in {"slow": 10, "quick": 1}.items()]
    result = judge_sides(sides, True, [])
    errors = Errors(base=0, variant=failures, base_requests=20, variant_requests=20, first="Oh.")
    variants = [result.variants[0].model_copy(update={"errors": errors})]
    assert decide(result.model_copy(update={"variants": variants})).sentence.startswith(lead)
