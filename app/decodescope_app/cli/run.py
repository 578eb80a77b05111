"""decodescope run"""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from decodescope.analysis.findings import Finding, findings, is_ready_for_findings
from decodescope.analysis.requests.changes import spec_for_one
from decodescope.errors import DecodescopeError
from decodescope.presentation.session_report import findings_block, session_blocks
from decodescope.session.info import Progress
from decodescope.session.reader import read_session
from decodescope.session.session import Session
from decodescope.spec.declaration import LOCAL_BACKEND, SERVER_BACKEND, Changes
from decodescope.spec.pasted.reading import KINDS, read_pasted_file
from decodescope.spec.resolving import changed, make_spec
from decodescope.spec.run_file import read_run_file
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import SETTINGS, value_of, with_values
from decodescope.spec.trust import Trust
from decodescope.studies.model_info.inspection import ask_for_recommended
from decodescope_app.cli.report import exit_unless_within
from decodescope_app.cli.shared import options
from decodescope_app.cli.shared.backends import check_server_named, choose_backend
from decodescope_app.cli.shared.progress import RunProgress, stop_on_signals, stopped
from decodescope_app.cli.shared.setting_options import with_settings
from decodescope_app.cli.shared.terminal import AsJson, out, print_blocks, print_result, say


@with_settings(SETTINGS)
def run(
    output: Annotated[Path, Option("--output", "-o", help="The session file to write (.h5).")],
    config: Annotated[
        Path | None,
        Option(help=f"A YAML or JSON run file, a session to run again, or a file with {KINDS}."),
    ] = None,
    request: Annotated[
        int | None,
        Option(min=0, help="Run only this request of the session that --config names."),
    ] = None,
    *,
    server: options.ServerUrl = None,
    api_key_env: options.ApiKeyEnv = None,
    changes: Changes,
    recommended: Annotated[
        bool,
        Option(
            "--recommended",
            help=(
                "Takes the sampler settings that the model's files recommend, or the server's "
                "defaults. Options override them."
            ),
        ),
    ] = False,
    overwrite: options.Overwrite = False,
    ssh: options.Ssh = None,
    python: options.Python = None,
    as_json: AsJson = False,
) -> None:
    """Profile a model or a server, and save the session.

    Give a prompt with --prompt or --prompts. Options override what --config sets.
    """
    spec, stop = spec_from(config, changes, server, request), stop_on_signals()
    with choose_backend(server, api_key_env, ssh, python) as engine, RunProgress() as progress:
        if recommended and (settings := ask_for_recommended(engine, spec, stop=stop)):
            taken = {key: settings[key] for key in settings.keys() - changes.keys()}
            left = tuple(key for key in spec.left_to_stack if key not in taken)
            spec = with_values(spec, taken | {"left_to_stack": left})
        early = _EarlyFindings(progress)
        show = progress.show if as_json else early.show
        session = engine.run(spec, output, overwrite=overwrite, stop=stop, on_update=show)
    if session is None:
        raise stopped("Stopped before the run began. Nothing was saved.")
    if session.outcome.status in ("failed", "interrupted"):
        if as_json:
            print_result(session, as_json)
        raise DecodescopeError(f"{session.outcome.message} What was recorded is in {output}.")
    if as_json:
        print_result(session, as_json)
    else:
        print_blocks(session_blocks(session, shown=early.shown))
    if session.outcome.status == "stopped":
        raise stopped(f"Stopped. Saved {output}")
    say(f"Saved {output}")
    exit_unless_within(session, spec.limits)


class _EarlyFindings:
    """Prints the findings as soon as a further pass begins, so that they do not wait for it."""

    def __init__(self, progress: RunProgress) -> None:
        self._progress = progress
        self._session: Session | None = None
        self.shown: list[Finding] | None = None

    def show(self, update: Progress | Session) -> None:
        if isinstance(update, Session):
            self._session = update
        elif self.shown is None and self._session and is_ready_for_findings(self._session):
            self.shown = findings(self._session)
            self._progress.stop()
            # Rich exits if the reader has gone, as `head` does, and the run must still be finished.
            with suppress(SystemExit):
                print_blocks([findings_block(self.shown, if_none="No findings so far.")])
                out.print()
            self._progress.start()
        self._progress.show(update)


def spec_from(
    config: Path | None, changes: Changes, server: str | None = None, request: int | None = None
) -> RunSpec:
    if request is not None and not (config and config.suffix.lower() == ".h5"):
        raise DecodescopeError("--request needs a session. Name one with --config.")
    if not config:
        return make_spec({}, changes)
    if config.suffix.lower() == ".h5":
        session = read_session(config)
        if "model" not in changes:
            check_server_named(session, server)
        spec = session.spec_to_repeat() if request is None else spec_for_one(session, request)
        if server is None and any(prompt.recorded for prompt in spec.prompts):
            # A local run has no prompt cache, and no use for the bodies.
            prompts = (prompt.model_copy(update={"recorded": None}) for prompt in spec.prompts)
            spec = with_values(spec, {"keep_cache": False, "prompts": tuple(prompts)})
        spec = changed(spec, changes)
    elif setup := read_pasted_file(config):
        spec, notes = setup.resolve(changes, SERVER_BACKEND if server else LOCAL_BACKEND)
        for note in notes:
            say(note)
    else:
        spec = make_spec(read_run_file(config), changes)
    return _trust(spec, changes).applied_to(spec)


def _trust(spec: RunSpec, changes: Changes) -> Trust:
    """Only in what the options name. A file's revision of a model can hold other code too."""
    models = [
        changes[model]
        for model, revision in (
            ("model", "revision"),
            ("speculation.draft", "speculation.revision"),
        )
        if model in changes and (revision in changes or not value_of(spec, revision))
    ]
    return Trust([changes.get("sampling.sampler", "")], models if spec.trust_remote_code else ())
