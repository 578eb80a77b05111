"""Runs a comparison from its spec to its result."""

import gc
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from threading import Event

from decodescope.errors import GrammarError
from decodescope.grammar.engines import GRAMMAR_ENGINES, why_engine_missing, why_unusable
from decodescope.grammar.syntax import check_syntax
from decodescope.spec.groups.grammar import Grammar
from decodescope.studies.grammar_bench.contract import (
    EngineResult,
    GrammarBenchResult,
    GrammarBenchSpec,
)
from decodescope.worker.job import EngineJob
from decodescope.worker.studies.grammar_bench import scaling
from decodescope.worker.studies.grammar_bench.analyst import ANALYSIS_SHARE, Analyst
from decodescope.worker.studies.grammar_bench.blame import QUICK_LOOK, blame, why_refused
from decodescope.worker.studies.grammar_bench.budget import Budget
from decodescope.worker.studies.grammar_bench.figures import (
    bench_result,
    disagreements,
    engine_result,
    find_active_rules,
    notes_on_rules,
)
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox, SpareProcesses, Trial
from decodescope.worker.studies.grammar_bench.sequences import (
    TokenSequence,
    encoded,
    replay_task,
    sequences,
)
from decodescope.worker.studies.grammar_bench.trial import Task
from decodescope.worker.tokenization.vocabulary import Vocabulary

# The share of the memory limit for the masks that are kept, to compare the engines by.
_KEPT_MASKS_SHARE = 0.5


def bench_engines(
    spec: GrammarBenchSpec, load_vocabulary: Callable[[], Vocabulary], job: EngineJob
) -> GrammarBenchResult:
    grammar, names = spec.grammar, list(dict.fromkeys(spec.engines or GRAMMAR_ENGINES))
    reasons = {name: _syntax_error(grammar) or why_unusable(name, grammar.format) for name in names}
    trials = {name: Trial("refused", reason) for name, reason in reasons.items() if reason}
    usable = [name for name in names if name not in trials]
    with ExitStack() as stack:
        # The first engine needs another process for its walks.
        walker = [] if spec.samples else usable[:1]
        spares = stack.enter_context(closing(SpareProcesses([*usable, *walker])))
        vocabulary = _uncollected(load_vocabulary)
        spares.wait_until_idle(job.stop)
        open_sandbox = {
            name: partial(Sandbox, name, limits=spec.limits, stop=job.stop, spares=spares)
            for name in names
        }
        sandboxes = {name: stack.enter_context(open_sandbox[name](vocabulary)) for name in usable}
        job.progress("Preparing the tokens")
        fed = sequences(spec, vocabulary, list(sandboxes.values()))
        tokens = tuple(sequence.tokens for sequence in fed)
        most_masks = _most_masks(spec, fed, vocabulary, len(usable))
        task = Task(grammar, tokens, keep_masks=True, time_states=True, most_masks=most_masks)
        extras: dict[str, dict[str, object]] = {
            name: {"installed": not why_engine_missing(name)} for name in names
        }
        for done, (name, sandbox) in enumerate(sandboxes.items()):
            job.progress(f"Timing {name}", done / len(sandboxes))
            with sandbox:
                # A process that has walked would reuse that memory, and seem to need none.
                sandbox.close()
                trials[name] = sandbox.run(task)
                if trials[name].status != "refused":
                    extras[name] = _experiments(
                        spec, sandbox, open_sandbox[name], task, trials[name], vocabulary, job
                    )
                elif spec.blame:
                    blamed = blame(sandbox, task, trials[name], spec.limits.seconds, job.progress)
                    extras[name] = {"blame": blamed}
    notes = []
    if len(usable) > 1 and most_masks <= max(map(len, tokens)):
        notes.append(
            f"The memory limit let the engines' masks be compared at only the first {most_masks:,} "
            "tokens of each text."
        )
    job.progress("Checking the texts")
    with Analyst(spec.limits.memory_bytes, job.stop) as analyst:
        # An engine that refused the grammar computed no masks.
        compiled = [trial for trial in trials.values() if trial.compile_ms is not None]
        seconds = spec.limits.seconds * ANALYSIS_SHARE
        active = find_active_rules(analyst, seconds, grammar, compiled, fed, vocabulary)
        results = {
            name: engine_result(trials[name], fed, spec, vocabulary, active).model_copy(
                update=extras[name]
            )
            for name in names
        }
        notes += notes_on_rules(active)
        bench = bench_result(spec, vocabulary, fed, _with_advice(results), analyst, notes)
    disputed = disagreements({name: trials[name] for name in names}, fed, vocabulary)
    return bench.model_copy(update={"disagreements": disputed})


