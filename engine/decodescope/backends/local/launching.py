"""Starts an engine process. It is light to import, so that a command can do this first of all."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import IO, NamedTuple

from decodescope.backends.local.location import Location, engine_command
from decodescope.errors import DecodescopeError

PRELOAD_OPTION = "--preload"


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
