"""decodescope compare"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from decodescope.backends.local.engine import Engine
from decodescope.session.reader import read_session
from decodescope.spec.trust import Trust
from decodescope.studies.experiment import plans
from decodescope_app.cli.shared import options
from decodescope_app.cli.shared.experiments import finish_experiment, run_plan
from decodescope_app.cli.shared.terminal import AsJson, say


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
    draft: options.TrustedDrafts = None,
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
        models = [*(side.info.spec.model for side in sessions), *(draft or ())]
        trust = Trust(sampler or (), models if trust_remote_code else ())
        result = run_plan(
            Engine(ssh, python),
            plans.both_again(dict(zip(names, sessions, strict=True)), trust),
            repeats,
        )
    else:
        result = compare_sessions(*sessions, names)
    finish_experiment(result, output, overwrite, threshold, as_json)
    if result.repeats == 1 and not as_json:
        say("Add --again to run both in turns.")
