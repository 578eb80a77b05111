"""decodescope load"""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from decodescope.errors import DecodescopeError
from decodescope.results.load_sweep import sweep_and_save
from decodescope.session.info import Progress
from decodescope.spec.declaration import Changes
from decodescope.spec.resolving import changed
from decodescope.spec.settings import SETTINGS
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
from decodescope_app.cli.shared.backends import choose_backend
from decodescope_app.cli.shared.progress import RunProgress, stop_on_signals, stopped
from decodescope_app.cli.shared.setting_options import with_settings
from decodescope_app.cli.shared.terminal import AsJson, print_result, say


@with_settings(key for key in SETTINGS if key not in SET_BY_THE_SWEEP)
def load(
    server: options.ServerUrl = None,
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
        float, Option(help="The time limit for the whole sweep, in seconds.")
    ] = 60,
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

    With --ttft-limit or --tpot-limit, it exits 1 unless some load meets the limits.
    """
    given = {"rates": rates, "concurrencies": concurrencies, "input_tokens": input_tokens}
    asked = make_load_spec(
        given | {"time_limit": time_limit}, bool(config) or names_prompts(changes)
    )
    # The sweep decides whether timestamps are replayed.
    speed = changes.pop("speed", None)
    changes |= for_made_up_prompts(changes) if asked.input_tokens else {}
    spec = spec_from(config, changes, server)
    if speed is not None:
        spec = changed(spec, {"replay": True, "speed": speed})
    stop = stop_on_signals()
    with choose_backend(server, api_key_env, ssh, python) as backend, RunProgress() as progress:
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
