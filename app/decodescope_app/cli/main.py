"""The `decodescope` command."""

import os
import sys

from decodescope_app.interrupts import interrupt_quietly

# Each is a file here with a function of the same name. `--help` lists them in this order.
_COMMANDS = (
    "run",
    "record",
    "load",
    "report",
    "export",
    "compare",
    "sweep",
    "grammar",
    "verify",
    "inspect",
    "plugin",
    "doctor",
)


def main() -> None:
    # Before the imports, which take most of a short command's time.
    interrupt_quietly()
    if _runs_a_model_here(sys.argv[1:]):
        from decodescope.backends.local.location import start_early

        start_early()
    from decodescope_app.cli.dispatch import dispatch

    dispatch(_COMMANDS)


def _runs_a_model_here(words: list[str]) -> bool:
    elsewhere = ("--server", "--ssh", "--python", "--help")
    if os.environ.get("DECODESCOPE_SSH") or os.environ.get("DECODESCOPE_PYTHON"):
        return False
    return words[:1] == ["run"] and not any(word.startswith(elsewhere) for word in words)
