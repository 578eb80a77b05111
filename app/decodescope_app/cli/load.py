"""decodescope load"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from threading import Event
from typing import Annotated

from typer import Exit, Option

from decodescope.backends.launch.command import configurations, split_command
from decodescope.backends.launch.launcher import LaunchedServer
from decodescope.errors import DecodescopeError
from decodescope.results.kinds import write_result
from decodescope.results.load_sweep import sweep_and_save
from decodescope.session.info import Progress
from decodescope.spec.declaration import Changes
from decodescope.spec.resolving import changed
from decodescope.spec.settings import SETTINGS
from decodescope.studies.best_configuration.result import BestConfiguration
from decodescope.studies.best_configuration.search import find_best
from decodescope.studies.load_sweep.result import points_folder
from decodescope.studies.load_sweep.spec import (
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    SET_BY_THE_SWEEP,
    for_made_up_prompts,
    make_load_spec,
    names_prompts,
)
from decodescope_app.cli.run import spec_from
from decodescope_app.cli.shared import options
from decodescope_app.cli.shared.backends import choose_backend, choose_launcher
from decodescope_app.cli.shared.progress import RunProgress, stop_on_signals, stopped
from decodescope_app.cli.shared.setting_options import with_settings
from decodescope_app.cli.shared.terminal import AsJson, print_result, say


@with_settings(key for key in SETTINGS if key not in SET_BY_THE_SWEEP)
def load(
    server: options.ServerUrl = None,
    launch: options.Launch = None,
    vary: Annotated[
        list[str] | None,
        Option(
            help="A placeholder of --launch and its values, as in slots=1,4. It finds the best."
        ),
    ] = None,
    api_key_env: options.ApiKeyEnv = None,
    config: Annotated[
        Path | None,
        Option(
            help="A recording or another session, whose requests are sent again, or a run file."
        ),
    ] = None,
    rates: Annotated[
        str | None,
        Option(
            metavar="R,R,...",
            help="The arrival rates to try, in requests per second. Default: an automatic search.",
        ),
    ] = None,
    concurrencies: Annotated[
        str | None,
        Option(
            metavar="N,N,...", help="The numbers of requests to keep in flight, instead of rates."
        ),
    ] = None,
    input_tokens: Annotated[
        int | None,
        Option(
            help=(
                "The length of the synthetic prompts that are used if you give none. Each output "
                f"is then --max-tokens long. Default: {INPUT_TOKENS} in and {OUTPUT_TOKENS} out."
            )
        ),
    ] = None,
    time_limit: Annotated[
        float | None,
        Option(help="The seconds for it all. Default: 60, and with --vary 60 for each finalist."),
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", help="Save the result (.h5), and its sessions in a folder beside it."
        ),
    ] = None,
    *,
    changes: Changes,
    overwrite: options.Overwrite = False,
    ssh: options.Ssh = None,
    python: options.Python = None,
    as_json: AsJson = False,
) -> None:
    """Find how much load a server or a model can take.

    With a latency limit, it exits 1 unless some load meets the limits.
    """
    given = {"rates": rates, "concurrencies": concurrencies, "input_tokens": input_tokens}
    asked = make_load_spec(
        given | {"time_limit": time_limit}, bool(config) or names_prompts(changes)
    )
    # The sweep decides whether timestamps are replayed.
    speed = changes.pop("speed", None)
    changes |= for_made_up_prompts(changes) if asked.input_tokens else {}
    spec = spec_from(config, changes, server or launch)
    if speed is not None:
        spec = changed(spec, {"replay": True, "speed": speed})
    stop = stop_on_signals()
    if launch is None:
        if vary:
            raise DecodescopeError(
                "--vary needs the command that starts the server. Give --launch."
            )
        backend = choose_backend(server, api_key_env, ssh, python)
    else:
        launcher = choose_launcher(server, api_key_env, ssh, python)
        launcher.keeps_the_model = "model" in changes
        if len(sides := configurations(split_command(launch), vary or [])) > 1:
            options.check_output(output, overwrite)
            search = partial(find_best, launcher, spec, asked, sides, time_limit, stop=stop)
            _report_the_best(search, output, as_json, stop)
            return
        backend = LaunchedServer(launcher, sides[0], restarts=False)
    with backend, RunProgress() as progress:
        result = sweep_and_save(
            backend,
            spec,
            asked,
            output,
            overwrite,
            stop=stop,
            on_update=lambda update: (
                progress.show(update) if isinstance(update, Progress) else None
            ),
        )
    if result is None:
        raise stopped("Stopped before the first load had run.")
    print_result(result, as_json)
    if result.failure:
        saved = f" What was measured is in {output}." if output else ""
        raise DecodescopeError(result.failure + saved)
    if output:
        say(f"Saved {output}, and its sessions in {points_folder(output)}")
    if stop.is_set():
        raise stopped("Stopped.")
    if result.limits.given and result.max_rate_within_limits is None:
        say("No rate was shown to meet the limits.")
        raise Exit(1)


def _report_the_best(
    search: Callable[..., BestConfiguration | None], output: Path | None, as_json: bool, stop: Event
) -> None:
    def show(update: Progress | BestConfiguration) -> None:
        if isinstance(update, Progress):
            progress.show(update)
        elif output:
            # So that a search which is killed keeps what it has found.
            write_result(update, output, overwrite=True)

    with RunProgress() as progress:
        if (result := search(on_update=show)) is None:
            raise stopped("Stopped before the first load had run.")
        show(result)
    print_result(result, as_json)
    if stop.is_set():
        raise stopped("Stopped.")
    if all(candidate.failure for candidate in result.candidates):
        raise DecodescopeError("Every configuration failed.")
    if not result.winner:
        raise Exit(1)
