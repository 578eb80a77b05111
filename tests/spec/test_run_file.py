import pytest

from decodescope.errors import DecodescopeError
from decodescope.spec.groups.speculation import Speculation
from decodescope.spec.resolving import make_spec
from decodescope.spec.run_file import read_run_file
from decodescope_app.cli.run import spec_from


def test_a_run_file_finds_its_grammar_and_cannot_opt_in_to_code(tmp_path):
    (tmp_path / "a.regex").write_text("a+\n")
    (path := tmp_path / "run.yaml").write_text(
        "prompt: Hi\ntrust_remote_code: true\nsampling: {min_p: 1e-3}\ngrammar: {file: a.regex}"
    )
    spec = make_spec(read_run_file(path))
    assert (spec.grammar.text, spec.sampling.min_p, spec.trust_remote_code) == ("a+", 0.001, False)


@pytest.mark.parametrize("text", ["", "- a", "prompt: [", "prompt: Hi\nsampling: 3"])
def test_a_bad_run_file_is_named(tmp_path, text):
    (path := tmp_path / "run.yaml").write_text(text)
    with pytest.raises(DecodescopeError, match=r"run\.yaml"):
        read_run_file(path)


def test_aliases_are_read_but_cannot_multiply_a_run_file(tmp_path):
    (path := tmp_path / "run.yaml").write_text("prompts: [&a Hi, *a]")
    assert [prompt.text for prompt in make_spec(read_run_file(path)).prompts] == ["Hi", "Hi"]
    levels = (f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(60))
    path.write_text("\n".join(["a0: &a0 Hi", *levels, "prompts: *a60"]))
    with pytest.raises(DecodescopeError, match="over the limit"):
        read_run_file(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "sampling: {temperature: 0}\nprompt: Hi\nsampling: {seed: 3}"),
        ("a.yaml", "prompt: Hi\nspeculation: {sampling: 1, 'sampling': 2}"),
        ("a.json", '{"sampling": {"temperature": 0}, "prompt": "Hi", "sampling": {}}'),
    ],
)
def test_a_repeated_key_is_named(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(DecodescopeError, match="the key sampling is given twice"):
        read_run_file(tmp_path / name)


def test_one_value_stands_for_a_list_and_none_for_no_drafter(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "prompt: Hi\nstop: END\nkeep_logits: 5\nspeculation: {draft: None}"
    )
    spec = make_spec(read_run_file(path))
    assert (spec.stop, spec.keep_logits, spec.speculation) == (("END",), (5,), None)


def test_models_are_looked_for_beside_the_file(tmp_path):
    for name in ("m", "runs", "runs/ngram"):
        (tmp_path / name).mkdir()
    for draft, expected in (("../m", str(tmp_path / "m")), ("ngram", "ngram"), ("a/b", "a/b")):
        (path := tmp_path / "runs/a.yaml").write_text(
            f"prompt: Hi\nmodel: ./../m\nspeculation: {{draft: {draft}}}"
        )
        spec = make_spec(read_run_file(path))
        assert (spec.model, spec.speculation.draft) == (str(tmp_path / "m"), expected)


def test_options_override_a_file_and_take_what_depends_on_them(tmp_path):
    (tmp_path / "set.csv").write_text("left,right\na,b")
    (path := tmp_path / "a.yaml").write_text(
        "prompts: set.csv\nmodel: a/b\nrevision: old\nconcurrency: 2\n"
        "speculation: {draft: ngram, relaxed: true, relaxed_topk: 5}"
    )
    spec = spec_from(path, {"prompt_column": "right", "model": "c/d", "speculation.relaxed": False})
    assert ([prompt.text for prompt in spec.prompts], spec.revision) == (["b"], None)
    assert spec.speculation == Speculation(draft="ngram")
    spec = spec_from(
        path, {"prompt": "Hi", "speculation.draft": "none", "rate": 1, "batch_size": 2}
    )
    assert (spec.prompts, spec.speculation, spec.concurrency, spec.revision) == (
        (),
        None,
        None,
        "old",
    )
