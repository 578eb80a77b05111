"""The settings and the saved sessions, beside the views."""

from PySide6.QtCore import QSettings, Qt, QTimer
from PySide6.QtWidgets import QFrame, QScrollArea, QTabWidget, QVBoxLayout, QWidget

from decodescope_app.gui.form.setup_form import SetupForm
from decodescope_app.gui.sessions.panel import SessionsPanel
from decodescope_app.gui.widgets.basic import column, label, link_button

WIDTH = 340


class SideBar(QTabWidget):
    def __init__(self, form: SetupForm, settings: QSettings) -> None:
        super().__init__()
        self.setMinimumWidth(WIDTH)
        self._form = form
        self.sessions = SessionsPanel(settings)
        self.use_session = link_button("Replace them with the session's settings")
        self.edits_kept = QFrame()
        self.edits_kept.setObjectName("note")
        notice = QVBoxLayout(self.edits_kept)
        notice.setContentsMargins(0, 0, 0, 0)
        notice.setSpacing(0)
        notice.addWidget(label("These are your edits, not the open session's settings.", wrap=True))
        notice.addWidget(self.use_session, alignment=Qt.AlignmentFlag.AlignLeft)
        self._scrolled = QScrollArea(widgetResizable=True)
        self._scrolled.setFrameShape(QScrollArea.Shape.NoFrame)
        self._scrolled.setWidget(form)
        self.addTab(column(QWidget(), self.edits_kept, self._scrolled), "Settings")
        self.addTab(self.sessions, "Sessions")
        self.edits_kept.hide()

    def show_settings(self) -> None:
        self.show()
        self.setCurrentIndex(0)

    def show_the_sampler(self) -> None:
        self.show_settings()
        self._form.sections[self._form.runtime].unfold()
        (field := self._form.runtime.inputs["sampling.sampler"]).setFocus()
        self.scroll_to(field)

    def scroll_to(self, field: QWidget) -> None:
        # Once the form has been laid out again.
        QTimer.singleShot(50, self, lambda: self._scrolled.ensureWidgetVisible(field))
