"""The ranked list of what is wrong with a run."""

from PySide6.QtCore import QSize, Qt, Signal
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QGridLayout, QScrollArea, QSizePolicy, QWidget

from decodescope.analysis.findings import Finding
from decodescope.formatting import visible
from decodescope_app.gui.widgets.basic import label, link_button, shrinkable, with_tooltip

_TALLEST = 96


class FindingsView(QScrollArea):
    shown = Signal(object)
    tried = Signal(object)
    optimised = Signal()

    def __init__(self) -> None:
        super().__init__(widgetResizable=True)
        self.setObjectName("findings")
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Fixed)
        self.findings: list[Finding] = []
        self.hide()

    def sizeHint(self) -> QSize:
        page = self.widget()
        return QSize(100, min(_TALLEST, page.heightForWidth(self.width() - 20) + 2) if page else 0)

    def minimumSizeHint(self) -> QSize:
        return self.sizeHint()

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self.updateGeometry()

    def show_findings(self, findings: list[Finding]) -> None:
        self.findings = findings
        grid = QGridLayout(page := QWidget())
        grid.setContentsMargins(8, 3, 4, 3)
        grid.setVerticalSpacing(2)
        grid.setHorizontalSpacing(3)
        grid.setColumnStretch(1, 1)
        top = Qt.AlignmentFlag.AlignTop
        for row, finding in enumerate(findings):
            grid.addWidget(label(f"{row + 1}.", "title"), row, 0, top)
            grid.addWidget(shrinkable(label(visible(finding.message), wrap=True)), row, 1, top)
            if finding.tokens or finding.requests:
                show = with_tooltip(link_button("Show"), "List the tokens concerned.")
                show.clicked.connect(lambda _=False, own=finding: self.shown.emit(own))
                grid.addWidget(show, row, 2, top)
            if finding.variants:
                hint = f"Run it with {' and with '.join(finding.variants)}, and compare."
                attempt = with_tooltip(link_button("Try it"), hint)
                attempt.clicked.connect(lambda _=False, own=finding: self.tried.emit(own))
                grid.addWidget(attempt, row, 3, top)
            if finding.can_optimise:
                hint = "Rewrite the grammar to be faster on this engine, with the same language."
                optimise = with_tooltip(link_button("Optimise"), hint)
                optimise.clicked.connect(self.optimised)
                grid.addWidget(optimise, row, 4, top)
        self.setWidget(page)
        page.setAutoFillBackground(False)
        self.viewport().setAutoFillBackground(False)
        self.updateGeometry()
