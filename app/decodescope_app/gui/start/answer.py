"""The page beside the start view's questions: what will happen, its fields and its buttons."""

from collections.abc import Callable, Mapping, Sequence

from PySide6.QtWidgets import QFormLayout, QFrame, QPushButton, QVBoxLayout, QWidget

from decodescope_app.gui.widgets.basic import label, row_of


class Answer(QFrame):
    def lay_out(
        self,
        title: str,
        purpose: str,
        fields: Mapping[str, QWidget],
        buttons: Sequence[QPushButton],
    ) -> "Answer":
        """The first button is the usual one."""
        self.setObjectName("stage")
        self.button = buttons[0]
        self.button.setObjectName("primary")
        form = QFormLayout()
        for name, field in fields.items():
            form.addRow(label(name, "muted"), field)
            field.setAccessibleName(name)
        column = QVBoxLayout(self)
        column.setContentsMargins(22, 18, 22, 20)
        column.setSpacing(12)
        column.addWidget(label(title, "figure"))
        column.addWidget(label(purpose, wrap=True))
        column.addLayout(form)
        column.addWidget(row_of(*buttons, None))
        column.addStretch()
        return self


def answer_button(text: str, react: Callable[[], None]) -> QPushButton:
    button = QPushButton(text, autoDefault=True)
    button.setObjectName("secondary")
    button.clicked.connect(lambda: react())
    return button
