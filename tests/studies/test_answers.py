import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from scipy import stats

import decodescope
import tiny
from decodescope.analysis.findings.finding import Finding
from decodescope.export.markdown import as_markdown
from decodescope.presentation.blocks import SideBySide
from decodescope.spec.resolving import changed
from decodescope.studies.answers.outputs import matches_reference
from decodescope.studies.answers.wording import describe_answers, mark_differences
from decodescope.studies.experiment import plans
from decodescope.studies.experiment.trials import run_experiment
from paper import EOS, paper_session, paper_set, save, with_spec
from stand_in import paced


def answering(texts, references, cut_off=(), **settings):
    session = paper_set(
        [[(text.encode(), 10 * n + 1), (EOS, 10 * n + 2)] for n, text in enumerate(texts)]
    )
    results = session.tables["results"]
    results["text_length"] = list(map(len, texts))
    results["finish_reason"][list(cut_off)] = b"length"
    prompts = [{"text": f"Prompt {n}", "reference": text} for n, text in enumerate(references)]
    spec = changed(session.info.spec, {"prompts": prompts} | settings)
    return with_spec(session, spec)


def test_the_shares_of_a_set_have_exact_intervals_and_a_paired_test():
    references = [str(n) for n in range(12)]
    free = answering(["0", "1", "7", *["Well"] * 9], references, cut_off=[10, 11])
    digits = {"grammar": {"format": "regex", "text": "[0-9]+"}}
    held = answering(["9", *references[1:]], references, **digits)
    answers = decodescope.compare(free, held).variants[0].answers
    counts = {
        name: (change.base.count, change.variant.count, change.gained, change.lost)
        for name, change in answers.shares.items()
    }
    assert counts == {
        "valid": (3, 12, 9, 0),
        "cut_off": (2, 0, 0, 2),
        "matches_reference": (2, 11, 10, 1),
    }
    for change in answers.shares.values():
        for share in (change.base, change.variant):
            assert share.interval == pytest.approx(stats.binomtest(share.count, 12).proportion_ci())
        paired = stats.binomtest(change.gained, change.gained + change.lost)
        assert change.p_value == pytest.approx(paired.pvalue)
    assert answers.differing == 11 and answers.outputs[-1].request == 1


def test_a_share_that_nothing_decides_is_absent_and_a_failure_is_in_none():
    first, second = (answering(list(texts), [None] * 3) for texts in ("abc", "abd"))
    second.tables["results"]["finish_reason"][0] = b"error"
    shares = decodescope.compare(first, second).variants[0].answers.shares
    assert list(shares) == ["cut_off"]
    assert (shares["cut_off"].base.total, shares["cut_off"].variant.total) == (3, 2)


def test_a_grammar_that_waits_for_a_text_judges_what_follows_it():
    waiting = {"grammar": {"format": "regex", "text": "[0-9]+", "after": "So:"}}
    free = answering(["Hm. So:12", "So:twelve", "12"], ["12"] * 3)
    held = answering(["So:1", "So:2", "Hm, hm"], [None] * 3, cut_off=[2], **waiting)
    pairs = decodescope.compare(free, held).variants[0].answers.outputs
    verdicts = [(pair.base.valid, pair.variant.valid) for pair in pairs]
    assert verdicts == [(True, True), (False, True), (False, False)]
    assert [pair.base.matches_reference for pair in pairs] == [True, False, False]


def test_greedy_copies_of_a_prompt_count_once(run):
    prompts = {"prompts": ["a", "b", "a", "a"], "max_tokens": 3}
    for temperature, total in ((0, 2), (1, 4)):
        session = run(**prompts, sampling={"temperature": temperature})
        shares = decodescope.compare(session, session).variants[0].answers.shares
        assert shares["cut_off"].base.total == total


@pytest.mark.parametrize(
    ("text", "reference", "matches"),
    [
        (" 42\n", "42", True),
        ('{"b": [1.0], "a": null}', '{"a":null,"b":[1]}', True),
        ("[1]", "[true]", False),
        ("12345678901234567890", "12345678901234567891", False),
        ("It is 42", "42", False),
    ],
)
def test_what_matches_a_reference(text, reference, matches):
    assert matches_reference(text, reference) == matches


def test_the_words_that_differ_are_marked():
    sides = mark_differences("The big red cat sat.", "The small old cat sat down.")
    marked = [[span.text for span in spans if span.is_marked] for spans in sides]
    assert marked == [["big red"], ["small old", " down"]]


