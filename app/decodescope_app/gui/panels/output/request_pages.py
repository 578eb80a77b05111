"""A server's request in full, page by page, in the place of its output."""

from PySide6.QtCore import Signal
from PySide6.QtGui import QTextOption
from PySide6.QtWidgets import QApplication, QPlainTextEdit, QTabBar

from decodescope.errors import DecodescopeError
from decodescope.formatting import excerpt, visible
from decodescope.presentation.request import PAGES, as_curl, request_page
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.widgets.basic import link_button, row_of, tooltip, with_tooltip
from decodescope_app.gui.widgets.theme import fixed_font

OUTPUT = "Output"
# Qt takes seconds to lay out more.
_MOST_CHARACTERS = 600_000


class RequestPages(QPlainTextEdit):
    profile_wanted = Signal(int)
    said = Signal(str)

    def __init__(self) -> None:
        super().__init__(readOnly=True)
        self.setFont(fixed_font(12))
        self.setWordWrapMode(QTextOption.WrapMode.WrapAtWordBoundaryOrAnywhere)
        self.setMinimumHeight(20)
        self.tabs = QTabBar(drawBase=False, expanding=False, usesScrollButtons=False)
        self.tabs.addTab(OUTPUT)
        for title, page in PAGES.items():
            self.tabs.setTabToolTip(self.tabs.addTab(title), tooltip(page.purpose))
        self.curl = link_button("Copy as curl")
        self.profile = with_tooltip(
            link_button("Profile this request"),
            "Put it in Settings, for its probabilities, its grammar's cost or a local run.",
        )
        self.controls = row_of(self.tabs, None)
        self.buttons = row_of(self.curl, self.profile)
        self._frame: Frame | None = None
        self._shown: object = None
        self.text = ""
        self.tabs.currentChanged.connect(lambda: self.show_frame(self._frame))
        self.curl.clicked.connect(self._copy_as_curl)
        self.profile.clicked.connect(self._ask_to_profile)
        self.controls.hide()
        self.buttons.hide()
        self.hide()

    @property
    def title(self) -> str:
        return self.tabs.tabText(self.tabs.currentIndex())

    def choose(self, title: str) -> None:
        self.tabs.setCurrentIndex([OUTPUT, *PAGES].index(title))

    def show_frame(self, frame: Frame | None) -> None:
        self._frame = frame
        applies = bool(frame and frame.whole.info.observed.text and _has_bodies(frame))
        self.controls.setVisible(applies)
        if not applies:
            self.choose(OUTPUT)
        for widget in (self, self.buttons):
            widget.setVisible(self.title != OUTPUT)
        if not frame or self.title == OUTPUT:
            return
        text = request_page(frame.whole, frame.request, self.title)
        shown = frame.whole.info.started, frame.request, self.title
        if (text, shown) != (self.text, self._shown):
            place = self.verticalScrollBar().value() if shown == self._shown else 0
            self.text, self._shown = text, shown
            self.setPlainText(visible(excerpt(text, _MOST_CHARACTERS), keep="\n\t"))
            self.verticalScrollBar().setValue(place)

    def mark(self, text: str) -> None:
        self.moveCursor(self.textCursor().MoveOperation.Start)
        self.find(text)

    def _ask_to_profile(self) -> None:
        if self._frame:
            self.profile_wanted.emit(self._frame.request)

    def _copy_as_curl(self) -> None:
        assert self._frame
        try:
            QApplication.clipboard().setText(as_curl(self._frame.whole, self._frame.request))
        except DecodescopeError as error:
            self.said.emit(str(error))
        else:
            self.said.emit("Copied the command. Add a key if the server wants one.")


def _has_bodies(frame: Frame) -> bool:
    return bool(frame.whole.tables["sends"]["body"].any())
