"""Where the views of a run lie. The output and the findings are beside each of its tabs."""

from PySide6.QtCore import Qt, QTimer
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QVBoxLayout, QWidget

from decodescope_app.gui.panels.findings import FindingsView
from decodescope_app.gui.widgets.basic import column, split

_ACROSS, _DOWN = Qt.Orientation.Horizontal, Qt.Orientation.Vertical
# Of their column, the most that the findings take.
_FINDINGS_SHARE = 0.68
# Its table needs the whole width, so the findings lie beside the output.
_WIDE_TAB = "Requests"


class RunPage(QWidget):
    def __init__(
        self,
        summary: QWidget,
        tabs: dict[str, QWidget],
        output: QWidget,
        findings: FindingsView,
        inspector: QWidget,
    ) -> None:
        super().__init__()
        self._tabs, self._findings = tabs, findings
        self._tab: str | None = None
        pages = QVBoxLayout(middle := QWidget())
        pages.setContentsMargins(0, 0, 0, 0)
        for page in tabs.values():
            pages.addWidget(page)
        self._bottom = split(_ACROSS, {output: 2000})
        self._side = split(_DOWN, {findings: 1000, inspector: 2000})
        self._main = split(_DOWN, {middle: 7400, self._bottom: 2600})
        # The heights above and below, on the wide tab and on the others.
        self._heights = {True: [7800, 2200], False: [7400, 2600]}
        left = column(QWidget(), summary, self._main)
        whole = QVBoxLayout(self)
        whole.setContentsMargins(0, 0, 0, 0)
        whole.addWidget(split(_ACROSS, {left: 7400, self._side: 2600}))
        findings.hide()

    def show_tab(self, tab: str) -> None:
        if tab == self._tab:
            return
        was_wide, is_wide, self._tab = self._tab == _WIDE_TAB, tab == _WIDE_TAB, tab
        if is_wide != was_wide and self.isVisible():
            self._heights[was_wide] = self._main.sizes()
        for title, page in self._tabs.items():
            page.setVisible(title == tab)
        if is_wide != was_wide:
            self._side.setVisible(not is_wide)
            self._main.setSizes(self._heights[is_wide])
            if is_wide:
                self._bottom.addWidget(self._findings)
                self._bottom.setSizes([1000, 1000])
            else:
                self._side.insertWidget(0, self._findings)
        self.fit_findings()

    def make_room_below(self) -> None:
        """For a request's pages, which are long."""
        above, below = self._main.sizes()
        if below < (half := (above + below) // 2):
            self._main.setSizes([half, half])

    def fit_findings(self) -> None:
        self._findings.setVisible(bool(self._findings.findings))
        # Once they are laid out, and so know their lines.
        QTimer.singleShot(0, self, self._give_findings_their_height)

    def resizeEvent(self, event: QResizeEvent) -> None:
        self.fit_findings()

    def _give_findings_their_height(self) -> None:
        if self._findings.isVisible() and self._side.indexOf(self._findings) == 0:
            room = sum(self._side.sizes())
            height = min(self._findings.height_for_all(), round(room * _FINDINGS_SHARE))
            self._side.setSizes([height, room - height])
