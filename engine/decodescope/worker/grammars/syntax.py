"""The checks of a grammar that need no engine, and so no wait."""

from decodescope.errors import GrammarError
from decodescope.spec import Grammar
from decodescope.worker.grammars.gbnf_parser import parse_gbnf
from decodescope.worker.grammars.rules import prune
from decodescope.worker.grammars.schema import parse_schema


def check_syntax(grammar: Grammar) -> None:
    if not (grammar.text if grammar.format == "regex" else grammar.text.strip()):
        raise GrammarError("The grammar is empty. Write one, or run without a grammar.")
    try:
        if grammar.format == "json":
            parse_schema(grammar.text)
        elif grammar.format == "gbnf":
            prune(parse_gbnf(grammar.text))
    except RecursionError as error:
        raise GrammarError("The grammar is nested too deeply. Flatten it.") from error
