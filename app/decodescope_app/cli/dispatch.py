"""Runs the command that the arguments name, or opens the window."""

import gc
import io
import sys
from collections import defaultdict
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from decodescope import __version__
from decodescope.errors import DecodescopeError
from decodescope_app.interrupts import exit_on_interrupt


def dispatch(command_names: Sequence[str]) -> None:
    arguments = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows has a code page that lacks most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # The window is the default, and does not wait for the other commands' imports.
        if not arguments or arguments[0].lower().endswith(".h5"):
            (commands := typer.Typer(add_completion=False)).command()(window)
        else:
            # By default, a fifth of a large report's time goes on looking for garbage.
            gc.set_threshold(100_000)
            commands = _commands(command_names, arguments[0])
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
    exit_on_interrupt()
    from decodescope_app.qt import application

    app = application(headless=False)
    from decodescope_app.gui.application import show_window

    raise typer.Exit(show_window(app, session))


def _commands(names: Sequence[str], first_word: str) -> typer.Typer:
    """Only the one that is named, if any is, so that it does not wait for the others' imports."""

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
    for name in [first_word] if first_word in names else names:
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


class GroupedHelp(TyperCommand):
    """Puts a command's options under headings. `run` has about ninety."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                heading = getattr(parameter, "rich_help_panel", None)
                groups[heading or f"{parameter.param_type_name.title()}s"].append(record)
        for heading, records in groups.items():
            with formatter.section(heading):
                formatter.write_dl(records)
