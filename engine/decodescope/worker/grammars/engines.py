"""The grammar engines by name. Each is imported only when it is used."""

from importlib import import_module

from decodescope.spec.grammar import Grammar
from decodescope.worker.grammars.protocols import GrammarEngine
from decodescope.worker.tokenization.vocabulary import Vocabulary

# Not the user's grammar, whose first use must meet cold caches. Every engine takes a schema.
WARM_UP_GRAMMAR = Grammar(format="json", text='{"type": "string"}')

_ADAPTERS = {
    "llguidance": "llguidance_engine.LLGuidanceEngine",
    "xgrammar": "xgrammar_engine.XGrammarEngine",
    "outlines": "outlines_engine.OutlinesEngine",
    "llama.cpp": "llama_cpp_engine.LlamaCppEngine",
}


def prepare_engine(name: str, vocabulary: Vocabulary) -> GrammarEngine:
    module, adapter = _ADAPTERS[name].split(".")
    engine: GrammarEngine = getattr(import_module(f"{__package__}.{module}"), adapter)(vocabulary)
    return engine
