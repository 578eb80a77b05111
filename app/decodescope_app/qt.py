"""Starts Qt, or says what it lacks. Left to itself, Qt would abort the process."""

import os
import sys
from typing import TYPE_CHECKING

from decodescope.errors import DecodescopeError
from decodescope_app.system_libraries import explain_missing, missing_packages

if TYPE_CHECKING:
    from PySide6.QtWidgets import QApplication


def check_qt() -> None:
    if missing := missing_packages(for_window=False):
        raise DecodescopeError(explain_missing(missing))


def display_problem() -> str | None:
    """Why a window cannot be shown, if it cannot."""
    platform = os.environ.get("QT_QPA_PLATFORM") or "xcb"
    if sys.platform != "linux" or platform != "xcb" or os.environ.get("WAYLAND_DISPLAY"):
        return None
    if not os.environ.get("DISPLAY"):
        return (
            "There is no display for the window. The commands run, report and export need none; "
            "see `decodescope --help`."
        )
    missing = missing_packages(for_window=True)
    return explain_missing(missing) if missing else None


def application(headless: bool) -> "QApplication":
    check_qt()
    from PySide6.QtWidgets import QApplication

    if isinstance(existing := QApplication.instance(), QApplication):
        return existing
    if not headless and (problem := display_problem()):
        raise DecodescopeError(problem)
    # Elsewhere Qt needs no display server, and its offscreen platform finds no fonts.
    offscreen = ["-platform", "offscreen"] if headless and sys.platform == "linux" else []
    app = QApplication(["decodescope", *offscreen])
    app.setStyle("Fusion")
    return app
