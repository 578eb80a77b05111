"""Whether speculation paid, and why."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QPushButton, QWidget

from decodescope.presentation.speculation import describe_speculation
from decodescope_app.gui.panels.speculation_plots import speculation_plots
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.widgets.basic import column, split, with_tooltip
from decodescope_app.gui.widgets.labels import FactsCard
from decodescope_app.gui.widgets.theme import Theme


class SpeculationTab(QWidget):
    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self.check = with_tooltip(
            QPushButton("Check draft lengths"),
            "Time plain decoding against the predicted best draft length and its neighbours.",
        )
        self.facts = FactsCard(self.check)
        self.plots = speculation_plots(theme)
        by_position, lengths, rounds, prediction = self.plots
        accepted = split(Qt.Orientation.Vertical, {by_position: 1000, lengths: 1000})
        widths: dict[QWidget, int] = {accepted: 1000, rounds: 1200, prediction: 1000}
        column(self, self.facts, split(Qt.Orientation.Horizontal, widths))

    def show_frame(self, frame: Frame | None) -> None:
        facts = describe_speculation(frame.part) if frame else {}
        is_served = bool(frame and frame.whole.info.server)
        self.facts.show_facts(facts, "No draft tokens so far.")
        # A server's draft length is fixed when it starts.
        self.check.setVisible(not is_served)
        self.check.setEnabled(bool(facts))
        for plot in self.plots:
            plot.setVisible(plot.applies_to(frame))
            plot.show_frame(frame)