def _uncollected(load_vocabulary: Callable[[], Vocabulary]) -> Vocabulary:
    """Its imports make no garbage, and looking through their objects is slow."""
    gc.disable()
    try:
        return load_vocabulary()
    finally:
        gc.enable()


def _most_masks(
    spec: GrammarBenchSpec, fed: list[TokenSequence], vocabulary: Vocabulary, engine_count: int
) -> int:
    """How many masks of each text every engine can keep."""
    mask_bytes = 4 * vocabulary.mask_words
    room = int(_KEPT_MASKS_SHARE * spec.limits.memory_bytes / mask_bytes / max(engine_count, 1))
    needed = sum(len(sequence.tokens) + 1 for sequence in fed)
    return needed if needed <= room else max(1, room // len(fed))


def _with_advice(results: dict[str, EngineResult]) -> dict[str, EngineResult]:
    """An engine that failed names those that did not."""
    accepting = [name for name, result in results.items() if result.status == "ok"]
    return results | {
        name: result.model_copy(update={"message": f"{result.message} {_accepted_by(accepting)}"})
        for name, result in results.items()
        if accepting and name not in accepting
    }


def who_else_accepts(grammar: Grammar, vocabulary: Vocabulary, stop: Event) -> str:
    """For a run whose engine has refused the grammar."""
    accepting = []
    for name in GRAMMAR_ENGINES:
        if name != grammar.chosen_engine and not why_unusable(name, grammar.format):
            with Sandbox(name, vocabulary, QUICK_LOOK, stop) as sandbox:
                if sandbox.run(Task(grammar)).status == "ok":
                    accepting.append(name)
    none = f"No other installed engine compiles it within {QUICK_LOOK.seconds:g} s, so fix it."
    answer = _accepted_by(accepting) if accepting else none
    return f"{why_refused(grammar, vocabulary, stop)} {answer}".strip()


def _accepted_by(names: list[str]) -> str:
    return f"Engines that accept it: {', '.join(names)}."


def _syntax_error(grammar: Grammar) -> str | None:
    try:
        check_syntax(grammar.format, grammar.text)
    except GrammarError as error:
        return str(error)
    return None


def _experiments(
    spec: GrammarBenchSpec,
    sandbox: Sandbox,
    open_sandbox: Callable[[Vocabulary], Sandbox],
    task: Task,
    trial: Trial,
    vocabulary: Vocabulary,
    job: EngineJob,
) -> dict[str, object]:
    results: dict[str, object] = {}
    if spec.blame:
        blamed = task
        if run := spec.run_on(sandbox.name):
            blamed = replay_task(spec.grammar, run, encoded(run.samples, vocabulary), vocabulary)
            trial = sandbox.run(blamed)
        results["blame"] = blame(sandbox, blamed, trial, spec.limits.seconds, job.progress)
    if spec.scaling:
        job.progress(f"Timing {sandbox.name} at other sizes")
        text = b"".join(vocabulary.pieces[token] for token in task.sequences[0])
        half = spec.limits.seconds / 2
        results["scaling"] = {
            "grammar": scaling.over_grammar(sandbox, spec.grammar, vocabulary, Budget(half)),
            "vocabulary": scaling.over_vocabulary(
                open_sandbox, spec.grammar, text, vocabulary, Budget(half)
            ),
        }
    return results
