"""A group of fields that folds away."""

from collections.abc import Callable, Sequence

from PySide6.QtWidgets import QToolButton, QVBoxLayout, QWidget

from decodescope.formatting import listed
from decodescope_app.gui.form.fields import Fields
from decodescope_app.gui.widgets.basic import label, row_of, tooltip


class Section(QWidget):
    """Only the user unfolds it. Its heading counts the settings that are not at their defaults."""

    def __init__(
        self,
        title: str,
        fields: Fields,
        above: Sequence[QWidget] = (),
        more_changes: Callable[[], list[str]] = list,
    ) -> None:
        """`more_changes` names those of the widgets `above` the fields that are changed."""
        super().__init__()
        self._title, self.fields, self._more_changes = title, fields, more_changes
        self.button = QToolButton()
        self.button.setCheckable(True)
        self.button.setObjectName("section")
        self.count = label(look="count")
        self._body = QWidget()
        body = QVBoxLayout(self._body)
        body.setContentsMargins(0, 0, 0, 6)
        body.setSpacing(2)
        for widget in (*above, fields):
            body.addWidget(widget)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(1)
        layout.addWidget(row_of(self.button, None, self.count))
        layout.addWidget(self._body)
        self.button.toggled.connect(self._show)
        fields.edited.connect(self.count_changes)
        fields.rearranged.connect(self.count_changes)
        self._show(False)

    def unfold(self) -> None:
        self.button.setChecked(True)

    def count_changes(self) -> None:
        changed = [*self._more_changes(), *self.fields.changed_labels()]
        self.count.setText(f"{len(changed)} set" if changed else "")
        self.count.setToolTip(tooltip(f"Not at the default: {listed(changed)}.") if changed else "")

    def _show(self, shown: bool) -> None:
        self.button.setText(f"{'▾' if shown else '▸'} {self._title}")
        self._body.setVisible(shown)
