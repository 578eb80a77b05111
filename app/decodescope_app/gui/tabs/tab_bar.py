"""The row of tabs: those that apply to this run, and then the tools that have been opened."""

from PySide6.QtWidgets import QTabBar

from decodescope.analysis.speculation.acceptance import acceptance
from decodescope.session.session import Session
from decodescope_app.gui.widgets.basic import show_tab, tooltip

SESSION_TABS = {
    "Timing": "Where the time went.",
    "Grammar": "Where in the output the grammar took time, and which tokens it changed.",
    "Requests": "The latency of each request, and whether the latency limits were met.",
    "Speculation": "How many draft tokens were accepted, and whether that saved time.",
}


class TabBar(QTabBar):
    def __init__(self, tools: dict[str, str]) -> None:
        """Each tool's title, with what it is for."""
        super().__init__(drawBase=False, expanding=False, usesScrollButtons=False)
        self._indices: dict[str, int] = {}
        for title, purpose in (SESSION_TABS | tools).items():
            self._indices[title] = index = self.addTab(title)
            self.setTabToolTip(index, tooltip(purpose))
            show_tab(self, index, title == "Timing")

    @property
    def title(self) -> str:
        return self.tabText(self.currentIndex())

    def is_offered(self, title: str) -> bool:
        return self.isTabVisible(self._indices[title])

    def choose(self, title: str) -> None:
        self._offer(title, True)
        self.setCurrentIndex(self._indices[title])

    def offer_what_applies(self, session: Session | None) -> None:
        applies = {
            "Grammar": session and session.info.spec.grammar,
            "Requests": session and (len(session.requests) > 1 or session.info.spec.limits.given),
            "Speculation": session and (session.info.draft or acceptance(session)),
        }
        for title, is_offered in applies.items():
            if self.title == title and not is_offered:
                self.choose("Timing")
            self._offer(title, bool(is_offered))

    def withdraw(self, title: str) -> None:
        if self.title == title:
            self.choose("Timing")
        self._offer(title, False)

    def _offer(self, title: str, is_offered: bool) -> None:
        if self.is_offered(title) != is_offered:
            show_tab(self, self._indices[title], is_offered)
            self.updateGeometry()
