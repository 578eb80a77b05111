"""decodescope sweep"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from decodescope.backends.launch.command import split_command
from decodescope.errors import DecodescopeError
from decodescope.session.reader import read_session
from decodescope.spec.declaration import Changes
from decodescope.spec.resolving import changed
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.trust import Trust
from decodescope.studies.experiment import cures, plans
from decodescope_app.cli.shared import options
from decodescope_app.cli.shared.backends import check_server_named, choose_backend, choose_launcher
from decodescope_app.cli.shared.experiments import (
    finish_experiment,
    is_fixed,
    run_fix,
    run_plan,
    run_with_launches,
)
from decodescope_app.cli.shared.setting_options import with_settings
from decodescope_app.cli.shared.terminal import AsJson


@with_settings(("limits.ttft_ms", "limits.tpot_ms", "limits.itl_ms"))
def sweep(
    session: Annotated[Path, Argument(metavar="SESSION.h5")],
    vary: Annotated[
        list[str] | None,
        Option(
            help="An option of `run` and its values, as in grammar-engine=xgrammar,outlines. With "
            "--launch, a placeholder of the command, as in slots=1,4."
        ),
    ] = None,
    launch: options.Launch = None,
    cure: Annotated[
        str | None,
        Option("--try", metavar="KIND", help="Try the cure of the session's finding of this kind."),
    ] = None,
    draft_lengths: Annotated[
        bool,
        Option(
            "--draft-lengths",
            help="Measure the predicted best draft length and the lengths next to it.",
        ),
    ] = False,
    fix: Annotated[
        bool,
        Option(
            "--fix", help="Apply the findings' patches to the grammar until the outputs are valid."
        ),
    ] = False,
    free: Annotated[bool, Option("--free", help="Let each variant generate its own text.")] = False,
    answers: Annotated[
        bool,
        Option(
            "--answers", help="Have each variant answer every prompt once, and compare the answers."
        ),
    ] = False,
    *,
    changes: Changes,
    server: options.ServerUrl = None,
    api_key_env: options.ApiKeyEnv = None,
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
    """Rerun a session with other settings and compare them.

    Where possible, every variant decodes the session's own tokens, in interleaved repeats.
    """
    if bool(vary) + bool(cure) + draft_lengths + fix != 1:
        raise DecodescopeError("Give one of --vary NAME=VALUES, --try, --draft-lengths and --fix.")
    if fix and (repeats or threshold is not None):
        raise DecodescopeError("--fix compares answers, so leave out --repeats and --threshold.")
    if answers and draft_lengths:
        raise DecodescopeError("--answers has no effect with --draft-lengths. Leave it out.")
    if (cure or launch is not None) and (fix or draft_lengths or free or answers):
        raise DecodescopeError(
            "--try and --launch send the session's own traffic, so leave out the other modes."
        )
    if changes and not cure and launch is None:
        raise DecodescopeError("A latency limit has no effect without --launch. Leave it out.")
    options.check_output(output, overwrite)
    base, words = read_session(session), [] if launch is None else split_command(launch)
    variants = {} if words else plans.parse_variants(vary or [])
    models = [base.info.spec.model, *_typed_models(variants), *(draft or ())]
    trust = Trust(sampler or (), models if trust_remote_code else ())
    if not words:
        check_server_named(base, server)
        if server:
            plans.check_ran_on_a_server(base)
    if fix:
        fixed = run_fix(choose_backend(server, api_key_env, ssh, python), base, trust)
        finish_experiment(fixed, output, overwrite, None, as_json)
        raise Exit(0 if is_fixed(fixed) else 1)
    limits = changed(RunSpec(), changes).limits
    if cure:
        plan = cures.try_cure(base, cures.finding_named(base, cure), words, limits, trust)
    elif words:
        plan = cures.launch_each(base, words, vary or [], limits)
    elif vary:
        plan = plans.vary(base, variants, free, trust, answers)
    else:
        plan = plans.draft_lengths(base, free, trust)
    if words:
        result = run_with_launches(choose_launcher(server, api_key_env, ssh, python), plan, repeats)
    else:
        result = run_plan([choose_backend(server, api_key_env, ssh, python)], plan, repeats)
    finish_experiment(result, output, overwrite, threshold, as_json)


def _typed_models(variants: dict[str, Changes]) -> list[str]:
    keys = ("model", "speculation.draft")
    return [changes[key] for changes in variants.values() for key in keys if key in changes]
