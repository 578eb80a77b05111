"""decodescope export"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from decodescope.errors import DecodescopeError
from decodescope.export.columns import SESSION_TABLES
from decodescope.results.kinds import kind_of, read_result
from decodescope.session.reader import read_session
from decodescope.session.without_text import without_text
from decodescope_app.cli.shared.options import Overwrite
from decodescope_app.cli.shared.terminal import say


def export(
    session: Annotated[Path, Argument(metavar="SESSION.h5")],
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            help="The file to write. Its ending chooses the format: .png, .md, .csv, .json for "
            "a trace, or .h5 for a copy.",
        ),
    ],
    table: Annotated[
        str | None,
        Option(
            help=f"The table to write as CSV. A session has {', '.join(SESSION_TABLES)}. "
            "Default: the first."
        ),
    ] = None,
    text: Annotated[
        bool,
        Option(
            "--text/--no-text", help="Whether a server's session keeps its prompts and replies."
        ),
    ] = True,
    overwrite: Overwrite = False,
) -> None:
    """Export to PNG, Markdown, CSV or a Perfetto trace."""
    result = read_result(session) if text else without_text(read_session(session))
    export_result(result, output, table, overwrite)
    say(f"Wrote {output}")


def export_result(
    result: object, path: Path, table: str | None = None, overwrite: bool = False
) -> None:
    kind, suffix = kind_of(result), path.suffix.lower()
    if suffix not in (".csv", ".json", ".md", ".png", ".h5"):
        raise DecodescopeError(
            f"Cannot tell the format of {path}. Name it .png, .md, .csv, .json or .h5."
        )
    if table and suffix != ".csv":
        raise DecodescopeError("--table applies only to a .csv file. Leave it out.")
    if suffix == ".csv":
        # Arrow is slow to import.
        from decodescope.export.csv_file import write_columns

        write_columns(kind.columns(result, table), path, overwrite)
    elif suffix == ".h5":
        kind.write(result, path, overwrite)
    elif suffix == ".md":
        kind.write_markdown(result, path, overwrite)
    elif suffix == ".png":
        # Only a picture needs Qt and its system libraries.
        from decodescope_app.qt import application

        application(headless=True)
        from decodescope_app.gui.pages.kinds import report_page

        report_page(result).save(path, overwrite)
    elif write_trace := kind.trace_writer():
        write_trace(result, path, overwrite)
    else:
        raise DecodescopeError("Only a run has a trace. For JSON, use `report --json`.")
