"""Where the engine runs, and starting it there. It is light to import, to be started early."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, NamedTuple

from decodescope.errors import DecodescopeError

# -P: a torch.py in the user's folder must not be imported.
_ARGUMENTS = ("-P", "-m", "decodescope.worker")
# ssh gives up on a silent link after three of these.
_SSH = ("ssh", "-T", "-o", "ServerAliveInterval=5", "-o", "ServerAliveCountMax=3")
PRELOAD_OPTION = "--preload"


class Location(NamedTuple):
    """Where the engine runs. Only the user says so, and never a session or a run file."""

    # What they would type after `ssh`: a host, after any options.
    ssh: str | None = None
    python: str | None = None

    def __str__(self) -> str:
        return " on ".join(filter(None, [self.python or "the Python", self.ssh]))


def ssh_command(host: str, line: str, options: Sequence[str] = ()) -> list[str]:
    try:
        return [*_SSH, *options, *shlex.split(host, posix=os.name == "posix"), line]
    except ValueError as error:
        raise DecodescopeError(f"Cannot read the ssh host {host}: {error}.") from error


def engine_command(location: Location) -> list[str]:
    if location.ssh:
        python = location.python or "python3"
        # The other host's shell reads the command, and must still expand a leading ~.
        home = "~/" if python.startswith("~/") else ""
        words = [home + shlex.quote(python.removeprefix(home)), *_ARGUMENTS, "--remote"]
        return ssh_command(location.ssh, " ".join(words))
    if not location.python and getattr(sys, "frozen", False):
        raise DecodescopeError(
            "This stand-alone viewer has no engine. Install decodescope with pip, and name that "
            "Python or its host under Remote engine in Settings, or with --python or --ssh."
        )
    return [os.path.expanduser(location.python or sys.executable), *_ARGUMENTS]  # noqa: PTH111 (Path would drop a ./)


class Launched(NamedTuple):
    process: subprocess.Popen[bytes]
    # Libraries chatter on stderr; it is kept only to explain a crash.
    log: IO[bytes]


_started_early: list[Launched] = []


def start_early() -> None:
    """The next engine in this Python then imports torch while the caller imports the rest."""
    # The launch that follows fails in the same way, and says why.
    with suppress(DecodescopeError):
        _started_early.append(launch(Location(), preloads=True))


def launch(location: Location, preloads: bool = False) -> Launched:
    if _started_early and location == Location():
        return _started_early.pop()
    command = engine_command(location) + [PRELOAD_OPTION] * preloads
    log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the process's reader)
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if os.environ.get("DECODESCOPE_DEBUG") else log,
            env=_environment(),
            # Ctrl+C is for the client, which then stops the run in good order.
            start_new_session=True,
        )
    except OSError as error:
        log.close()
        raise DecodescopeError(f"Cannot start {command[0]}: {error.strerror}.") from error
    return Launched(process, log)


def _environment() -> dict[str, str]:
    """A stand-alone build puts its own libraries first, which other programs must not load."""
    environment = dict(os.environ)
    if getattr(sys, "frozen", False):
        environment["LD_LIBRARY_PATH"] = environment.get("LD_LIBRARY_PATH_ORIG", "")
    return environment
