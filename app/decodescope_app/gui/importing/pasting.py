"""Takes another tool's settings from the clipboard, or from a box in which they can be edited."""

from PySide6.QtCore import QEvent, QObject
from PySide6.QtGui import QKeyEvent, QKeySequence, QShortcut
from PySide6.QtWidgets import QApplication, QDialog, QDialogButtonBox, QVBoxLayout, QWidget

from decodescope.errors import DecodescopeError
from decodescope.formatting import visible
from decodescope.spec.pasted.reading import KINDS, is_pasted, read_pasted
from decodescope_app.gui.form.setup_form import SetupForm
from decodescope_app.gui.importing.filling import take_pasted
from decodescope_app.gui.widgets.basic import label
from decodescope_app.gui.widgets.text_editor import TextEditor
from decodescope_app.gui.widgets.theme import fixed_font

_EXAMPLE = "llama-cli -m model.gguf --min-p 0.05 --dry-multiplier 0.8 --xtc-probability 0.5"


class Pasting(QObject):
    """The paste key works outside the fields and in Model. In a prompt, a command is just text."""

    def __init__(self, window: QWidget, form: SetupForm) -> None:
        super().__init__(window)
        self._window, self._form = window, form
        shortcut = QShortcut(QKeySequence.StandardKey.Paste, window)
        shortcut.activated.connect(lambda: self.take(_clipboard()))
        form.model.installEventFilter(self)
        form.paste.clicked.connect(self._ask)

    def take(self, text: str) -> None:
        """A text that is refused is shown with the reason, to be fixed."""
        try:
            take_pasted(self._form, read_pasted(text))
        except DecodescopeError as error:
            PasteDialog(self._window, self._form, text if is_pasted(text) else "", error).open()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        is_paste = (
            isinstance(event, QKeyEvent)
            and event.type() == QEvent.Type.KeyPress
            and event.matches(QKeySequence.StandardKey.Paste)
        )
        if is_paste and is_pasted(text := _clipboard()):
            self.take(text)
            return True
        return False

    def _ask(self) -> None:
        text = _clipboard()
        PasteDialog(self._window, self._form, text if is_pasted(text) else "").open()


class PasteDialog(QDialog):
    def __init__(
        self, parent: QWidget, form: SetupForm, text: str, refusal: DecodescopeError | None = None
    ) -> None:
        super().__init__(parent)
        self.setWindowTitle("Paste settings")
        self._form = form
        self.text = TextEditor(_EXAMPLE)
        self.text.setFont(fixed_font())
        self.text.set_value(text)
        self.refusal = label(look="error", wrap=True)
        buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Cancel)
        buttons.addButton("Use these settings", QDialogButtonBox.ButtonRole.AcceptRole)
        buttons.accepted.connect(self.accept)
        buttons.rejected.connect(self.reject)
        self.finished.connect(self.deleteLater)
        hint = f"Paste {KINDS}. Nothing in it is run, and no address in it is contacted."
        layout = QVBoxLayout(self)
        for widget in (label(hint, wrap=True), self.text, self.refusal, buttons):
            layout.addWidget(widget)
        self._show(refusal)
        self.resize(680, 380)
        self.text.setFocus()

    def accept(self) -> None:
        try:
            take_pasted(self._form, read_pasted(self.text.value()))
        except DecodescopeError as error:
            self._show(error)
        else:
            super().accept()

    def _show(self, refusal: DecodescopeError | None) -> None:
        self.refusal.setText(visible(str(refusal or "")))
        self.refusal.setVisible(refusal is not None)


def _clipboard() -> str:
    return QApplication.clipboard().text()
