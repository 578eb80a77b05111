"""Runs a comparison from its spec to its result."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from threading import Event

from decodescope.errors import GrammarError
from decodescope.grammar.engines import GRAMMAR_ENGINES, why_engine_missing, why_unusable
from decodescope.grammar.syntax import check_syntax
from decodescope.spec.groups.grammar import Grammar
from decodescope.studies.grammar_bench.result import GrammarBenchResult
from decodescope.studies.grammar_bench.spec import GrammarBenchSpec
from decodescope.worker.job import Job
from decodescope.worker.studies.grammar_bench import scaling
from decodescope.worker.studies.grammar_bench.blame import blame
from decodescope.worker.studies.grammar_bench.disagreements import disagreements
from decodescope.worker.studies.grammar_bench.figures import bench_result, engine_result
from decodescope.worker.studies.grammar_bench.refusal import QUICK_LOOK, why_refused
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox, SpareProcesses, Trial
from decodescope.worker.studies.grammar_bench.sequences import sequences
from decodescope.worker.studies.grammar_bench.trial import Task
from decodescope.worker.tokenization.vocabulary import Vocabulary


def bench_engines(
    spec: GrammarBenchSpec, load_vocabulary: Callable[[], Vocabulary], job: Job
) -> GrammarBenchResult:
    grammar, names = spec.grammar, list(dict.fromkeys(spec.engines or GRAMMAR_ENGINES))
    reasons = {name: _syntax_error(grammar) or why_unusable(name, grammar.format) for name in names}
    trials = {name: Trial("refused", reason) for name, reason in reasons.items() if reason}
    usable = [name for name in names if name not in trials]
    with ExitStack() as stack:
        # The first engine needs another process for its walks.
        walker = [] if spec.samples else usable[:1]
        spares = stack.enter_context(closing(SpareProcesses([*usable, *walker])))
        vocabulary = load_vocabulary()
        spares.wait_until_idle(job.stop)
        open_sandbox = {
            name: partial(Sandbox, name, limits=spec.limits, stop=job.stop, spares=spares)
            for name in names
        }
        sandboxes = {name: stack.enter_context(open_sandbox[name](vocabulary)) for name in usable}
        job.progress("Preparing the tokens")
        fed = sequences(spec, vocabulary, list(sandboxes.values()))
        task = Task(
            grammar, tuple(sequence.tokens for sequence in fed), keep_masks=True, time_states=True
        )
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
    results = {
        name: engine_result(trials[name], fed, spec, vocabulary).model_copy(update=extras[name])
        for name in names
    }
    if accepting := [name for name in names if results[name].status == "ok"]:
        for name in set(names) - set(accepting):
            message = f"{results[name].message} {_accepted_by(accepting)}"
            results[name] = results[name].model_copy(update={"message": message})
    disputed = disagreements({name: trials[name] for name in names}, fed, vocabulary)
    return bench_result(spec, vocabulary, fed, results).model_copy(
        update={"disagreements": disputed}
    )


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
    job: Job,
) -> dict[str, object]:
    results: dict[str, object] = {}
    if spec.blame:
        results["blame"] = blame(sandbox, task, trial, spec.limits.seconds, job.progress)
    if spec.scaling:
        job.progress(f"Timing {sandbox.name} at other sizes")
        text = b"".join(vocabulary.pieces[token] for token in task.sequences[0])
        results["scaling"] = {
            "grammar": scaling.over_grammar(sandbox, spec.grammar, vocabulary),
            "vocabulary": scaling.over_vocabulary(open_sandbox, spec.grammar, text, vocabulary),
        }
    return results
