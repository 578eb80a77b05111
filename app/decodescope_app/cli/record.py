"""decodescope record"""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread
from typing import Annotated

from typer import Argument, Option

from decodescope.backends.proxy.addresses import LOOPBACK, USUAL_PORT, environment, what_is_saved
from decodescope.backends.proxy.proxy import Proxy
from decodescope.errors import DecodescopeError
from decodescope.formatting import counted, listed
from decodescope.session.info import Progress
from decodescope.session.reader import read_session
from decodescope.session.session import Session
from decodescope_app.cli.shared import options
from decodescope_app.cli.shared.progress import RunProgress, stop_on_signals
from decodescope_app.cli.shared.terminal import AsJson, print_result, say

# The report of a longer recording takes a while, and the memory that recording it did not.
_MOST_REPORTED = 5000
_GRACE_SECONDS = 5


def record(
    output: Annotated[Path, Option("--output", "-o", help="The session file to write (.h5).")],
    server: Annotated[str, Option(metavar="URL", help="The server that your application uses.")],
    application: Annotated[
        list[str] | None,
        Argument(
            metavar="[-- APPLICATION...]", help="A command to run, whose requests are recorded."
        ),
    ] = None,
    port: Annotated[
        int | None,
        Option(
            min=0, max=65535, help=f"The port to listen on. Default: {USUAL_PORT}, if it is free."
        ),
    ] = None,
    host: Annotated[
        str, Option(help="The address to listen on. Any other lets other machines in.")
    ] = LOOPBACK,
    text: Annotated[
        bool, Option("--text/--no-text", help="Whether the prompts and the replies are saved.")
    ] = True,
    overwrite: options.Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Record your application's own requests to its server.

    Point its base URL at the address that is printed, or give its command after --. The prompts and
    the replies are saved, unless you give --no-text.
    """
    if application and not shutil.which(application[0]):
        raise DecodescopeError(f"The program {application[0]} was not found.")
    stop = stop_on_signals()
    with Proxy(server, host, port, text) as proxy:
        proxy.keeps_rows = False
        if application:
            session, status = _around(application, proxy, output, overwrite, stop, as_json)
        else:
            session, status = _until_stopped(proxy, output, overwrite, stop), 0
    if as_json or 0 < proxy.request_count <= _MOST_REPORTED:
        print_result(read_session(output), as_json)
    if session.outcome.status != "finished":
        raise DecodescopeError(f"{session.outcome.message} What was recorded is in {output}.")
    say(f"Saved {output}, with {counted(proxy.request_count, 'request')}.")
    if application and not proxy.request_count:
        variables = listed(list(environment(proxy.url)))
        say(f"If the application names its server itself, have it read one of {variables}.")
    if status:
        raise DecodescopeError(f"The application ended with status {status}.")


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
