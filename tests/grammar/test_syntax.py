"""The checks of a grammar that need no engine."""

import pytest

from decodescope.errors import DecodescopeError
from decodescope.grammar.syntax import MAX_NESTING, check_syntax
from decodescope.grammar.validity import validate_output


@pytest.mark.parametrize(
    ("kind", "start", "middle", "end", "deep"),
    [
        ("json", '{"items":', '{"const": "{{["}', "}", ""),
        ("gbnf", "(", '"(" [(]', ")", "root ::= "),
        ("lark", "(", '"("', ")", "start: "),
        ("regex", "(", r"\([(]", ")", ""),
    ],
)
def test_nesting_has_a_limit(kind, start, middle, end, deep):
    def check(levels):
        check_syntax(kind, deep + start * levels + middle + end * levels)

    check(MAX_NESTING - 1)
    with pytest.raises(DecodescopeError, match="limit of 120 levels"):
        check(100_000)


def test_jsonschema_judges_what_an_engine_may_ignore():
    schema = '{"type": "array", "uniqueItems": true}'
    assert validate_output(schema, b"[1, 2]").valid is True
    assert validate_output(schema, b"[1, 1]").valid is False
    assert validate_output(schema, b"[1,").valid is False
