"""Checks a run's grammars before any engine compiles them, since engines take some bad ones."""

import json
import re

from decodescope.errors import GrammarError
from decodescope.grammar.engines import why_unusable
from decodescope.grammar.gbnf.rules import Alternatives, Item, Reference, Rules, prune
from decodescope.grammar.structural_tags import parse_structural_tags
from decodescope.grammar.syntax import check_syntax
from decodescope.spec.groups.grammar import Grammar
from decodescope.spec.own_settings import request_grammars
from decodescope.spec.run_spec import RunSpec

_RULE = re.compile(r"^([\w.-]+)(?:\[.*?\])? ::= (.*)$", re.MULTILINE)
_TERMINAL = re.compile(r'"(?:\\.|[^"\\])*+"|\[(?:\\.|[^\]\\])*+\]')
_REQUIRED_NAME = re.compile(r"(?<![\w.-])([A-Za-z_][\w.-]*+)(?!\{0,)")


def check_has_sentences(grammar: Grammar) -> None:
    """Refuses a grammar that nothing matches."""
    if grammar.format == "gbnf":
        return  # Its own parser has seen to this.
    if grammar.format == "structural_tag":
        for tag in parse_structural_tags(grammar.text).tags:
            check_has_sentences(Grammar(format="json", text=json.dumps(tag.schema)))
        return
    # Only rules that refer to each other can go on for ever, and xgrammar is slow to import.
    if grammar.format == "regex" or (grammar.format == "json" and "$ref" not in grammar.text):
        return
    from decodescope.worker.grammars.adapters.xgrammar_engine import translate

    try:
        printed = str(translate(grammar))
    except RuntimeError:
        return  # The engine that is to run it may still take it, or will say what is wrong.
    prune(_skeleton(printed))


def _skeleton(printed: str) -> Rules:
    """Keeps, of xgrammar's printed form, only the rules that each alternative needs."""
    bodies = dict(_RULE.findall(printed))
    rules = {}
    for name, body in bodies.items():
        without_lookahead = _TERMINAL.sub(" ", body).partition("(=")[0]
        alternatives: list[list[Item]] = [
            [Reference(needed) for needed in _REQUIRED_NAME.findall(part) if needed in bodies]
            for part in without_lookahead.split("|")
        ]
        rules[name] = Alternatives(alternatives)
    return rules


def check_engine(grammar: Grammar) -> None:
    if problem := why_unusable(grammar.chosen_engine, grammar.format):
        raise GrammarError(problem)


def check_quickly(grammar: Grammar) -> None:
    """A typing error need not wait for the model's libraries."""
    check_engine(grammar)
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
