"""One request's output, with its prompt and the controls that move about it."""

from PySide6.QtCore import QSignalBlocker, Qt, Signal
from PySide6.QtWidgets import QApplication, QSpinBox

from decodescope.analysis.requests.outputs import request_reports
from decodescope.formatting import excerpt, show_spaces
from decodescope.session.session import Session
from decodescope_app.gui.panels.output.request_pages import OUTPUT, RequestPages
from decodescope_app.gui.panels.output.search import SearchBox
from decodescope_app.gui.panels.output.tints import TINTS, tints_for
from decodescope_app.gui.panels.output.token_area import PAGE_TOKENS, TokenArea
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.widgets.basic import (
    Card,
    DropDown,
    link_button,
)
from decodescope_app.gui.widgets.labels import ElidedLabel, Legend
from decodescope_app.gui.widgets.theme import Theme


class OutputView(Card):
    token_clicked = Signal(int)
    request_found = Signal(int)

    def __init__(self, theme: Theme) -> None:
        super().__init__(
            "Output",
            "Hover over a token to read it out, and click it to select it. The tint is stronger "
            "the less likely the token was, the more probability the grammar masked, or the longer "
            "it took.\nAccepted draft tokens are green, or pink if only the relaxed rule accepted "
            "them. Rejected ones are struck out. The token that replaced them is yellow, or red if "
            "the grammar rejected them.",
        )
        self.area = TokenArea(theme)
        self.pages = RequestPages()
        self.tint = DropDown(TINTS)
        self.legend = Legend()
        self._usual_tint = self.tint.value
        copy = link_button("Copy")
        self.request = QSpinBox(prefix="request ")
        self.request.setKeyboardTracking(False)
        self.heading.addWidget(self.request)
        self.prompt = ElidedLabel("muted", Qt.TextElideMode.ElideLeft)
        self._heading_is_for: object = None
        self.heading.addWidget(self.prompt, 1)
        self.search = SearchBox()
        self.earlier, self.later = link_button("‹ Earlier"), link_button("Later ›")
        for widget in (self.search, self.earlier, self.later, self.tint, self.pages.buttons, copy):
            self.heading.addWidget(widget)
        self.search.token_found.connect(self.token_clicked)
        self.area.token_clicked.connect(self.token_clicked)
        self.earlier.clicked.connect(lambda: self._turn_to(self.area.page * PAGE_TOKENS - 1))
        self.later.clicked.connect(lambda: self._turn_to((self.area.page + 1) * PAGE_TOKENS))
        self.search.token_found.connect(lambda: self.pages.choose(OUTPUT))
        self.search.request_found.connect(self._show_match)
        self.pages.tabs.currentChanged.connect(self._show_the_page)
        self.body.addWidget(self.pages.controls)
        self.body.addWidget(self.legend)
        self.body.addWidget(self.area, 1)
        self.body.addWidget(self.pages, 1)
        self.tint.changed.connect(lambda: self.show_frame(self.area.frame))
        copy.clicked.connect(self._copy)

    def show_frame(self, frame: Frame | None) -> None:
        # The requests grow in number, and a later turn gets its prompt only as it starts.
        shown = frame and (
            id(frame.session.info),
            frame.session.info.started,
            frame.request,
            len(frame.session.requests),
            len(frame.session.tables["later_prompts"]),
        )
        if shown != self._heading_is_for:
            self._heading_is_for = shown
            self._show_heading(frame)
        self.area.show_tokens(frame, self.tint.value)
        self.legend.show_entries(legend := self.area.tints.legend)
        self.legend.setVisible(bool(legend) and self.pages.title == OUTPUT)
        self.search.use(frame.session if frame else None)
        length = len(frame.output) if frame else 0
        self.earlier.setVisible(self.area.page > 0)
        self.later.setVisible(length > (self.area.page + 1) * PAGE_TOKENS)

    def _show_the_page(self) -> None:
        self.legend.hide()
        for widget in (self.area, self.tint):
            widget.setVisible(self.pages.title == OUTPUT)

    def _show_match(self, request: int, title: str) -> None:
        self.request_found.emit(request)
        self.pages.choose(title)
        self.pages.mark(self.search.text.text())

    def _show_heading(self, frame: Frame | None) -> None:
        count = len(frame.session.requests) if frame else 1
        self.request.setVisible(count > 1)
        with QSignalBlocker(self.request):
            self.request.setMaximum(count - 1)
            self.request.setSuffix(f" (0 to {count - 1:,})")
            self.request.setValue(frame.request if frame else 0)
        prompt = frame.session.prompt_text(frame.request) if frame else ""
        self.prompt.show_text(prompt and f"Prompt: {show_spaces(excerpt(prompt, 1500))}")

    def choose_tint_for(self, session: Session) -> None:
        """One that the user has chosen stays, if this session has it."""
        offered = tints_for(session)
        if self.tint.value == self._usual_tint:
            self.tint.choose(offered[0])
        self.tint.offer(offered)
        self._usual_tint = offered[0]

    def _turn_to(self, position: int) -> None:
        if frame := self.area.frame:
            self.token_clicked.emit(int(frame.output[position]))

    def _copy(self) -> None:
        if self.pages.title != OUTPUT:
            QApplication.clipboard().setText(self.pages.text)
        elif frame := self.area.frame:
            QApplication.clipboard().setText(
                request_reports(frame.session, [frame.request])[0].text
            )
