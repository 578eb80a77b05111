"""The keys that move about a run, and the list of all keys."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from PySide6.QtGui import QKeySequence, QShortcut
from PySide6.QtWidgets import QDialog

from decodescope.session.session import Session
from decodescope_app.gui.widgets.basic import fact_grid

if TYPE_CHECKING:
    from decodescope_app.gui.window import Window

KEYS = {
    "W, S, the wheel": "Zoom in, zoom out",
    "A, D, Shift+drag": "Move left, move right",
    "Drag": "On a plot, select a range for every statistic; on a histogram, list those tokens",
    "F": "Fit the selected range, or else the whole run",
    "Double click": "Clear the range and the zoom",
    "T": "Switch the axis between tokens and time",
    ", and .": "One step back or on; one token, if you have selected one",
    "N": "Go to the next outlier",
    "Space": "Play or pause",
    "Home, End": "Go to the start, the end",
    "Ctrl+F": "Search the outputs",
    "Ctrl+Return, Esc": "Run, stop",
    "Ctrl+O": "Open a session",
    "Right click": "Copy or save a panel as a picture, or its table as CSV",
    "?": "Show these keys",
}
_ZOOM, _SHIFT = 1.4, 0.15


def add_keys(window: "Window") -> None:
    playhead, timeline = window.playhead, window.playhead.timeline

    def next_outlier(_: Session) -> None:
        if not playhead.select_next_outlier():
            window.status.show_text("No step stands out from the others.")

    def search(_: Session) -> None:
        window.dashboard.show_the_session()
        window.dashboard.output.search.begin()

    actions: dict[str, Callable[[Session], None]] = {
        "W": lambda session: timeline.scale(session, 1 / _ZOOM, window.dashboard.zoom_centre()),
        "S": lambda session: timeline.scale(session, _ZOOM),
        "A": lambda session: timeline.shift(session, -_SHIFT),
        "D": lambda session: timeline.shift(session, _SHIFT),
        "F": lambda session: timeline.fit(session, playhead.span),
        "T": lambda _: window.dashboard.axis.choose(
            "time" if timeline.axis == "tokens" else "tokens"
        ),
        "N": next_outlier,
        "Ctrl+F": search,
    }
    for key, action in actions.items():
        shortcut = QShortcut(QKeySequence(key), window)
        shortcut.activated.connect(lambda it=action: playhead.session and it(playhead.session))
    window.toolbar.keys.triggered.connect(lambda: _show_keys(window))


def _show_keys(window: "Window") -> None:
    dialog = QDialog(window)
    dialog.setWindowTitle("Keys")
    dialog.setLayout(fact_grid(KEYS))
    dialog.resize(660, dialog.heightForWidth(660))
    dialog.finished.connect(dialog.deleteLater)
    dialog.show()
