"""The keys that move about a run."""

from collections.abc import Callable

from PySide6.QtGui import QKeySequence, QShortcut

from decodescope.session.session import Session
from decodescope_app.gui.tabs.dashboard import Dashboard
from decodescope_app.gui.workbench import Workbench

_ZOOM, _SHIFT = 1.4, 0.15


def add_keys(workbench: Workbench, dashboard: Dashboard) -> None:
    """They belong to the dashboard, and go with it."""
    playhead, timeline = workbench.playhead, workbench.playhead.timeline

    def next_outlier(_: Session) -> None:
        if not playhead.select_next_outlier():
            workbench.status.show_text("No step stands out from the others.")

    def search(_: Session) -> None:
        dashboard.show_the_session()
        dashboard.output.search.begin()

    actions: dict[str, Callable[[Session], None]] = {
        "W": lambda session: timeline.scale(session, 1 / _ZOOM, dashboard.timing.zoom_centre()),
        "S": lambda session: timeline.scale(session, _ZOOM),
        "A": lambda session: timeline.shift(session, -_SHIFT),
        "D": lambda session: timeline.shift(session, _SHIFT),
        "F": lambda session: timeline.fit(session, playhead.span),
        "T": lambda _: dashboard.axis.choose("time" if timeline.axis == "tokens" else "tokens"),
        "N": next_outlier,
        "Ctrl+F": search,
    }
    for key, action in actions.items():
        shortcut = QShortcut(QKeySequence(key), dashboard)
        shortcut.activated.connect(lambda act=action: playhead.session and act(playhead.session))
