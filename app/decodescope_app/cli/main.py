"""The `decodescope` command."""

import io
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from decodescope import __version__
from decodescope.errors import DecodescopeError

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
    arguments = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows has a code page that lacks most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # The window is the default, and does not wait for the other commands' imports.
        if not arguments or arguments[0].lower().endswith(".h5"):
            (commands := typer.Typer(add_completion=False)).command()(window)
        else:
            commands = _commands(arguments[0])
        sys.exit(commands(standalone_mode=False))
    except DecodescopeError as error:
        message = str(error)
    except typer.TyperException as error:
        message = f"{error.format_message().rstrip('.')}. See `decodescope --help`."
    from decodescope_app.cli.shared.terminal import say

    say(message)
    sys.exit(2)


def window(
    session: Annotated[Path | None, typer.Argument(help="A session to replay.")] = None,
) -> None:
    """Open the window. This is also what `decodescope [SESSION.h5]` does."""
    from decodescope_app.qt import application

    app = application(headless=False)
    from decodescope_app.gui.application import show_window

    raise typer.Exit(show_window(app, session))


def _commands(first_word: str) -> typer.Typer:
    """Only the one that is named, if any is, so that it does not wait for the others' imports."""
    from decodescope_app.cli.shared.grouped_help import GroupedHelp

    commands = typer.Typer(
        help=(
            "A profiler for LLM decoding. With no command, or with only SESSION.h5, it opens the "
            "window."
        ),
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    commands.callback()(_options)
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        commands.command(cls=GroupedHelp)(getattr(import_module(f"{__package__}.{name}"), name))
    commands.command(cls=GroupedHelp)(window)
    return commands


def _print_version(asked: bool) -> None:
    if asked:
        print(f"decodescope {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass
