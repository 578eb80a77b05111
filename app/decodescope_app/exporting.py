"""Exports a session in the format that a file's name asks for."""

from pathlib import Path

from decodescope.errors import DecodescopeError
from decodescope.export.tables import TableName, export_csv, export_verification_csv
from decodescope.export.trace import export_trace
from decodescope.session.memory import Session
from decodescope.verification.results import Verification


def export(saved: Session | Verification, path: Path, table: TableName, overwrite: bool) -> None:
    match path.suffix.lower():
        case ".csv" if isinstance(saved, Verification):
            export_verification_csv(saved, path, overwrite)
        case ".csv" if isinstance(saved, Session):
            export_csv(saved, table, path, overwrite)
        case ".json":
            if isinstance(saved, Verification):
                raise DecodescopeError(
                    "A verification has no trace. For JSON, use `report --json`."
                )
            export_trace(saved, path, overwrite)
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
