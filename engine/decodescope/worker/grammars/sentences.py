"""Refuses a schema or a Lark grammar that nothing matches. Engines compile some of those."""

import json
import re

from decodescope.grammar.gbnf.rules import Alternatives, Item, Reference, Rules, prune
from decodescope.grammar.structural_tags import parse_structural_tags
from decodescope.spec.groups.grammar import Grammar

_RULE = re.compile(r"^([\w.-]+)(?:\[.*?\])? ::= (.*)$", re.MULTILINE)
_TERMINAL = re.compile(r'"(?:\\.|[^"\\])*+"|\[(?:\\.|[^\]\\])*+\]')
_REQUIRED_NAME = re.compile(r"(?<![\w.-])([A-Za-z_][\w.-]*+)(?!\{0,)")


def check_has_sentences(grammar: Grammar) -> None:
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
    """Of xgrammar's flat printed form, only which rules each alternative cannot do without."""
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
