"""The optimiser on real engines, and its choices on a scripted one."""

import json

import numpy as np
import pytest

import tiny
from decodescope.errors import DecodescopeError
from decodescope.grammar.engines import why_engine_missing
from decodescope.spec.groups.grammar import Grammar
from decodescope.studies.grammar_bench.contract import GrammarBenchSpec, SampleText
from decodescope.studies.grammar_bench.wording import describe_optimised, engine_remarks
from decodescope.worker.studies.grammar_bench import optimising, rewrite_search
from decodescope.worker.studies.grammar_bench.bench import bench_engines
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox, Trial
from decodescope.worker.studies.grammar_bench.trial import Fed
from decodescope.worker.tokenization.vocabulary import Vocabulary
from in_process import LocalJob

VOCABULARY = Vocabulary.of(tiny.make_tokenizer(), (tiny.EOS,))
needs_llama_cpp = pytest.mark.skipif(bool(why_engine_missing("llama.cpp")), reason="no llama.cpp")
TWO_CHOICES = 'root ::= slow " " fine\nslow ::= "ab" | "ac"\nfine ::= "de" | "df"\n'


def optimised(text, engine="xgrammar", **settings):
    grammar = Grammar(format="gbnf", text=text)
    spec = GrammarBenchSpec(
        grammar=grammar, tokenizer="tiny", engines=[engine], optimize=True, **settings
    )
    return optimising.optimise(spec, VOCABULARY, LocalJob())


@pytest.fixture
def script(monkeypatch):
    """An engine whose mask time, and whose one-byte mask, are functions of the grammar's text."""

    def install(mask_us, mask=lambda text: 1):
        def run(sandbox, task, seconds=None):
            text = task.grammar.text
            if not mask_us(text):
                return Trial("timeout", "Cut off.", 1, unfinished_us=[1000], cut_off_us=9000)
            counts = [len(tokens) + 1 for tokens in task.sequences]
            fed = [
                Fed(None, np.full(n, mask_us(text)), np.full((n, 1), mask(text))) for n in counts
            ]
            return Trial(compile_ms=1, fed=fed)

        monkeypatch.setattr(Sandbox, "run", run)

    return install


def test_only_the_rule_whose_rewrite_pays_is_changed(script):
    script(lambda text: 1000 if '"ab" | "ac"' in text else 10)
    result = optimised(TWO_CHOICES)
    assert [(rewrite.kind, rewrite.rules) for rewrite in result.rewrites] == [
        ("common_prefixes", ["slow"])
    ]
    assert result.optimised.after == TWO_CHOICES.replace('"ab" | "ac"', '"a" ("b" | "c")')
    assert result.engines["xgrammar"].speedup == 100
    assert min(result.optimised.masks_compared, result.optimised.characters_compared) > 0


@pytest.mark.parametrize("others_us", [900, 5000])
def test_a_rewrite_that_is_not_clearly_faster_is_not_kept(script, others_us):
    script(lambda text: 1000 if text == TWO_CHOICES else others_us)
    result = optimised(TWO_CHOICES)
    assert (result.rewrites, result.optimised.after) == ([], TWO_CHOICES)
    assert result.engines["xgrammar"].speedup == 1 and "unchanged" in describe_optimised(result)[0]


def test_a_faster_rewrite_with_other_masks_is_not_kept(script):
    script(lambda text: 1000 if text == TWO_CHOICES else 10, lambda text: text == TWO_CHOICES)
    result = optimised(TWO_CHOICES)
    assert (
        result.optimised.after == TWO_CHOICES and "different masks" in describe_optimised(result)[0]
    )


def test_an_unsound_rewrite_is_caught_where_the_engine_sees_nothing(script, monkeypatch):
    script(lambda text: 1000 if text == TWO_CHOICES else 10)
    monkeypatch.setattr(rewrite_search, "patched", lambda text, _: text.replace('"df"', '"dg"'))
    result = optimised(TWO_CHOICES)
    assert result.optimised.after == TWO_CHOICES and "recogniser" in result.optimised.problem


def test_an_original_that_is_cut_off_gives_a_lower_bound(script):
    script(lambda text: None if '"ab" | "ac"' in text else 10)
    result = optimised(TWO_CHOICES)
    assert (result.engines["xgrammar"].speedup, result.optimised.masks_timed) == (10_000 / 20, 2)
    assert "at least 500×" in describe_optimised(result)[0]


@needs_llama_cpp
def test_llama_cpp_itself_reads_a_grammar_that_had_left_recursion(cli, tmp_path, tiny_model):
    (tmp_path / "in.gbnf").write_text('# Sums\nroot ::= root "+" [0-9] | [0-9]\n')
    words = "--engine", "llama.cpp", "--tokenizer", tiny_model, "--optimize", "out.gbnf", "--json"
    data = json.loads(cli("grammar", "in.gbnf", *words).stdout)
    assert data["rewrites"][0]["kind"] == "left_recursion" and data["optimised"]["mask_mean_us"]
    assert (data["engines"]["llama.cpp"]["status"], data["engines"]["llama.cpp"]["speedup"]) == (
        "refused",
        None,
    )
    assert (tmp_path / "out.gbnf").read_text().startswith("# Sums\nroot ::= ")
    assert "already exists" in cli("grammar", "in.gbnf", *words).stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"samples": [SampleText(name="a.txt", text=b"ax")]}, "does not allow a.txt"),
        ({"engine": "outlines"}, "takes only"),
        ({"scaling": True}, "does not go with"),
    ],
)
def test_what_cannot_be_optimised_is_refused(settings, message):
    with pytest.raises(DecodescopeError, match=message):
        optimised(TWO_CHOICES, **settings)


def compared(grammar, text, engines):
    samples = [SampleText(name="a.txt", text=text)]
    spec = GrammarBenchSpec(grammar=grammar, tokenizer="tiny", samples=samples, engines=engines)
    return bench_engines(spec, lambda: VOCABULARY, LocalJob())


def test_an_engines_mask_time_is_shared_out_among_the_rules(script):
    script(lambda text: 10)
    bench = compared(Grammar(format="gbnf", text=TWO_CHOICES), b"ac df", ["xgrammar"])
    shares = {rule.name: rule.share for rule in bench.engines["xgrammar"].rules}
    # No rule is at work on the last of the six masks.
    assert shares == pytest.approx({"slow": 2 / 6, "fine": 2 / 6, "root": 1 / 6})


def test_jsonschema_says_which_engine_is_wrong():
    code = {"type": "string", "pattern": "^[A-Z]+$", "maxLength": 4}
    schema = Grammar(
        format="json", text=json.dumps({"type": "object", "properties": {"code": code}})
    )
    remarks = engine_remarks(compared(schema, b'{"code": "ABCDEFG"}', ["xgrammar", "llguidance"]))
    (verdict,) = (remark for remark in remarks if "jsonschema" in remark)
    assert verdict.startswith("xgrammar is wrong") and "`maxLength` at `/code`" in verdict
