"""The row of tabs: those about this run, and then the tools that stand alone."""

from PySide6.QtWidgets import QTabBar

from decodescope.session.info import RunInfo
from decodescope_app.gui.widgets.basic import show_tab, tooltip

SESSION_TABS = {
    "Timing": "Where the time of each decode step went.",
    "Grammar": "Where in the output the grammar took time, and which tokens it changed.",
    "Requests": "The latency of each request, and whether the latency limits were met.",
    "Speculation": "How many draft tokens were accepted, and whether that saved time.",
}


class GroupedTabBar(QTabBar):
    def __init__(self, tools: dict[str, str]) -> None:
        """Each tool's title, with what it is for."""
        super().__init__(drawBase=False, expanding=False, usesScrollButtons=False)
        self._indices: dict[str, int] = {}
        for caption, tabs in (("THIS RUN", SESSION_TABS), ("TOOLS", tools)):
            # The style sheet draws a disabled tab as a caption.
            self.setTabEnabled(self.addTab(caption), False)
            for title, purpose in tabs.items():
                self._indices[title] = self.addTab(title)
                self.setTabToolTip(self._indices[title], tooltip(purpose))
        self.choose("Timing")

    @property
    def title(self) -> str:
        return self.tabText(self.currentIndex())

    def choose(self, title: str) -> None:
        self.setCurrentIndex(self._indices[title])

    def offer_what_applies(self, info: RunInfo) -> None:
        spec = info.spec
        # Some servers tell that they speculate only by reporting draft tokens.
        may_speculate = info.draft or (info.server and info.server.speculates is not False)
        for title, applies in (("Grammar", spec.grammar), ("Speculation", may_speculate)):
            if self.title == title and not applies:
                self.choose("Timing")
            show_tab(self, self._indices[title], bool(applies))
        self.updateGeometry()
