"""The grammar engines by name."""

from collections.abc import Callable

from decodescope.worker.grammars.llguidance_engine import LLGuidanceEngine
from decodescope.worker.grammars.protocols import GrammarEngine
from decodescope.worker.grammars.xgrammar_engine import XGrammarEngine
from decodescope.worker.vocabulary import Vocabulary

ENGINES: dict[str, Callable[[Vocabulary], GrammarEngine]] = {
    "llguidance": LLGuidanceEngine,
    "xgrammar": XGrammarEngine,
}
