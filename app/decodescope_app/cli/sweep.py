"""decodescope sweep"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from decodescope.errors import DecodescopeError
from decodescope.session.reader import read_session
from decodescope.spec.trust import Trust
from decodescope.studies.experiment import plans
from decodescope_app.cli.shared import options
from decodescope_app.cli.shared.backends import check_server_named, choose_backend
from decodescope_app.cli.shared.experiments import finish_experiment, is_fixed, run_fix, run_plan
from decodescope_app.cli.shared.terminal import AsJson


def sweep(
    session: Annotated[Path, Argument(metavar="SESSION.h5")],
    vary: Annotated[
        list[str] | None,
        Option(help="An option of `run` and its values, as in grammar-engine=xgrammar,outlines."),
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
    if bool(vary) + draft_lengths + fix != 1:
        raise DecodescopeError("Give one of --vary NAME=VALUES, --draft-lengths and --fix.")
    if fix and (repeats or threshold is not None):
        raise DecodescopeError("--fix compares answers, so leave out --repeats and --threshold.")
    if answers and draft_lengths:
        raise DecodescopeError("--answers has no effect with --draft-lengths. Leave it out.")
    options.check_output(output, overwrite)
    base, variants = read_session(session), plans.parse_variants(vary or [])
    check_server_named(base, server)
    if server and not base.info.server:
        raise DecodescopeError(
            "The session did not run on a server. Run it there first, with --config."
        )
    typed = [
        changes[key]
        for changes in variants.values()
        for key in ("model", "speculation.draft")
        if key in changes
    ]
    models = [base.info.spec.model, *typed, *(draft or ())]
    trust = Trust(sampler or (), models if trust_remote_code else ())
    backend = choose_backend(server, api_key_env, ssh, python)
    if fix:
        result = run_fix(backend, base, trust)
        finish_experiment(result, output, overwrite, None, as_json)
        raise Exit(0 if is_fixed(result) else 1)
    plan = (
        plans.vary(base, variants, free, trust, answers)
        if vary
        else plans.draft_lengths(base, free, trust)
    )
    finish_experiment(
        run_plan([backend], plan, repeats),
        output,
        overwrite,
        threshold,
        as_json,
    )
