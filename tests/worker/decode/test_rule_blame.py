"""Rules are blamed, and gains reported, for the work that the run itself gave its engine."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

import tiny
from decodescope.analysis.findings import findings
from decodescope.analysis.tokens.rule_costs import by_rule
from decodescope.errors import StoppedError
from decodescope.session.records import GrammarCheck
from decodescope.spec.groups.grammar import Grammar
from decodescope.studies.grammar_bench.contract import GrammarBenchSpec
from decodescope.studies.grammar_bench.own_run import as_in_session, own_run
from decodescope.studies.grammar_bench.wording import describe_optimised
from decodescope.worker.decode import rule_blame
from decodescope.worker.decode.rule_blame import blame_rules
from decodescope.worker.grammars.engines import PreparedEngine
from decodescope.worker.studies.grammar_bench import trial
from decodescope.worker.studies.grammar_bench.optimising import optimise
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox, Trial
from decodescope.worker.studies.grammar_bench.trial import Fed
from decodescope.worker.tokenization.vocabulary import Vocabulary
from in_process import LocalJob, run_here
from written import written

VOCABULARY = Vocabulary.of(tiny.make_tokenizer(), (tiny.EOS,))
CHAIN = "part part? part? part?"
GBNF = f'root ::= line "=" [0-9]+\nline ::= {CHAIN}\npart ::= [a-z] [a-z]?\n'
TEXT = "abcdef=0123456789"


def session_of(strategy, misses=(), mask_ms=8.0):
    changes = {"grammar.strategy": strategy, "grammar.engine": "llguidance"}
    session = written(list(TEXT), ("gbnf", GBNF), **changes)
    is_masked = np.ones(len(TEXT), bool)
    if strategy != "mask-first":
        is_masked = np.isin(range(len(TEXT)), misses)
        session.tokens["check"] = np.where(is_masked, GrammarCheck.MISS, GrammarCheck.HIT)
    session.tokens["mask_ms"] = session.steps["grammar_mask_ms"] = is_masked * mask_ms
    session.steps["total_ms"] += session.steps["grammar_mask_ms"]
    return session


@pytest.fixture
def slow_before_the_sign(monkeypatch):
    """An engine whose masks are slow within the letters, for as long as their rule is guilty."""

    def install(is_guilty=lambda text: CHAIN in text):
        def run(sandbox, task, seconds=None):
            fed = []
            for index, tokens in enumerate(task.sequences):
                pieces = [VOCABULARY.pieces[token] for token in tokens] + [b""]
                is_slow = np.array([piece.isalpha() for piece in pieces])
                times = np.where(is_slow & is_guilty(task.grammar.text), 10_000.0, 1000.0)
                weights = task.mask_weights[index] if task.mask_weights else 1
                fed.append(Fed(None, times * weights + 1, np.ones((1, 1))))
            return Trial(compile_ms=1, fed=fed)

        monkeypatch.setattr(Sandbox, "run", run)

    return install


def blamed(session):
    blame_rules(session, VOCABULARY, job := LocalJob())
    for rows in job.batches:
        session = replace(session, tables=session.tables | rows)
    return session, next((one for one in findings(session) if one.kind == "slow_grammar"), None)


def test_the_rule_whose_rewrite_helps_is_named_though_it_was_never_at_work(slow_before_the_sign):
    slow_before_the_sign()
    session, finding = blamed(session_of("mask-first"))
    assert "Rewriting `line` (line 2) saved" in finding.evidence and finding.can_optimise
    assert [(rule.name, bool(rule.saved_share)) for rule in by_rule(session)] == [
        ("line", True),
        ("root", False),
        ("part", False),
    ]


def test_a_rule_that_only_holds_the_guilty_one_is_not_named(slow_before_the_sign):
    # Writing out the rule, or any rule around it, is the only rewrite that helps here.
    slow_before_the_sign(lambda text: "line-2" not in text and "root-2" not in text)
    session, finding = blamed(session_of("mask-first"))
    assert session.tables["rewrites"]["kind"].tolist() == [b"deterministic"]
    assert "Rewriting `line` (line 2)" in finding.evidence


def test_a_rule_is_not_named_for_masks_that_the_run_never_computed(slow_before_the_sign):
    slow_before_the_sign()
    _, finding = blamed(session_of("sample-first", misses=range(8, 16)))
    assert "Rewriting" not in finding.evidence and not finding.can_optimise


def test_nothing_is_timed_for_a_cheap_grammar_and_a_stop_ends_the_search():
    job = LocalJob()
    job.stop.set()
    blame_rules(session_of("mask-first", mask_ms=0.01), VOCABULARY, job)
    with pytest.raises(StoppedError):
        blame_rules(session_of("mask-first"), VOCABULARY, job)
    assert not job.batches


def test_the_optimiser_gives_the_gain_of_the_sessions_own_run(slow_before_the_sign):
    slow_before_the_sign()
    session = session_of("sample-first", misses=(1, 9, 12, 14))
    settings = as_in_session(Grammar(format="gbnf", text=GBNF), session)
    spec = GrammarBenchSpec(tokenizer="tiny", optimize=True, **settings)
    bench = optimise(spec, VOCABULARY, LocalJob())
    assert bench.engines["llguidance"].speedup == pytest.approx(13 / 4, rel=0.01)
    # Sixteen steps of 10 ms, and four masks of 8 ms.
    assert bench.optimised.run_speedup == pytest.approx(192 / (160 + 32 * 4 / 13), rel=0.01)
    gain = describe_optimised(bench)[0]
    assert gain.startswith("The session's run would decode 1.13×") and "sample-first" in gain


def test_a_few_masks_stand_for_many_and_the_slowest_is_among_them():
    session = session_of("mask-first", mask_ms=np.where(np.arange(len(TEXT)) == 15, 9000, 300))
    (sample,) = own_run(session, session.info.spec.grammar).samples
    weights = sample.mask_weights
    assert weights[15] == 1 and len(weights) < 10
    assert sum(weights.values()) == pytest.approx(len(TEXT), rel=0.2)


def test_a_trial_computes_only_the_masks_that_count():
    grammar = Grammar(format="gbnf", text=GBNF)
    matcher = Mock(wraps=PreparedEngine("llguidance", VOCABULARY).compile(grammar))
    tokens = [VOCABULARY.longest_matches(bytes([byte]))[0] for byte in b"ab=1x"]
    task = trial.Task(grammar, (tokens,), mask_weights=([0, 2, 0, 0, 0, 0],))
    fed = trial._feed(matcher, task, 0, VOCABULARY, np.zeros(9), None)
    assert (matcher.fill_mask.call_count, matcher.advance.call_count, fed.rejected_at) == (1, 4, 4)


def test_a_costly_run_ends_with_the_search(monkeypatch, slow_before_the_sign, tiny_spec):
    slow_before_the_sign()
    monkeypatch.setattr(rule_blame, "grammar_cost_findings", lambda session: [True])
    grammar = {"format": "gbnf", "text": GBNF, "engine": "llguidance"}
    session = run_here(tiny_spec(grammar=grammar, max_tokens=10))
    assert session.tables["rewrites"]["rule"].tolist() == [b"line"]
    assert not len(run_here(tiny_spec(grammar=grammar, detail="timing")).tables["rewrites"])
