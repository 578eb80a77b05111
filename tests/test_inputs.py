import pytest

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH
from decodescope.grammar.formats import read_grammar
from decodescope.spec.run_file import read_run_file
from decodescope.spec.run_spec import make_spec


@pytest.mark.parametrize("content", [b"a+ ", b"a+ \n", b"\xef\xbb\xbfa+ \r\n"])
def test_a_grammar_as_editors_save_it(tmp_path, content):
    (path := tmp_path / "a.REGEX").write_bytes(content)
    assert read_grammar(path) == {"format": "regex", "text": "a+ "}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"a", r"Name it \.json"),
        ("a.json", "{}".encode("utf-16"), "not UTF-8"),
        ("a.gbnf", b"a" * (MAX_TEXT_LENGTH + 1), "over the limit"),
    ],
    ids=["suffix", "encoding", "size"],
)
def test_a_grammar_that_cannot_be_read(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DecodescopeError, match=message):
        read_grammar(tmp_path / name)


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
    assert [it.text for it in make_spec(read_run_file(path)).prompts] == ["Hi", "Hi"]
    levels = (f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(60))
    path.write_text("\n".join(["a0: &a0 Hi", *levels, "prompts: *a60"]))
    with pytest.raises(DecodescopeError, match="over the limit"):
        read_run_file(path)
