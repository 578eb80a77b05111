"""The settings and the saved sessions, beside the views."""

from PySide6.QtCore import QSettings, Qt, QTimer, Signal
from PySide6.QtWidgets import QFrame, QScrollArea, QStackedWidget, QVBoxLayout, QWidget

from decodescope_app.gui.form.setup_form import SetupForm
from decodescope_app.gui.sessions.panel import SessionsPanel
from decodescope_app.gui.widgets.basic import column, label, link_button

WIDTH = 340


class SideBar(QStackedWidget):
    # With the page that is now showing, or "" if it has folded away.
    changed = Signal(str)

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
        settings_page = column(QWidget(), self.edits_kept, self._scrolled)
        self._pages = {"Settings": settings_page, "Sessions": self.sessions}
        for page in self._pages.values():
            self.addWidget(page)
        self.page = "Settings"
        self.edits_kept.hide()

    def show_page(self, page: str) -> None:
        self.page = page
        self.setVisible(bool(page))
        if page:
            self.setCurrentWidget(self._pages[page])
        self.changed.emit(page)

    def toggle(self, page: str) -> None:
        self.show_page("" if page == self.page else page)

    def show_settings(self) -> None:
        self.show_page("Settings")

    def fold_settings(self) -> None:
        if self.page == "Settings":
            self.show_page("")

    def show_the_sampler(self) -> None:
        self.show_settings()
        self._form.sections[self._form.runtime].unfold()
        (field := self._form.runtime.inputs["sampling.sampler"]).setFocus()
        self.scroll_to(field)

    def scroll_to(self, field: QWidget) -> None:
        # Once the form has been laid out again.
        QTimer.singleShot(50, self, lambda: self._scrolled.ensureWidgetVisible(field))
