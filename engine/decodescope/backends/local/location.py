"""Where the engine runs, and the command that starts it there."""

import os
import shlex
import sys
from typing import NamedTuple

from decodescope.errors import DecodescopeError

# -P: a torch.py in the user's folder must not be imported.
_ARGUMENTS = ("-P", "-m", "decodescope.worker")
# ssh gives up on a silent link after three of these.
_SSH = ("ssh", "-T", "-o", "ServerAliveInterval=5", "-o", "ServerAliveCountMax=3")


class Location(NamedTuple):
    """Where the engine runs. Only the user says so, and never a session or a run file."""

    # What they would type after `ssh`: a host, after any options.
    ssh: str | None = None
    python: str | None = None

    def __str__(self) -> str:
        return " on ".join(filter(None, [self.python or "the Python", self.ssh]))


def engine_command(location: Location) -> list[str]:
    if location.ssh:
        python = location.python or "python3"
        # The other host's shell reads the command, and must still expand a leading ~.
        home = "~/" if python.startswith("~/") else ""
        words = [home + shlex.quote(python.removeprefix(home)), *_ARGUMENTS, "--remote"]
        try:
            return [*_SSH, *shlex.split(location.ssh, posix=os.name == "posix"), " ".join(words)]
        except ValueError as error:
            raise DecodescopeError(f"Cannot read the ssh host {location.ssh}: {error}.") from error
    if not location.python and getattr(sys, "frozen", False):
        raise DecodescopeError(
            "This stand-alone viewer has no engine. Install decodescope with pip, and name that "
            "Python or its host under Remote engine in Settings, or with --python or --ssh."
        )
    return [os.path.expanduser(location.python or sys.executable), *_ARGUMENTS]  # noqa: PTH111 (Path would drop a ./)
