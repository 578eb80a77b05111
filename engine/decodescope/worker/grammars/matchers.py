"""The compiled grammars of one pass over the requests."""

from collections.abc import Mapping

from decodescope.spec.groups.grammar import Grammar
from decodescope.worker.grammars.protocols import GrammarEngine, Matcher

# A set can have a schema for each of its prompts, and a compiled one can take megabytes.
_MOST_KEPT = 64


class Matchers:
    def __init__(self, engines: Mapping[str, GrammarEngine]) -> None:
        self._engines = engines
        # The one that was used last comes last.
        self._compiled: dict[Grammar, Matcher] = {}

    def __contains__(self, grammar: Grammar) -> bool:
        return grammar in self._compiled

    def compiled(self, grammar: Grammar) -> Matcher:
        """At the start of the grammar, to be forked. Raises RefusalError if it does not compile."""
        matcher = self._compiled.pop(grammar, None)
        self._compiled[grammar] = matcher or self._engines[grammar.chosen_engine].compile(grammar)
        if len(self._compiled) > _MOST_KEPT:
            del self._compiled[next(iter(self._compiled))]
        return self._compiled[grammar]