@given(st.text("ab \n{é"), st.text("ab \n{é"))
def test_marking_keeps_both_texts_and_leaves_only_what_they_share(before, after):
    sides = mark_differences(before, after)
    assert ["".join(span.text for span in spans) for spans in sides] == [before, after]
    left, right = ("".join(span.text for span in spans if not span.is_marked) for spans in sides)
    assert left == right


def test_outputs_stay_text_in_markdown():
    texts = mark_differences("a|b\n<img src=x> *c*", "a|b\n  [d](http://e) `f`")
    source = as_markdown("", [SideBySide("Outputs", ("A", "B"), texts)])
    page = MarkdownIt("commonmark").enable("table").render(source)
    assert page.count("<td>") == 2 and "<del>" in page and "<ins>" in page
    assert not any(tag in page for tag in ("<img", "<em>", "<a ", "<code>"))


def test_the_terminal_shows_the_outputs_side_by_side(cli, tmp_path):
    for name, word in (("a", b" cat\x1b"), ("b", b" dog")):
        save(paper_session([b"One", word, EOS], forward_ms=1), tmp_path / f"{name}.h5")
    shown = cli("compare", "a.h5", "b.h5").stdout
    assert any("One «cat\\x1b»" in line and "One «dog»" in line for line in shown.splitlines())


def test_a_patch_is_tried_on_every_prompt(run, engine):
    before, after = (json.dumps({"enum": [word]}) for word in ("a much too long word", "ok"))
    prompts = [{"text": f"{n}", "reference": '"ok"'} for n in range(11)]
    session = run(prompts=prompts, max_tokens=8, grammar={"format": "json", "text": before})
    finding = Finding("", "", variants={"short": {"grammar.text": after}}, changes_text=True)
    result = run_experiment(engine, plans.try_finding(session, finding))
    (variant,) = result.variants
    assert result.repeats == 1 and {
        name: (change.base.count, change.variant.count, change.base.total)
        for name, change in variant.answers.shares.items()
    } == {"valid": (0, 11, 11), "cut_off": (11, 0, 11), "matches_reference": (0, 11, 11)}
    recorded = [request["text"] for request in decodescope.report(session)["requests"]]
    assert decodescope.table(result, "outputs")["base_text"].tolist() == recorded
    assert json.loads(variant.grammar_change.after) == json.loads(after)
    assert "can allow other outputs" in decodescope.markdown(result)


def test_the_answers_of_a_server(stand_in, run_on):
    server = stand_in(paced(0, 0.001))
    session = run_on(server.url, prompts=["a", "b"], max_tokens=4)
    with decodescope.Server(server.url) as engine:
        variants = {"longer": {"max_tokens": 8}}
        (variant,) = decodescope.sweep(session, variants, answers=True, engine=engine).variants
    recorded = [request["text"] for request in decodescope.report(session)["requests"]]
    assert [pair.base.text for pair in variant.answers.outputs] == recorded and all(recorded)
    assert variant.answers.outputs[0].variant.text == " word" * 8 and variant.agreement is None
    with pytest.raises(decodescope.DecodescopeError, match="needs a Server"):
        decodescope.sweep(session, variants)


def test_forced_tokens_are_no_answers(run, engine):
    result = decodescope.sweep(run(), {"k": {"sampling.top_k": 5}}, repeats=1, engine=engine)
    assert result.forced and result.variants[0].answers is None
    with pytest.raises(decodescope.DecodescopeError, match="no outputs"):
        decodescope.table(result, "outputs")


def test_an_empty_output_can_be_compared_though_it_has_no_speed(run, engine, window, tmp_path):
    session = run(
        model=tiny.save(tmp_path / "mute", tiny.make_chain({})), sampling={"temperature": 0}
    )
    variants = {"longer": {"min_tokens": 3}, "as mute": {"max_tokens": 5}}
    result = decodescope.sweep(session, variants, answers=True, engine=engine)
    longer, mute = (variant.answers.outputs[0] for variant in result.variants)
    assert longer.base.text == mute.variant.text == "" and longer.variant.text
    assert "The outputs" in decodescope.markdown(result)
    window.dashboard.show_result(result)
    assert window.dashboard.tools["Compare"].answers.texts[1].toPlainText()


def test_a_change_that_leaves_the_answer_wrong_says_so():
    def said(text):
        session = answering([text], ["1"], grammar={"format": "regex", "text": "[0-9]+"})
        session.tables["results"]["valid"] = text.isdigit()
        return describe_answers(decodescope.compare(session, session).variants[0].answers)

    assert said("a")["Answer"].startswith("still ended, not valid") and said("1") == {}
