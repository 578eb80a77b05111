import gc
import json
import os
import signal
import threading

import numpy as np
import pytest

import tiny
from decodescope.errors import StoppedError
from decodescope.grammar.engines import GRAMMAR_ENGINES, why_engine_missing
from decodescope.results.kinds import write_result
from decodescope.spec.groups.grammar import Grammar
from decodescope.studies.grammar_bench.client import file_sample
from decodescope.studies.grammar_bench.contract import (
    GrammarBenchSpec,
    ResourceLimits,
    SampleText,
    ScalingPoint,
)
from decodescope.studies.grammar_bench.wording import (
    describe_bench,
    engine_remarks,
    format_engine_result,
)
from decodescope.worker.studies.grammar_bench import figures, scaling
from decodescope.worker.studies.grammar_bench.bench import bench_engines
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox, Trial
from decodescope.worker.studies.grammar_bench.trial import Fed, Task
from decodescope.worker.tokenization.vocabulary import Vocabulary
from in_process import LocalJob

VOCABULARY = Vocabulary.of(tiny.make_tokenizer(), (tiny.EOS,))
INSTALLED = [name for name in GRAMMAR_ENGINES if not why_engine_missing(name)]
# Its automaton has 2^22 states, all of which outlines builds.
BLOW_UP = Grammar(format="regex", text="[ab]*a[ab]{21}")


def compared(grammar, *texts, **settings):
    samples = [SampleText(name=f"text {n}", text=text.encode()) for n, text in enumerate(texts)]
    spec = GrammarBenchSpec(grammar=grammar, tokenizer="tiny", samples=samples, **settings)
    return bench_engines(spec, lambda: VOCABULARY, LocalJob())


def test_every_engine_judges_the_same_texts():
    grammar = Grammar(format="json", text='{"type": "array", "items": {"type": "string"}}')
    bench = compared(grammar, '["<s>€", "ok"]', '["a"', '["a",1]', engines=INSTALLED)
    for name, result in bench.engines.items():
        assert (result.status, result.accepted) == ("ok", [True, False, False])
        assert result.rejected_at == [None, 4, 5]
        assert [len(times) for times in result.mask_us] == [len(bench.texts[0].tokens) + 1, 5, 6]
        assert min(result.compile_ms, result.mask_p50_us, result.check_us, result.fork_us) > 0
        assert (result.rollback_us is None) == (name == "llama.cpp")


def test_an_engine_that_is_not_installed_is_not_said_to_refuse(monkeypatch):
    absent = GRAMMAR_ENGINES["outlines"]._replace(module="no_such_module")
    monkeypatch.setitem(GRAMMAR_ENGINES, "outlines", absent)
    bench = compared(Grammar(format="regex", text="a"), "a", engines=["outlines", "llguidance"])
    results = list(bench.engines.values())
    assert [format_engine_result(result)[0] for result in results] == ["not installed", "ok"]
    assert (results[0].status, results[0].installed) == ("refused", False)


def test_a_disagreement_names_its_step_and_tokens():
    grammar = Grammar(format="gbnf", text='root ::= "d" [d-e] "ok"')
    bench = compared(grammar, "deok", engines=["llguidance", "xgrammar"])
    (disagreement,) = bench.disagreements
    (split,) = disagreement.splits
    # Where the text is forced, llguidance allows only the tokenizer's own split of it.
    assert (disagreement.token, disagreement.after) == (2, "de")
    assert (split.allowed_by, split.tokens) == (["xgrammar"], ["o"])


def test_a_walk_is_seeded_and_in_the_grammar():
    grammar = Grammar(format="regex", text="[d-j]{9}")
    first, again, other = (
        compared(grammar, engines=["llguidance"], seed=number) for number in (1, 1, 2)
    )
    assert first.texts == again.texts and first.texts[0].tokens != other.texts[0].tokens
    assert (len(first.texts[0].tokens), first.engines["llguidance"].rejected_at) == (9, [None] * 4)


@pytest.mark.parametrize(
    ("limits", "status", "message"),
    [
        (ResourceLimits(seconds=1), "timeout", "limit of 1 s"),
        (ResourceLimits(memory_bytes=20_000_000), "crashed", "memory limit of 20.0 MB"),
    ],
)
def test_an_engine_past_a_limit_is_a_result_and_the_others_stand(limits, status, message):
    bench = compared(BLOW_UP, "a" * 22, engines=["outlines", "llguidance"], limits=limits).engines
    assert (bench["outlines"].status, bench["outlines"].accepted) == (status, [None])
    assert (
        message in bench["outlines"].message
        and "accept it: llguidance" in bench["outlines"].message
    )
    assert bench["llguidance"].accepted == [True]


def test_a_hang_in_mid_text_is_reported_with_its_token():
    if missing := why_engine_missing("llama.cpp"):
        pytest.skip(missing)
    grammar = Grammar(
        format="gbnf", text='root ::= e\ne ::= "(" e ")" | "(" e "]" | "(" e "}" | "1"'
    )
    (result,) = compared(
        grammar, "(" * 60, engines=["llama.cpp"], limits=ResourceLimits(seconds=1)
    ).engines.values()
    assert result.status == "timeout" and 3 < result.stopped_at == len(result.mask_us[0]) < 60
    assert f"at token {result.stopped_at} of text 0, after `(" in result.message


