"""decodescope export"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from decodescope.export.columns import TableName
from decodescope.results.kinds import read_saved
from decodescope_app import exporting
from decodescope_app.cli.options import Overwrite
from decodescope_app.cli.terminal import say


def export(
    session: Annotated[Path, Argument(metavar="SESSION.h5")],
    output: Annotated[Path, Option("--output", "-o", help="A .png, .csv or .json file.")],
    table: Annotated[TableName, Option(help="The table for a .csv file.")] = "tokens",
    overwrite: Overwrite = False,
) -> None:
    """Write a session as a PNG page, a CSV table or a Perfetto trace."""
    exporting.export(read_saved(session), output, table, overwrite)
    say(f"Wrote {output}")
