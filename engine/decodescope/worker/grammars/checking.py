"""Checks a run's grammars before any engine compiles them."""

from decodescope.errors import GrammarError
from decodescope.grammar.engines import why_unusable
from decodescope.grammar.syntax import check_syntax
from decodescope.spec.groups.grammar import Grammar
from decodescope.spec.own_settings import request_grammars
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.grammars.sentences import check_has_sentences


def check_quickly(grammar: Grammar) -> None:
    """A typing error need not wait for the model's libraries."""
    if problem := why_unusable(grammar.chosen_engine, grammar.format):
        raise GrammarError(problem)
    check_syntax(grammar.format, grammar.text)


def own_grammar_problems(spec: RunSpec) -> dict[int, str]:
    """By request, for the grammars that prompts bring. Each goes on from the prompt's name."""
    problems: dict[int, str] = {}
    for grammar, requests in request_grammars(spec).items():
        if grammar == spec.grammar:
            continue
        try:
            check_quickly(grammar)
            check_has_sentences(grammar)
        except GrammarError as error:
            problems |= dict.fromkeys(requests, f"has a grammar that cannot be used. {error}")
    return problems
