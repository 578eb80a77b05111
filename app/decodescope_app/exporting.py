"""Exports a session in the format that a file's name asks for."""

from pathlib import Path

from decodescope.errors import DecodescopeError
from decodescope.export.tables import TableName, export_csv
from decodescope.export.trace import export_trace
from decodescope.session.memory import Session


def export(session: Session, path: Path, table: TableName, overwrite: bool) -> None:
    match path.suffix.lower():
        case ".csv":
            export_csv(session, table, path, overwrite)
        case ".json":
            export_trace(session, path, overwrite)
        case ".png":
            # Only a picture needs Qt and its system libraries.
            from decodescope_app.qt import application

            application(headless=True)
            from decodescope_app.gui.report_page import export_png

            export_png(session, path, overwrite)
        case _:
            raise DecodescopeError(
                f"Cannot tell the format of {path}. Name it .png, .csv or .json."
            )
