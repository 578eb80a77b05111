"""decodescope plugin"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from decodescope.backends.inside.bundle import plug_in_environment, write_plug_in
from decodescope_app.cli.shared.terminal import say


def plugin(folder: Annotated[Path, Argument(help="A new folder to write it to.")]) -> None:
    """Write the vLLM plug-in to a folder, for a container or a cluster."""
    write_plug_in(folder)
    say(f"Wrote the plug-in to {folder}. Start vLLM with these, as its container sees the paths:")
    variables = {"PYTHONPATH": str(folder.absolute())}
    for name, value in (variables | plug_in_environment("AN_EMPTY_FOLDER", "timing")).items():
        say(f"  {name}={value}")
    say("Then read it with `decodescope record -o SESSION.h5 --folder AN_EMPTY_FOLDER --follow`.")
