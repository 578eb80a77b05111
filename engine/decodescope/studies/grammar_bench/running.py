"""Has the engine process time the grammar engines."""

from collections.abc import Callable
from threading import Event

from decodescope.backends.local.engine import Engine
from decodescope.session.info import Progress
from decodescope.studies.grammar_bench.result import GrammarBenchResult
from decodescope.studies.grammar_bench.spec import GrammarBenchSpec


def run_grammar_bench(
    engine: Engine,
    spec: GrammarBenchSpec,
    *,
    stop: Event | None = None,
    on_update: Callable[[Progress], None] = lambda update: None,
) -> GrammarBenchResult | None:
    """None if it was stopped."""
    result = engine.ask("grammar_bench", spec.model_dump_json(), stop=stop, on_update=on_update)
    return GrammarBenchResult.model_validate(result) if result else None
