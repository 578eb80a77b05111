"""Each finding has a run that triggers it, and the same run in good health."""

from dataclasses import replace

import numpy as np
import pytest

from decodescope.analysis.findings import findings
from decodescope.analysis.summary import summarise
from decodescope.analysis.timing.outliers import outliers
from decodescope.analysis.tokens.search import search
from decodescope.spec.resolving import changed
from paper import EOS, paper_session, paper_set, paper_speculation
from written import written

COUNT = 100
WORDS = [b"%c%c" % (97 + number // 10, 97 + number % 10) for number in range(COUNT - 1)]


def run_of(finish="eos", **stage_ms):
    """Steps of a 20 ms forward pass, under a grammar."""
    stages = {"forward_ms": 20, "sampling_ms": 0.3, "grammar_mask_ms": 0.2} | stage_ms
    ends = sum(np.broadcast_to(it, COUNT) for it in stages.values()).cumsum().tolist()
    session = paper_session([*WORDS, EOS], ends, finish, grammar=True, **stages)
    session.tokens["mask_ms"], session.steps["cached_tokens"] = (
        stages["grammar_mask_ms"],
        range(COUNT),
    )
    return session


def with_settings(session, **changes):
    spec = changed(session.info.spec, changes)
    return replace(session, info=session.info.model_copy(update={"spec": spec}))


def spikes(height):
    return np.where(
        np.isin(range(COUNT), [30, 70]), [height * (1 + it / 100) for it in range(COUNT)], 0.2
    )


def test_a_healthy_run_has_none():
    assert findings(run_of()) == []
    assert findings(run_of(sampling_ms=1.5, grammar_mask_ms=spikes(4), stalled_ms=1)) == []
    assert findings(run_of(forward_ms=np.linspace(20, 30, COUNT))) == []


@pytest.mark.parametrize(
    ("stages", "kind", "evidence", "first_token", "variants"),
    [
        ({"grammar_mask_ms": 4.7}, "slow_grammar", "18.8% of the decode time, 4.70 ms", None, 2),
        ({"sampling_ms": 4.8}, "slow_sampler", "19.2% of the decode time, 4.80 ms", None, 0),
        ({"grammar_mask_ms": spikes(40)}, "slow_masks", "the slowest took 68.0 ms", 70, 2),
        ({"forward_ms": np.arange(COUNT) + 10.0}, "growth", "from 23.0 ms per step", 99, 0),
        ({"stalled_ms": 20.5}, "noise", "stalled for 50.0%", None, 0),
        ({"finish": "length"}, "cut_off", "limit of 100 tokens", 99, 1),
    ],
)
def test_each_names_its_evidence_its_tokens_and_what_to_try(
    stages, kind, evidence, first_token, variants
):
    (finding,) = findings(session := run_of(**stages))
    assert finding.kind == kind and evidence in finding.evidence and finding.advice
    assert finding.tokens and first_token in (None, finding.tokens[0])
    tried = [changed(session.info.spec, it) for it in (finding.variants or {}).values()]
    assert len(tried) == variants and session.info.spec not in tried


@pytest.mark.parametrize(("sure", "kinds"), [(0.9, ["overridden"]), (0.5, [])])
def test_only_a_confident_model_counts_as_overridden(sure, kinds):
    session = run_of()
    session.probes["wanted_id"][7], session.probes["best_logprob"][7] = 0, np.log(sure)
    assert [(it.kind, it.tokens) for it in findings(session)] == [(kind, [7]) for kind in kinds]


def test_speculation_is_a_finding_only_when_it_loses():
    assert findings(paper_speculation([10] * 6)) == []
    (finding,) = findings(paper_speculation([5] * 6))
    assert finding.kind == "speculation_loses" and "0.667×" in finding.evidence


def test_wrong_outputs_rank_above_costs_and_costs_by_their_size():
    session = run_of(sampling_ms=9, grammar_mask_ms=5)
    session.tables["results"]["valid"] = 0
    session.probes["wanted_id"][7], session.probes["best_logprob"][7] = 0, np.log(0.9)
    assert [it.kind for it in findings(session)] == [
        "invalid",
        "slow_sampler",
        "slow_grammar",
        "overridden",
    ]


def test_more_tokens_are_not_advised_for_an_output_that_is_already_wrong():
    session = run_of("length")
    session.tables["results"]["valid"] = 0
    assert [it.kind for it in findings(session)] == ["invalid"]


@pytest.mark.parametrize(
    ("mask_ms", "kind"),
    [(4.7, "slow_grammar"), (spikes(40), "slow_masks"), (np.arange(COUNT) / 20, "growth")],
)
def test_only_gbnf_can_be_optimised_and_llguidance_comes_with_a_warning(mask_ms, kind):
    def finding_under(**grammar):
        session = with_settings(run_of(grammar_mask_ms=mask_ms), grammar=grammar)
        return next(finding for finding in findings(session) if finding.kind == kind)

    gbnf = finding_under(format="gbnf", text='root ::= "a"*', strategy="mask-first")
    assert gbnf.can_optimise and "decodescope grammar FILE --optimize OUT" in gbnf.advice
    assert "llguidance" in gbnf.variants and "llguidance can reject text" in gbnf.advice
    regex = finding_under(format="regex", text="a*", strategy="mask-first")
    assert not regex.can_optimise and "--optimize" not in regex.advice


def test_advice_names_only_the_sampler_stages_that_the_run_has():
    def advised(kind, sampling_ms, **sampling):
        session = with_settings(run_of(sampling_ms=sampling_ms), sampling=sampling)
        finding = next(finding for finding in findings(session) if finding.kind == kind)
        assert ("repetition penalty" in finding.advice) == ("repetition_penalty" in sampling)
        assert "batch" not in finding.advice
        return list(finding.variants or {})

    growing = np.arange(COUNT) / 20
    assert advised("growth", growing) == advised("slow_sampler", 5, top_k=40) == []
    assert advised("growth", growing, repetition_penalty=1.1) == ["no repetition penalty"]
    assert advised("slow_sampler", 5, top_k=40, top_p=0.9) == []
    assert advised("slow_sampler", 5, top_p=0.9) == ["top-k 50"]
    assert advised("slow_sampler", 5, top_k=900, repetition_penalty=1.1) == [
        "top-k 50",
        "no repetition penalty",
    ]
    assert advised("slow_sampler", 5, temperature=0, top_p=0.9) == []


def test_a_range_has_statistics_of_its_own():
    session = run_of(sampling_ms=np.arange(COUNT) / 10)
    part = summarise(session.between(10, 19))
    assert (part.tokens, part.sampling_p50_ms, part.ttft_ms) == (10, 1.5, None)
    assert part.tpot_ms == pytest.approx(21.7) and part.tokens_per_second == pytest.approx(
        1000 / 21.65
    )
    assert summarise(replace(session).between(0, COUNT - 1)) == summarise(session)


def test_outliers_and_search():
    assert outliers(run_of(grammar_mask_ms=spikes(2))).tolist() == [30, 70]
    first, second = [(b"The c", 1), (b"at", 3), (b" ca", 5)], [(b"t \xe2\x82", 2), (b"\xac CAT", 4)]
    session = paper_set([first, second])
    assert (search(session, "cat"), search(session, "€"), search(session, "dog")) == (
        [0, 3],
        [1],
        [],
    )


def test_a_slow_grammars_costliest_rule_is_named():
    grammar = 'root ::= digits ";" word\ndigits ::= [0-9]{10}\nword ::= [a-z]+'
    session = written(list("0123456789;" + "w" * 30), ("gbnf", grammar))
    session.tokens["mask_ms"] = session.steps["grammar_mask_ms"] = [100] * 10 + [1] * 31
    session.steps["total_ms"] += session.steps["grammar_mask_ms"]
    finding = next(one for one in findings(session) if one.kind == "slow_grammar")
    assert "costliest rule is `digits`, at line 2, with 97.0% of the mask time" in finding.evidence
