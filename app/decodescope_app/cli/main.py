"""The `decodescope` command."""

from decodescope_app.interrupts import interrupt_quietly

# Each is a file here with a function of the same name. `--help` lists them in this order.
_COMMANDS = (
    "run",
    "load",
    "report",
    "export",
    "compare",
    "sweep",
    "grammar",
    "verify",
    "inspect",
    "doctor",
)


def main() -> None:
    # Before the imports, which take most of a short command's time.
    interrupt_quietly()
    from decodescope_app.cli.dispatch import dispatch

    dispatch(_COMMANDS)
