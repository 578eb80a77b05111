"""decodescope compare"""

from itertools import cycle
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from decodescope.backends.backend import Backend
from decodescope.errors import DecodescopeError
from decodescope.formatting import counted
from decodescope.results.kinds import read_result, side_names, write_result
from decodescope.results.load_sweep import overlaid
from decodescope.session.session import Session
from decodescope.spec.trust import Trust
from decodescope.studies.experiment import plans
from decodescope.studies.load_sweep.result import LoadResult
from decodescope_app.cli.shared import options
from decodescope_app.cli.shared.backends import check_server_named, choose_backend
from decodescope_app.cli.shared.experiments import finish_experiment, run_plan
from decodescope_app.cli.shared.terminal import AsJson, print_result, say


def compare(
    first: Annotated[Path, Argument(metavar="A.h5")],
    second: Annotated[Path, Argument(metavar="B.h5")],
    again: Annotated[
        bool, Option("--again", help="Run both again, interleaved, for a much more precise result.")
    ] = False,
    server: Annotated[
        list[str] | None,
        Option(
            metavar="URL",
            help="The server on which to repeat a session. For two servers, give A's first.",
        ),
    ] = None,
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
    """Compare two sessions, or two load sweeps.

    It sets B against A in TTFT, TPOT, the longest pause, throughput and the time of each stage.
    """
    # scipy is slow to import, and the other commands do not need it.
    from decodescope.studies.experiment.ratios import compare_sessions

    options.check_output(output, overwrite)
    names = side_names(first, second)
    results = [read_result(path) for path in (first, second)]
    if all(isinstance(result, LoadResult) for result in results):
        if again or repeats or server or threshold is not None:
            raise DecodescopeError(
                "Two load sweeps are compared as they were measured. To judge one load, compare "
                "its two sessions, which are in the folders beside them."
            )
        both = overlaid(dict(zip(names, results, strict=True)))
        if output:
            write_result(both, output, overwrite)
        print_result(both, as_json)
        return
    if not all(isinstance(result, Session) for result in results):
        raise DecodescopeError("Only two sessions, or two load sweeps, can be compared.")
    sessions = results[0], results[1]
    if again or repeats:
        models = [*(side.info.spec.model for side in sessions), *(draft or ())]
        trust = Trust(sampler or (), models if trust_remote_code else ())
        result = run_plan(
            _backends(sessions, server or [], api_key_env, ssh, python),
            plans.both_again(dict(zip(names, sessions, strict=True)), trust),
            repeats,
        )
    elif server or api_key_env:
        raise DecodescopeError("--server and --api-key-env have no effect without --again.")
    else:
        result = compare_sessions(*sessions, names)
    finish_experiment(result, output, overwrite, threshold, as_json)
    if not (again or repeats or as_json):
        say("For a more precise result, add --again, which runs both again, interleaved.")


def _backends(
    sessions: tuple[Session, Session],
    urls: list[str],
    key_variable: str | None,
    ssh: str | None,
    python: str | None,
) -> list[Backend]:
    """One for each session."""
    for session in sessions:
        check_server_named(session, urls[0] if urls else None)
    served = [session.info.server.url for session in sessions if session.info.server]
    if len(urls) not in (len(served), len(set(served))):
        raise DecodescopeError(
            f"The sessions ran on {counted(len(set(served)), 'server')}. Name each with --server."
        )
    engine = choose_backend(None, None if urls else key_variable, ssh, python)
    servers = cycle([choose_backend(url, key_variable, None, None) for url in urls])
    return [next(servers) if session.info.server else engine for session in sessions]
