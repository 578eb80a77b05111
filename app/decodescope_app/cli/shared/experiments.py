"""What `compare` and `sweep` share."""

from pathlib import Path

from typer import Exit

from decodescope.backends.local.engine import Engine
from decodescope.results.kinds import write_result
from decodescope.studies.experiment.plans import Plan
from decodescope.studies.experiment.result import ExperimentResult
from decodescope.studies.experiment.wording import RATIO_LABELS
from decodescope_app.cli.shared.progress import RunProgress, stop_on_signals, stopped
from decodescope_app.cli.shared.terminal import print_result, say


def run_plan(engine: Engine, plan: Plan, repeats: int | None) -> ExperimentResult:
    # scipy is slow to import, and the other commands do not need it.
    from decodescope.studies.experiment.running import run_experiment

    with engine, RunProgress() as progress:
        result = run_experiment(
            engine, plan, repeats, stop=stop_on_signals(), on_update=progress.show
        )
    if not result:
        raise stopped("Stopped before every set-up had run once.")
    return result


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
    if threshold is None:
        return
    for variant in result.variants:
        for stage, ratio in variant.stages.items():
            if ratio.verdict == "slower" and 100 * ((ratio.ratio or 1) - 1) >= threshold:
                say(f"{RATIO_LABELS[stage]} is slower in {variant.name}, past the threshold.")
                raise Exit(1)
