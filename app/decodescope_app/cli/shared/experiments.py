"""What `compare` and `sweep` share."""

from functools import partial
from pathlib import Path

from typer import Exit

from decodescope.backends.backend import Backend
from decodescope.backends.launch.launcher import Launcher
from decodescope.formatting import listed
from decodescope.results.kinds import write_result
from decodescope.session.session import Session
from decodescope.spec.trust import Trust
from decodescope.studies.experiment.plans import Plan
from decodescope.studies.experiment.result import ExperimentResult
from decodescope.studies.experiment.wording import RATIO_LABELS, describe_errors
from decodescope_app.cli.shared.progress import followed
from decodescope_app.cli.shared.terminal import print_result, say


def run_plan(backends: list[Backend], plan: Plan, repeats: int | None) -> ExperimentResult:
    """There is one back end for all the plan's set-ups, or one for each."""
    # scipy is slow to import, and the other commands do not need it.
    from decodescope.studies.experiment.trials import run_experiment

    by_name = dict(zip(plan.specs, backends, strict=False))
    work = partial(run_experiment, backends[0], plan, repeats, own_backends=by_name)
    with backends[0], backends[-1]:
        return followed(work, "Stopped before every configuration had run once.")


def run_with_launches(launcher: Launcher, plan: Plan, repeats: int | None) -> ExperimentResult:
    from decodescope.studies.experiment.trials import run_launched

    work = partial(run_launched, launcher, plan, repeats)
    return followed(work, "Stopped before every configuration had run once.")


def run_fix(backend: Backend, session: Session, trust: Trust) -> ExperimentResult:
    from decodescope.studies.experiment.fixing import fix_grammar

    work = partial(fix_grammar, backend, session, trust)
    with backend:
        return followed(work, "Stopped before a fix was found.")


def is_fixed(result: ExperimentResult) -> bool:
    answers = result.variants[0].answers
    assert answers
    if valid := answers.shares.get("valid"):
        return valid.variant.count == valid.variant.total
    return all(pair.variant.valid is not False for pair in answers.outputs)


def finish_experiment(
    result: ExperimentResult,
    output: Path | None,
    overwrite: bool,
    threshold: float | None,
    as_json: bool,
) -> None:
    if output:
        write_result(result, output, overwrite)
    print_result(result, as_json)
    if threshold is None and not result.failure:
        return
    if result.left_out:
        say(f"{listed(result.left_out)} could not run, so the comparison does not pass.")
        raise Exit(1)
    if result.failure or any(describe_errors(result, variant) for variant in result.variants):
        say("Requests failed, so the comparison does not pass.")
        raise Exit(1)
    for variant in result.variants:
        for name, ratio in (*variant.metrics.items(), *variant.stages.items()):
            if ratio.verdict == "slower" and 100 * ((ratio.slowdown or 1) - 1) >= (threshold or 0):
                say(f"{RATIO_LABELS[name]} is worse in {variant.name}, past the threshold.")
                raise Exit(1)
    metrics = [metric for variant in result.variants for metric in variant.metrics.values()]
    if any(metric.withheld for metric in metrics):
        say("Nothing was shown to be past the threshold, but some figures could not be compared.")
    elif any(metric.verdict == "inconclusive" for metric in metrics):
        say("Nothing was shown to be past the threshold, but some figures were too noisy to tell.")
