"""decodescope record"""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread
from typing import Annotated, Any, Literal

from typer import Argument, Option

from decodescope.backends.inside.inside import GOES_ON, InsideVllm
from decodescope.backends.proxy.addresses import LOOPBACK, USUAL_PORT, environment, what_is_saved
from decodescope.backends.proxy.proxy import Proxy
from decodescope.errors import DecodescopeError, StoppedError
from decodescope.formatting import counted, listed
from decodescope.session.info import Progress
from decodescope.session.reader import read_session
from decodescope.session.session import Session
from decodescope_app.cli.shared import options
from decodescope_app.cli.shared.progress import RunProgress, stop_on_signals, stopped
from decodescope_app.cli.shared.terminal import AsJson, print_result, say

# The report of a longer recording takes a while, and the memory that recording it did not.
_MOST_REPORTED = 5000
_GRACE_SECONDS = 5
_IN_FRONT: dict[str, Any] = {"rich_help_panel": "In front of a server"}
_INSIDE: dict[str, Any] = {"rich_help_panel": "Inside vLLM"}


def record(
    output: Annotated[Path, Option("--output", "-o", help="The session file to write (.h5).")],
    command: Annotated[
        list[str] | None,
        Argument(
            metavar="[-- COMMAND...]",
            help="With --server, your application. Without it, the command that starts vLLM.",
        ),
    ] = None,
    server: Annotated[
        str | None,
        Option(metavar="URL", help="The server that your application uses.", **_IN_FRONT),
    ] = None,
    port: Annotated[
        int | None,
        Option(
            min=0,
            max=65535,
            help=f"The port to listen on. Default: {USUAL_PORT}, if it is free.",
            **_IN_FRONT,
        ),
    ] = None,
    host: Annotated[
        str | None,
        Option(
            help=f"The address to listen on. Any but {LOOPBACK} lets other machines in.",
            **_IN_FRONT,
        ),
    ] = None,
    text: Annotated[
        bool,
        Option(
            "--text/--no-text", help="Whether the prompts and the replies are saved.", **_IN_FRONT
        ),
    ] = True,
    detail: Annotated[
        Literal["timing", "full"] | None,
        Option(help="full adds each token's probabilities. Default: timing.", **_INSIDE),
    ] = None,
    ssh: Annotated[
        str | None, Option(help="The host of the command or the folder, over ssh.", **_INSIDE)
    ] = None,
    folder: Annotated[
        str | None,
        Option(metavar="DIR", help="Read what a copy of the plug-in wrote here.", **_INSIDE),
    ] = None,
    follow: Annotated[
        bool, Option("--follow", help="Keep reading that folder, until Ctrl+C.", **_INSIDE)
    ] = False,
    overwrite: options.Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Record real traffic, in front of any server or inside vLLM.

    With --server, point your application at the address that is printed, or give its command after
    --. Without it, give the command that starts vLLM. The prompts and the replies are saved.
    """
    if server:
        inside = {"--detail": detail, "--ssh": ssh, "--folder": folder, "--follow": follow}
        _refuse(inside, "with --server")
        proxy = Proxy(server, host or LOOPBACK, port, text)
        _in_front(proxy, command or [], output, overwrite, as_json)
        return
    _refuse({"--port": port is not None, "--host": host, "--no-text": not text}, "without --server")
    if folder:
        _refuse({"A command": command, "--detail": detail}, "with --folder")
    elif command:
        _refuse({"--follow": follow}, "without --folder")
    else:
        raise DecodescopeError(
            "Give --server URL to record in front of a server, or the command that starts vLLM "
            "after --."
        )
    inside_vllm = InsideVllm(
        command or (),
        detail=detail or "timing",
        ssh=ssh,
        folder=folder,
        follows=follow,
        on_output=say,
    )
    _inside(inside_vllm, output, overwrite, as_json, lasts=bool(command or follow))


def _refuse(given: Mapping[str, object], where: str) -> None:
    if idle := next((name for name, value in given.items() if value), None):
        raise DecodescopeError(f"{idle} has no effect {where}. Leave it out.")


def _inside(backend: InsideVllm, output: Path, overwrite: bool, as_json: bool, lasts: bool) -> None:
    def show(update: Progress | Session) -> None:
        if isinstance(update, Progress):
            if update.text.startswith(GOES_ON):
                say(update.text)
        elif update.outcome.status == "running" and lasts:
            say(f"Recording inside vLLM, until Ctrl+C. {what_is_saved(True)}")

    stop, backend.keeps_rows = stop_on_signals(), False
    with backend:
        try:
            session = backend.record(output, overwrite=overwrite, stop=stop, on_update=show)
        except StoppedError as error:
            raise stopped(str(error)) from None
        # vLLM takes a while to end, and the report need not wait for that.
        backend.on_output = lambda line: None
        _conclude(session, backend.request_count, output, as_json)


def _in_front(
    proxy: Proxy, application: list[str], output: Path, overwrite: bool, as_json: bool
) -> None:
    if application and not shutil.which(application[0]):
        raise DecodescopeError(f"The program {application[0]} was not found.")
    stop, proxy.keeps_rows = stop_on_signals(), False
    with proxy:
        if application:
            session, status = _around(application, proxy, output, overwrite, stop, as_json)
        else:
            session, status = _until_stopped(proxy, output, overwrite, stop), 0
    _conclude(session, proxy.request_count, output, as_json)
    if application and not proxy.request_count:
        variables = listed(list(environment(proxy.url)))
        say(f"If the application names its server itself, have it read one of {variables}.")
    if status:
        raise DecodescopeError(f"The application ended with status {status}.")


def _conclude(session: Session, request_count: int, output: Path, as_json: bool) -> None:
    if as_json or 0 < request_count <= _MOST_REPORTED:
        print_result(read_session(output), as_json)
    if session.outcome.status != "finished":
        raise DecodescopeError(f"What was recorded is in {output}. {session.outcome.message}")
    say(f"Saved {output}, with {counted(request_count, 'request')}.")


def _until_stopped(proxy: Proxy, output: Path, overwrite: bool, stop: Event) -> Session:
    def show(update: Progress | Session) -> None:
        if isinstance(update, Progress):
            progress.show(update)
        elif update.outcome.status == "running":
            say(f"Recording on {proxy.url}, until Ctrl+C. Give your application one of these:")
            for name, value in environment(proxy.url).items():
                say(f"  {name}={value}")
            say(what_is_saved(update.info.observed.text))
        else:
            _tell_of_a_failure(update, stop)

    with RunProgress() as progress:
        return proxy.record(output, overwrite=overwrite, stop=stop, on_update=show)


def _around(
    command: list[str], proxy: Proxy, output: Path, overwrite: bool, stop: Event, as_json: bool
) -> tuple[Session, int]:
    """The terminal is the application's, and so is Ctrl+C, which may only cancel its answer."""
    ended, interrupted, statuses = Event(), Event(), list[int]()

    def wait(process: subprocess.Popen[bytes]) -> None:
        while process.poll() is None and not stop.wait(0.02):
            pass
        if process.poll() is None:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            process.kill()
        statuses.append(0 if stop.is_set() or interrupted.is_set() else process.wait())
        ended.set()

    def show(update: Progress | Session) -> None:
        if isinstance(update, Progress):
            return
        if update.outcome.status != "running":
            _tell_of_a_failure(update, ended)
            return
        say(f"Recording on {proxy.url}. {what_is_saved(update.info.observed.text)}")
        try:
            process = subprocess.Popen(
                [shutil.which(command[0]) or command[0], *command[1:]],
                env=os.environ | environment(proxy.url),
                stdout=sys.stderr if as_json else None,
            )
        except OSError as error:
            raise DecodescopeError(f"Cannot run {command[0]}: {error.strerror}.") from error
        Thread(target=wait, args=[process], daemon=True).start()

    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    session = proxy.record(output, overwrite=overwrite, stop=ended, on_update=show)
    ended.wait()
    return session, statuses[0]


def _tell_of_a_failure(session: Session, stop: Event) -> None:
    if session.outcome.status != "finished" and not stop.is_set():
        say(f"The recording has ended, and requests still pass. {session.outcome.message}")
