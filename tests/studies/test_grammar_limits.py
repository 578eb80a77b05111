"""Every search and check of a grammar ends at its limits, and says so."""

import itertools
import json
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest

import tiny
from decodescope.errors import DecodescopeError, GrammarError, StoppedError
from decodescope.spec.groups.grammar import Grammar
from decodescope.studies.grammar_bench.contract import GrammarBenchSpec, ResourceLimits, SampleText
from decodescope.studies.grammar_bench.wording import describe_optimised, engine_remarks
from decodescope.worker.studies.grammar_bench import analyses, blame, budget, race, scaling
from decodescope.worker.studies.grammar_bench.analyst import Analyst
from decodescope.worker.studies.grammar_bench.bench import bench_engines
from decodescope.worker.studies.grammar_bench.optimising import optimise
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox, Trial
from decodescope.worker.studies.grammar_bench.trial import Fed, Task
from decodescope.worker.tokenization.vocabulary import Vocabulary
from in_process import LocalJob

VOCABULARY = Vocabulary.of(tiny.make_tokenizer(), (tiny.EOS,))
AMBIGUOUS = 'root ::= root root | "a"'
ENDLESS = (analyses.allowed_beginnings, AMBIGUOUS, ["a", "b", "a" * 100_000, "a"])
LIMIT = 600


def spec_of(grammar_format, text, sample=None, **settings):
    samples = [SampleText(name="a.txt", text=sample)] if sample else []
    grammar = Grammar(format=grammar_format, text=text)
    settings = {"engines": ["llguidance"]} | settings
    return GrammarBenchSpec(grammar=grammar, tokenizer="tiny", samples=samples, **settings)


def benched(spec):
    return bench_engines(spec, lambda: VOCABULARY, LocalJob())


@pytest.fixture
def slow_engine(monkeypatch):
    """An engine on a simulated clock. A trial's seconds are a function of the grammar's text."""
    clock = SimpleNamespace(now=0.0)
    for module in (blame, budget, race):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def install(seconds_of):
        def run(sandbox, task, seconds=LIMIT):
            needed, allowed = seconds_of(task.grammar.text), min(seconds, LIMIT)
            clock.now += min(needed, allowed)
            if needed > allowed:
                return Trial("timeout", "Cut off.", 1, unfinished_us=[1000], cut_off_us=9000)
            counts = [len(tokens) + 1 for tokens in task.sequences]
            fed = [Fed(None, np.full(n, needed * 1e4), np.ones((n, 1))) for n in counts]
            return Trial(compile_ms=needed * 1000, fed=fed)

        monkeypatch.setattr(Sandbox, "run", run)
        return clock

    return install


@pytest.mark.parametrize(
    ("seconds", "memory_bytes", "limit"),
    [(2, 10**10, "the time limit"), (LIMIT, 3_000_000, "the memory limit")],
)
def test_an_analysis_that_is_cut_off_keeps_what_it_had_found(seconds, memory_bytes, limit):
    with Analyst(memory_bytes, Event()) as analyst:
        found = analyst.collect(seconds, *ENDLESS)
        assert (found.items, found.cut_off_by) == ([True, False], limit)
        again = analyst.collect(LIMIT, analyses.allowed_beginnings, AMBIGUOUS, ["aa"])
        assert (again.items, again.cut_off_by) == ([True], "")


def test_an_analysis_can_fail_and_be_stopped():
    stop = Event()
    with Analyst(10**10, stop) as analyst:
        with pytest.raises(GrammarError, match="missing"):
            analyst.collect(LIMIT, analyses.random_texts, "root ::= missing", range(1))
        stop.set()
        with pytest.raises(StoppedError):
            analyst.collect(LIMIT, *ENDLESS)


def test_a_text_that_is_too_ambiguous_to_share_out_keeps_its_timings(slow_engine):
    slow_engine(lambda text: 0.001)
    bench = benched(spec_of("gbnf", AMBIGUOUS, b"a" * 5000, limits=ResourceLimits(seconds=1)))
    assert bench.engines["llguidance"].mask_mean_us and not bench.engines["llguidance"].rules
    assert any("no mask time by rule" in remark for remark in engine_remarks(bench))


