"""Each finding has a run that triggers it, and the same run in good health."""

from dataclasses import replace

import numpy as np
import pytest

from decodescope.analysis.findings import findings
from decodescope.analysis.summary import summarise
from decodescope.analysis.timing.outliers import outliers
from decodescope.analysis.tokens.rule_costs import by_rule
from decodescope.analysis.tokens.search import search
from decodescope.session.records import GrammarCheck, make_rows
from decodescope.spec.resolving import changed
from paper import EOS, paper_session, paper_set, paper_speculation
from written import kinds, written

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


@pytest.mark.parametrize(("sure", "expected"), [(0.9, ["overridden"]), (0.5, [])])
def test_only_a_confident_model_counts_as_overridden(sure, expected):
    session = run_of()
    session.probes["wanted_id"][7], session.probes["best_logprob"][7] = 0, np.log(sure)
    assert [(it.kind, it.tokens) for it in findings(session)] == [(kind, [7]) for kind in expected]


def test_speculation_is_a_finding_only_when_it_loses():
    assert findings(paper_speculation([10] * 6)) == []
    (finding,) = findings(paper_speculation([5] * 6))
    assert finding.kind == "speculation_loses" and "1.50× as slow" in finding.evidence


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
def test_the_optimiser_is_advised_only_once_proved_and_llguidance_has_a_warning(mask_ms, kind):
    def finding_after(saved_share):
        grammar = {"format": "gbnf", "text": 'root ::= "a"*', "strategy": "mask-first"}
        session = with_settings(run_of(grammar_mask_ms=mask_ms), grammar=grammar)
        session.tables["rewrites"] = make_rows(
            "rewrites", kind="inlining", rule="root", line=1, saved_share=saved_share
        )
        return next(finding for finding in findings(session) if finding.kind == kind)

    proved = finding_after(0.6)
    assert proved.can_optimise and "Optimise the grammar" in proved.advice
    assert "Rewriting `root` (line 1) saved 60.0%" in proved.evidence
    assert "llguidance" in proved.variants and "llguidance can reject text" in proved.advice
    for unproved in map(finding_after, (0.1, np.nan)):
        assert not unproved.can_optimise and "--optimize" not in unproved.advice
        assert "rule" not in unproved.message and "`root`" not in unproved.message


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


def test_a_rule_is_not_blamed_for_being_at_work_when_the_masks_were_slow():
    grammar = 'root ::= word ";" digits\nword ::= [a-z]+\ndigits ::= [0-9]{10}'
    session = written(list("w" * 30 + ";0123456789"), ("gbnf", grammar))
    session.tokens["mask_ms"] = session.steps["grammar_mask_ms"] = [1] * 31 + [100] * 10
    session.steps["total_ms"] += session.steps["grammar_mask_ms"]
    assert "slow_grammar" in kinds(session)
    assert not any("digits" in finding.message for finding in findings(session))
    assert [rule.name for rule in by_rule(session)] == ["root", "word", "digits"]


def sampling_first(pieces, is_miss, mask_ms):
    session = written(pieces, ("regex", ".*"), **{"grammar.strategy": "sample-first"})
    session.tokens["check"] = np.where(is_miss, GrammarCheck.MISS, GrammarCheck.HIT)
    session.tokens["mask_ms"] = session.steps["grammar_mask_ms"] = np.where(is_miss, mask_ms, 0.02)
    session.steps["total_ms"] += session.steps["grammar_mask_ms"]
    session.steps["cached_tokens"] = range(len(pieces))
    return session


def test_misses_that_gather_on_line_breaks_are_named_and_are_no_growth():
    words = [word.decode() for word in WORDS[:80]]
    session = sampling_first(words + ["\n"] * 20, np.arange(100) >= 80, 4)
    (finding,) = findings(session)
    assert finding.kind == "slow_masks" and "run of line breaks" in finding.evidence
    assert finding.tokens == list(range(81, 100))


def test_under_sample_first_growth_is_still_found_among_the_misses():
    words = [word.decode() for word in WORDS] * 2
    session = sampling_first(words, np.arange(198) % 2 == 0, np.arange(198) / 10)
    assert set(kinds(session)) == {"growth", "slow_grammar"}
    slow = next(finding for finding in findings(session) if finding.kind == "slow_grammar")
    assert "broke the grammar at 99 of 198 tokens" in slow.evidence


@pytest.mark.parametrize(
    ("like", "engine", "variants"),
    [
        ("ollama", "llama.cpp", ["llama-server"]),
        ("ollama", "llguidance", ["llama-server"]),
        ("llama.cpp", "llama.cpp", ["sample-first"]),
        ("vllm", "xgrammar", ["llguidance"]),
        ("sglang", "llguidance", ["xgrammar"]),
    ],
)
def test_a_slow_grammar_gets_only_the_settings_that_its_stack_has(like, engine, variants):
    grammar = {
        "format": "gbnf",
        "text": 'root ::= "a"*',
        "strategy": "mask-first",
        "engine": engine,
    }
    session = with_settings(run_of(grammar_mask_ms=5), grammar=grammar, like=like)
    (finding,) = findings(session)
    assert list(finding.variants) == variants
    for setting in {"llguidance", "xgrammar", "sample-first"} - set(variants):
        assert setting not in finding.advice


def test_no_other_finding_advises_what_the_stack_lacks():
    def finding_under(like):
        schema = {"type": "integer", "multipleOf": 7}
        session = written("12", schema, like=like, **{"grammar.engine": "xgrammar"})
        session.tables["results"]["valid"] = 0
        return next(finding for finding in findings(session) if finding.kind == "invalid")

    assert "llguidance" in finding_under("sglang").variants
    lacking = finding_under("ollama")
    assert list(lacking.variants) == ["no multipleOf"] and "llguidance" not in lacking.advice
    assert lacking.advice.startswith("Take out `multipleOf`")


@pytest.mark.parametrize(("mask_ms", "is_found"), [(5000, True), (50, False)])
def test_a_few_tokens_show_a_slow_grammar_only_if_it_took_seconds(mask_ms, is_found):
    times = [(mask_ms + 10) * step for step in range(1, 5)]
    session = paper_session([b"a"] * 4, times, grammar=True, forward_ms=10, grammar_mask_ms=mask_ms)
    assert any(one.kind == "slow_grammar" for one in findings(session)) == is_found
