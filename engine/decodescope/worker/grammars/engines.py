"""The grammar engines by name. Each is imported only when it is used."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from importlib import import_module

from decodescope.spec.groups.grammar import Grammar
from decodescope.worker.grammars.delayed import DelayedMatcher, Trigger
from decodescope.worker.grammars.protocols import GrammarEngine, Matcher
from decodescope.worker.grammars.special_tokens import MatcherWithSpecials, named_specials
from decodescope.worker.tokenization.vocabulary import Vocabulary

# Not the user's grammar, whose first use must meet cold caches. Every engine takes a schema.
WARM_UP_GRAMMAR = Grammar(format="json", text='{"type": "string"}')

_ADAPTERS = {
    "llguidance": "llguidance_engine.LLGuidanceEngine",
    "xgrammar": "xgrammar_engine.XGrammarEngine",
    "outlines": "outlines_engine.OutlinesEngine",
    "llama.cpp": "llama_cpp_engine.LlamaCppEngine",
}


class PreparedEngine:
    """An adapter, with what all engines get alike: a later start, and named special tokens."""

    def __init__(self, name: str, vocabulary: Vocabulary) -> None:
        self._plain = _adapter(name, vocabulary)
        self._trigger = lru_cache(4)(partial(Trigger, vocabulary=vocabulary))
        self._specials = lru_cache(64)(partial(named_specials, vocabulary=vocabulary))
        self._with_specials = lru_cache(4)(partial(_adapter, name, vocabulary))

    def set_up(self, grammar: Grammar) -> bool:
        """Prepares the vocabulary, which is no part of a compile. False if it needs nothing."""
        if grammar.after:
            self._trigger(grammar.after)
        if specials := self._specials(grammar):
            self._with_specials(specials)
        # Only llguidance's adapter has anything of its own to prepare.
        own_set_up = getattr(self._plain, "set_up", lambda grammar: False)
        return bool(own_set_up(grammar) or grammar.after or specials)

    def compile(self, grammar: Grammar) -> Matcher:
        matcher: Matcher
        if specials := self._specials(grammar):
            matcher = MatcherWithSpecials(self._with_specials(specials).compile(grammar), specials)
        else:
            matcher = self._plain.compile(grammar)
        if grammar.after:
            return DelayedMatcher.before(matcher, self._trigger(grammar.after))
        return matcher

    def notes(self, grammar: Grammar) -> list[str]:
        return self._plain.notes(grammar)


def adapter_class(name: str) -> Callable[[Vocabulary], GrammarEngine]:
    """This imports the engine's library, which can take seconds."""
    module, adapter = _ADAPTERS[name].split(".")
    imported = import_module(f"{__package__}.adapters.{module}")
    adapter_type: Callable[[Vocabulary], GrammarEngine] = getattr(imported, adapter)
    return adapter_type


def _adapter(
    name: str, vocabulary: Vocabulary, as_text: frozenset[int] = frozenset()
) -> GrammarEngine:
    if as_text:
        vocabulary = replace(vocabulary, special_ids=vocabulary.special_ids - as_text)
    return adapter_class(name)(vocabulary)