def test_a_schema_that_jsonschema_cannot_finish_leaves_the_text_unjudged(slow_engine):
    slow_engine(lambda text: 0.001)
    levels = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    schema = json.dumps({"$ref": "#/$defs/0", "$defs": levels | {"40": {"type": "integer"}}})
    bench = benched(spec_of("json", schema, b"1", limits=ResourceLimits(seconds=1)))
    assert bench.texts[0].valid is None and "jsonschema was cut off" in bench.notes[0]


def test_slow_rewrites_share_one_limit_and_leave_time_for_the_last(slow_engine):
    text = 'root ::= (word "-"?)* "."\nword ::= "ab" | "ac" | "a"? "a"? "d"'
    # Only the automaton has neither a repetition nor the rule's name in the root.
    clock = slow_engine(lambda own: 1 if own.startswith('root ::= "') and "*" not in own else 1e9)
    spec = spec_of("gbnf", text, optimize=True, limits=ResourceLimits(seconds=LIMIT))
    result = optimise(spec, VOCABULARY, LocalJob())
    assert [rewrite.kind for rewrite in result.rewrites] == ["deterministic"]
    assert clock.now <= 2 * LIMIT
    assert "cut these rewrites short: `optional_chain`" in describe_optimised(result)[-1]


def test_a_grammar_with_no_walk_within_the_limits_asks_for_a_text():
    spec = spec_of("gbnf", AMBIGUOUS, optimize=True, limits=ResourceLimits(memory_bytes=1))
    wide = "root ::= " + " | ".join(f'"{number}"' for number in range(50_000))
    spec = spec.model_copy(update={"grammar": Grammar(format="gbnf", text=wide)})
    with pytest.raises(DecodescopeError, match="Give a text"):
        optimise(spec, VOCABULARY, LocalJob())


def test_blame_stays_within_one_limit_and_still_names_a_clear_culprit(slow_engine):
    clock = slow_engine(lambda text: 0.8 * LIMIT if "[ab]" in text else 1)
    schema = json.dumps({"type": "string", "pattern": "^[ab]+$", "maxLength": 9})
    spec = spec_of("json", schema, b'"a"', blame=True, limits=ResourceLimits(seconds=LIMIT))
    found = benched(spec).engines["llguidance"].blame
    assert {culprit.keyword for culprit in found.culprits} == {"pattern"}
    assert (found.tried, found.keywords) == (1, 2) and clock.now <= 1.8 * LIMIT


def test_scaling_stays_within_one_limit(slow_engine):
    clock = slow_engine(lambda text: 1.5)
    spec = spec_of("regex", "a+", b"a", scaling=True, limits=ResourceLimits(seconds=4))
    curves = benched(spec).engines["llguidance"].scaling
    assert [point.status for point in curves["grammar"].points] == ["ok", "timeout"]
    assert clock.now <= 1.5 + 4


def test_scaling_takes_structural_tags():
    like = Grammar(format="regex", text="a").model_copy(update={"format": "structural_tag"})
    with Sandbox("llguidance", VOCABULARY, ResourceLimits(), Event()) as sandbox:
        curve = scaling.over_grammar(sandbox, like, VOCABULARY, budget.Budget(LIMIT))
    assert curve.points[0].status == "ok"


def test_an_engine_that_crashes_on_every_trial_uses_up_its_budget(slow_engine):
    clock = slow_engine(lambda text: 0)

    def crash(task, seconds):
        clock.now += 5
        return Trial("crashed", start_seconds=5)

    limited, sandbox = budget.Budget(10), SimpleNamespace(name="engine", run=crash)
    trials = (limited.run(sandbox, Task(None)) for _ in range(100))
    assert len(list(itertools.takewhile(lambda trial: trial.status == "crashed", trials))) == 10


def test_no_more_masks_are_kept_than_the_memory_limit_holds():
    pieces = [b"</s>", *(b"x%d" % n for n in range(200_000)), *(bytes([n]) for n in range(256))]
    vocabulary = Vocabulary(pieces, frozenset([0]), (0,))
    limits = ResourceLimits(memory_bytes=100_000_000)
    spec = spec_of("regex", "a*", b"a" * 3000, engines=["llguidance", "outlines"], limits=limits)
    bench = bench_engines(spec, lambda: vocabulary, LocalJob())
    assert [result.accepted for result in bench.engines.values()] == [[True], [True]]
    assert "only the first 998 tokens" in bench.notes[0]
