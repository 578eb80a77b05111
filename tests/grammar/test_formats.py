"""Grammar files as users save them."""

import pytest

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH
from decodescope.grammar.reading import read_grammar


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
