"""Runs a comparison from its spec to its result."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from threading import Event

import numpy as np

from decodescope.analysis.statistics import percentiles
from decodescope.errors import GrammarError
from decodescope.formatting import format_token
from decodescope.grammar.engines import GRAMMAR_ENGINES, why_unusable
from decodescope.grammar.schema import allows_any_json
from decodescope.grammar.syntax import check_syntax
from decodescope.spec.grammar import Grammar
from decodescope.studies.grammar_bench.result import EngineResult, FedText, GrammarBenchResult
from decodescope.studies.grammar_bench.spec import GrammarBenchSpec, ResourceLimits
from decodescope.worker.job import Job
from decodescope.worker.studies.grammar_bench import scaling
from decodescope.worker.studies.grammar_bench.blame import blame
from decodescope.worker.studies.grammar_bench.disagreements import disagreements
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox, Trial
from decodescope.worker.studies.grammar_bench.sequences import TokenSequence, sequences
from decodescope.worker.studies.grammar_bench.trial import Task
from decodescope.worker.tokenization.vocabulary import Vocabulary

_MIN_FOR_GROWTH = 30
_QUICK_LOOK = ResourceLimits(seconds=3)


def bench_engines(spec: GrammarBenchSpec, vocabulary: Vocabulary, job: Job) -> GrammarBenchResult:
    grammar, names = spec.grammar, list(dict.fromkeys(spec.engines or GRAMMAR_ENGINES))
    reasons = {name: _syntax_error(grammar) or why_unusable(name, grammar.format) for name in names}
    trials = {name: Trial("refused", reason) for name, reason in reasons.items() if reason}
    with ExitStack() as stack:
        open_sandbox = {
            name: partial(Sandbox, name, limits=spec.limits, stop=job.stop) for name in names
        }
        sandboxes = {
            name: stack.enter_context(open_sandbox[name](vocabulary))
            for name in names
            if name not in trials
        }
        job.progress("Preparing the tokens")
        fed = sequences(spec, vocabulary, list(sandboxes.values()))
        task = Task(
            grammar, tuple(sequence.tokens for sequence in fed), keep_masks=True, time_states=True
        )
        extras: dict[str, dict[str, object]] = {name: {} for name in names}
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
    results = {
        name: _result(trials[name], fed, spec, vocabulary).model_copy(update=extras[name])
        for name in names
    }
    if accepting := [name for name in names if results[name].status == "ok"]:
        for name in set(names) - set(accepting):
            message = f"{results[name].message} {_accepted_by(accepting)}"
            results[name] = results[name].model_copy(update={"message": message})
    return GrammarBenchResult(
        format=grammar.format,
        tokenizer=spec.tokenizer,
        vocab_size=len(vocabulary),
        max_blanks=grammar.max_blanks if grammar.format == "json" else None,
        limits=spec.limits,
        texts=[
            FedText(name=name, tokens=[format_token(vocabulary.pieces[token]) for token in tokens])
            for name, tokens in fed
        ],
        engines=results,
        allows_any_json=allows_any_json(grammar.format, grammar.text),
        disagreements=disagreements({name: trials[name] for name in names}, fed, vocabulary),
    )


def who_else_accepts(grammar: Grammar, vocabulary: Vocabulary, stop: Event) -> str:
    """For a run whose engine has refused the grammar."""
    accepting = []
    for name in GRAMMAR_ENGINES:
        if name != grammar.chosen_engine and not why_unusable(name, grammar.format):
            with Sandbox(name, vocabulary, _QUICK_LOOK, stop) as sandbox:
                if sandbox.run(Task(grammar)).status == "ok":
                    accepting.append(name)
    if not accepting:
        return (
            f"No other installed engine compiles it within {_QUICK_LOOK.seconds:g} s, so mend it."
        )
    return _accepted_by(accepting)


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


def _result(
    trial: Trial, fed: list[TokenSequence], spec: GrammarBenchSpec, vocabulary: Vocabulary
) -> EngineResult:
    status, message, stopped_at = trial.status, trial.message, None
    if status != "ok" and trial.compile_ms is not None:
        stopped_at = len(trial.unfinished_us)
        name, tokens = fed[len(trial.fed)]
        before = format_token(
            b"".join(vocabulary.pieces[token] for token in tokens[:stopped_at][-8:])
        )
        message += f" That was at token {stopped_at:,} of {name}" + (
            f", after `{before}`." if before else "."
        )
    elif status in ("timeout", "crashed"):
        message += " It was still compiling."
    masks = percentiles(np.array(trial.mask_us))
    states = {
        name: percentiles(np.array(trial.states[name]))["p50"]
        for name in ("check", "fork", "rollback")
    }
    unfed = [None] * (len(fed) - len(trial.fed))
    return EngineResult(
        status=status,
        message=message,
        accepted=[*(text.rejected_at is None for text in trial.fed), *unfed]
        if spec.samples
        else [],
        rejected_at=[*(text.rejected_at for text in trial.fed), *unfed],
        stopped_at=stopped_at,
        compile_ms=trial.compile_ms,
        mask_mean_us=masks["mean"],
        mask_p50_us=masks["p50"],
        mask_p99_us=masks["p99"],
        mask_max_us=masks["max"],
        growth=_growth(trial),
        check_us=states["check"],
        fork_us=states["fork"],
        rollback_us=states["rollback"],
        peak_memory_bytes=trial.peak_bytes,
        mask_us=[
            *(text.mask_us.tolist() for text in trial.fed),
            *filter(None, [trial.unfinished_us]),
        ],
    )


def _growth(trial: Trial) -> float | None:
    """The median mask of the longest text's last third, over that of its first."""
    times = max([*(fed.mask_us.tolist() for fed in trial.fed), trial.unfinished_us], key=len)
    if len(times) < _MIN_FOR_GROWTH:
        return None
    third = len(times) // 3
    return float(np.median(times[-third:]) / np.median(times[:third]))
