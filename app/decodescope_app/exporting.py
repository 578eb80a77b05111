"""Exports a session or a result in the format that a file's name asks for."""

from pathlib import Path

from decodescope.errors import DecodescopeError
from decodescope.export.columns import TableName
from decodescope.export.csv_file import export_csv
from decodescope.export.trace import export_trace
from decodescope.results.kinds import Saved
from decodescope.session.session import Session


def export_result(saved: Saved, path: Path, table: TableName, overwrite: bool) -> None:
    match path.suffix.lower():
        case ".csv":
            export_csv(saved, table, path, overwrite)
        case ".json" if isinstance(saved, Session):
            export_trace(saved, path, overwrite)
        case ".json":
            raise DecodescopeError("Only a run has a trace. For JSON, use `report --json`.")
        case ".png":
            # Only a picture needs Qt and its system libraries.
            from decodescope_app.qt import application

            application(headless=True)
            from decodescope_app.gui.report_page import export_png

            export_png(saved, path, overwrite)
        case _:
            raise DecodescopeError(
                f"Cannot tell the format of {path}. Name it .png, .csv or .json."
            )
