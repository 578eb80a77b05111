"""The checks of a grammar that need no engine, and so no wait."""

import re
from itertools import accumulate

from decodescope.errors import GrammarError
from decodescope.grammar.formats import GrammarFormat
from decodescope.grammar.gbnf_parser import parse_gbnf
from decodescope.grammar.rules import prune
from decodescope.grammar.schema import parse_schema

MAX_NESTING = 120
# What may hold a bracket that opens nothing: strings, classes of characters, escapes and comments.
_STRING, _CLASS = r'"(?:[^"\\\n]|\\.)*+"', r"\[(?:[^\]\\\n]|\\.)*+\]"
_LITERALS = {
    "json": _STRING,
    "gbnf": rf"{_STRING}|{_CLASS}|#.*",
    "lark": rf"{_STRING}|{_CLASS}|\\.|//.*",
    "regex": rf"{_CLASS}|\\.",
}


def check_syntax(grammar_format: GrammarFormat, text: str) -> None:
    if not (text if grammar_format == "regex" else text.strip()):
        raise GrammarError("The grammar is empty. Write one, or run without a grammar.")
    if _nesting(grammar_format, text) > MAX_NESTING:
        raise GrammarError(
            f"The grammar is nested over the limit of {MAX_NESTING} levels. Flatten it."
        )
    try:
        if grammar_format == "json":
            parse_schema(text)
        elif grammar_format == "gbnf":
            prune(parse_gbnf(text))
    except RecursionError as error:
        raise GrammarError("The grammar is nested too deeply. Flatten it.") from error


def _nesting(grammar_format: GrammarFormat, text: str) -> int:
    """The engines recurse over it, and some would overflow their stack."""
    opening, closing = ("[{", "]}") if grammar_format == "json" else ("(", ")")
    bare = re.sub(_LITERALS[grammar_format], "", text)
    return max(
        accumulate((character in opening) - (character in closing) for character in bare), default=0
    )