def test_an_abort_is_a_result_and_stop_ends_a_trial():
    stop = threading.Event()
    with Sandbox("outlines", VOCABULARY, ResourceLimits(), stop) as sandbox:
        quick = Task(Grammar(format="regex", text="a"))
        assert sandbox.run(quick).status == "ok"
        threading.Timer(0.2, os.kill, [sandbox._process.pid, signal.SIGABRT]).start()
        assert sandbox.run(Task(BLOW_UP)).status == "crashed"
        assert sandbox.run(quick).status == "ok"
        stop.set()
        with pytest.raises(StoppedError):
            sandbox.run(Task(BLOW_UP))


SCHEMA = {
    "properties": {
        "pattern": {"type": "string", "maxLength": 5},
        "name": {"type": "string", "pattern": "^[ab]*a[ab]{21}$"},
    },
    "required": ["pattern", "name"],
}


def test_blame_finds_the_keyword_that_hangs_an_engine():
    grammar = Grammar(format="json", text=json.dumps(SCHEMA))
    bench = compared(
        grammar, "{", engines=["outlines"], blame=True, limits=ResourceLimits(seconds=3)
    )
    assert any(
        "`pattern` at `/properties/name` is why" in remark for remark in engine_remarks(bench)
    )


def test_scaling_measures_each_size():
    bench = compared(
        Grammar(format="regex", text="[a-z]+"), "cat", engines=["llguidance"], scaling=True
    )
    curves = bench.engines["llguidance"].scaling
    assert [point.size for point in curves["grammar"].points][:4] == [30, 100, 300, 1000]
    assert all(point.mask_us > 0 < point.fork_us for point in curves["vocabulary"].points)


def test_a_quadratic_shows_as_the_exponent_2():
    points = [
        ScalingPoint(size=n, status="ok", compile_ms=1, mask_us=3 * n, fork_us=n * n / 7)
        for n in (10, 99, 1000)
    ]
    curve = scaling._curve(points)
    assert (curve.mask_exponent, curve.fork_exponent) == pytest.approx((1, 2))


def test_peak_memory_leaves_out_the_masks_that_are_kept():
    pieces = [
        b"</s>",
        *(b"a%d" % number for number in range(60_000)),
        *(bytes([byte]) for byte in range(256)),
    ]
    vocabulary = Vocabulary(pieces, frozenset([0]), (0,))
    with Sandbox("outlines", vocabulary, ResourceLimits(), threading.Event()) as sandbox:
        task = Task(
            Grammar(format="regex", text="a*"), ([pieces.index(b"a")] * 8000,), keep_masks=True
        )
        trial = sandbox.run(task)
    assert trial.peak_bytes < trial.fed[0].masks.nbytes / 4


def test_a_saved_comparison_is_reported_and_exported(cli, tmp_path):
    bench = compared(Grammar(format="regex", text="[a-z]+"), "abc", engines=["llguidance"])
    write_result(bench, tmp_path / "a.h5")
    assert json.loads(cli("report", "a.h5", "--json").stdout) == bench.model_dump(mode="json")
    assert [cli("export", "a.h5", "-o", name).returncode for name in ("a.png", "a.csv")] == [0, 0]
    assert (tmp_path / "a.csv").read_text().splitlines()[1].startswith("llguidance,1,ok")


def test_growth_compares_masks_of_a_like_width():
    is_wide = np.array([False] * 18 + [True, True, True, False] * 12)
    masks = np.zeros((len(is_wide), 1000), np.uint8)
    masks[:, 0], masks[is_wide] = 1, 255
    flat, rising = np.where(is_wide, 46.0, 2.0), np.arange(1, len(is_wide) + 1) ** 2

    def growth(times):
        return figures._growth(Trial(fed=[Fed(None, times, masks)]))

    assert growth(flat) == 1
    assert growth(flat * rising) > 4 and growth(np.where(is_wide, flat * rising, flat)) > 4
    assert figures._growth(Trial(unfinished_us=rising.tolist())) > 20


@pytest.mark.parametrize(
    ("grammar_format", "text", "content"),
    [
        ("json", '{"type": "array"}', b"[1]\n"),
        ("regex", r"[^\n\r]+", b"abc\r\n"),
        ("regex", r"([a-z]+\n)+", b"abc\n"),
    ],
)
def test_a_files_last_line_break_is_fed_only_if_it_belongs(tmp_path, grammar_format, text, content):
    (path := tmp_path / "a.txt").write_bytes(content)
    spec = GrammarBenchSpec(
        grammar=Grammar(format=grammar_format, text=text),
        tokenizer="tiny",
        samples=[file_sample(path), SampleText(name="an output", text=content)],
        engines=["llguidance"],
    )
    bench = bench_engines(spec, lambda: VOCABULARY, LocalJob())
    assert bench.engines["llguidance"].accepted == [True, text.startswith("(")]


def test_an_engine_that_rejects_a_text_is_not_said_to_be_fed_all_of_it():
    grammar = Grammar(format="regex", text="a{3}")
    rejected, unfinished = (
        describe_bench(compared(grammar, text, engines=["llguidance"])) for text in ("a1a", "a")
    )
    assert "the same" not in rejected and "llguidance cover fewer tokens" in rejected
    assert "fed the same" in unfinished and "fewer" not in unfinished


def test_collections_pause_only_while_the_tokenizer_loads():
    def load():
        assert not gc.isenabled()
        raise StoppedError

    grammar = Grammar(format="regex", text="a")
    spec = GrammarBenchSpec(grammar=grammar, tokenizer="tiny", engines=["llguidance"])
    with pytest.raises(StoppedError):
        bench_engines(spec, load, LocalJob())
    assert gc.isenabled()
