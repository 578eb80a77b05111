"""decodescope compare, and decodescope sweep"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from decodescope.backends.local.engine import Engine
from decodescope.errors import DecodescopeError
from decodescope.formatting import visible
from decodescope.results.kinds import write_result
from decodescope.session.reader import read_session
from decodescope.studies.experiment import plans
from decodescope.studies.experiment.result import ExperimentResult
from decodescope.studies.experiment.wording import (
    RATIO_COLUMNS,
    RATIO_LABELS,
    describe_method,
    describe_quickest,
    describe_variant,
    format_ratio,
)
from decodescope_app.cli import options
from decodescope_app.cli.progress import RunProgress, stop_on_signals, stopped
from decodescope_app.cli.terminal import AsJson, out, print_facts, print_table, say


def compare(
    first: Annotated[Path, Argument(metavar="A.h5")],
    second: Annotated[Path, Argument(metavar="B.h5")],
    again: Annotated[
        bool, Option("--again", help="Run both again, taking turns, for narrow intervals.")
    ] = False,
    repeats: options.Repeats = None,
    threshold: options.Threshold = None,
    sampler: options.TrustedSamplers = None,
    trust_remote_code: options.TrustRemoteCode = False,
    output: options.Output = None,
    overwrite: options.Overwrite = False,
    ssh: options.Ssh = None,
    python: options.Python = None,
    as_json: AsJson = False,
) -> None:
    """Compare two sessions, stage by stage. Each ratio is B over A."""
    # scipy is slow to import, and the other commands do not need it.
    from decodescope.studies.experiment.ratios import compare_sessions

    options.check_output(output, overwrite)
    names = f"A ({first.name})", f"B ({second.name})"
    sessions = read_session(first), read_session(second)
    if again or repeats:
        trust = plans.Trust(tuple(sampler or ()), trust_remote_code)
        found = _run(
            Engine(ssh, python),
            plans.both_again(dict(zip(names, sessions, strict=True)), trust),
            repeats,
        )
    else:
        found = compare_sessions(*sessions, names)
    _finish(found, output, overwrite, threshold, as_json)
    if found.repeats == 1 and not as_json:
        say("Add --again to run both in turns.")


def sweep(
    session: Annotated[Path, Argument(metavar="SESSION.h5")],
    vary: Annotated[
        list[str] | None,
        Option(help="An option of `run` and its values, as in grammar-engine=xgrammar,outlines."),
    ] = None,
    draft_lengths: Annotated[
        bool, Option("--draft-lengths", help="Check the predicted best length and its neighbours.")
    ] = False,
    free: Annotated[bool, Option("--free", help="Let each variant write its own text.")] = False,
    repeats: options.Repeats = None,
    threshold: options.Threshold = None,
    sampler: options.TrustedSamplers = None,
    trust_remote_code: options.TrustRemoteCode = False,
    output: options.Output = None,
    overwrite: options.Overwrite = False,
    ssh: options.Ssh = None,
    python: options.Python = None,
    as_json: AsJson = False,
) -> None:
    """Force a session's tokens through other settings, with the repeats taking turns."""
    if bool(vary) == draft_lengths:
        raise DecodescopeError("Give either --vary NAME=VALUES or --draft-lengths.")
    options.check_output(output, overwrite)
    base, trust = read_session(session), plans.Trust(tuple(sampler or ()), trust_remote_code)
    if vary:
        plan = plans.vary(base, plans.parse_variants(vary), free, trust)
    else:
        plan = plans.draft_lengths(base, trust)
    _finish(_run(Engine(ssh, python), plan, repeats), output, overwrite, threshold, as_json)


def print_contrast(contrast: ExperimentResult, as_json: bool) -> None:
    if as_json:
        plots = {"series", "quantiles"}
        data = contrast.model_dump(
            mode="json", exclude={"base": plots, "variants": {"__all__": plots}}
        )
        print(json.dumps(data | data["variants"][0], allow_nan=False))
        return
    out.print(visible(describe_method(contrast)), soft_wrap=True)
    if quickest := describe_quickest(contrast):
        print_facts(quickest)
    for variant in contrast.variants:
        out.print()
        print_facts(describe_variant(contrast, variant))
        out.print()
        rows = ([RATIO_LABELS[stage], *format_ratio(it)] for stage, it in variant.stages.items())
        print_table(list(RATIO_COLUMNS), rows)


def _run(engine: Engine, plan: plans.Plan, repeats: int | None) -> ExperimentResult:
    from decodescope.studies.experiment.running import run_experiment

    with engine, RunProgress() as progress:
        found = run_experiment(
            engine, plan, repeats, stop=stop_on_signals(), on_update=progress.show
        )
    if not found:
        raise stopped("Stopped before every set-up had run once.")
    return found


def _finish(
    found: ExperimentResult,
    output: Path | None,
    overwrite: bool,
    threshold: float | None,
    as_json: bool,
) -> None:
    if output:
        write_result(found, output, overwrite)
    print_contrast(found, as_json)
    for variant in found.variants if threshold is not None else ():
        for stage, it in variant.stages.items():
            if it.verdict == "slower" and 100 * ((it.ratio or 1) - 1) >= (threshold or 0):
                say(f"{RATIO_LABELS[stage]} is slower in {variant.name}, past the threshold.")
                raise Exit(1)
