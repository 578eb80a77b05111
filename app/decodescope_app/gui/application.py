"""Opens the window, and runs the application until it closes."""

import signal
from pathlib import Path

from PySide6.QtCore import Qt, QTimer
from PySide6.QtGui import QIcon
from PySide6.QtWidgets import QApplication

from decodescope.results.kinds import read_result
from decodescope_app.gui.window import Window
from decodescope_assets import ICON


def show_window(app: QApplication, session: Path | None) -> int:
    opened = (read_result(session), session) if session else None
    app.setDesktopFileName("decodescope")
    app.setWindowIcon(QIcon(str(ICON)))
    window = Window()
    if not opened:
        window.greet()
    # The plots' library is slow to import, so the window paints before they are made.
    fill = (lambda: window.viewer.show_saved(*opened)) if opened else window.draw
    window.painted.connect(
        lambda: QTimer.singleShot(0, fill), Qt.ConnectionType.SingleShotConnection
    )
    window.show()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: QTimer.singleShot(0, app.closeAllWindows))
    # Python handles a signal only when it next runs.
    heartbeat = QTimer(window, interval=300)
    heartbeat.timeout.connect(lambda: None)
    heartbeat.start()
    return app.exec()
