"""What a run on a server needs beside its URL: a model and a key."""

from contextlib import suppress

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QComboBox, QGridLayout, QLineEdit, QMessageBox, QWidget

from decodescope.backends.server.link.address import Address
from decodescope.backends.server.server import Server
from decodescope.errors import DecodescopeError
from decodescope.formatting import visible
from decodescope.spec.declaration import Changes
from decodescope_app.gui.widgets.basic import label, link_button, plain_question, with_tooltip


class ServerFields(QWidget):
    defaults_changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        # As it was typed, so it may hold a password.
        self._typed = ""
        self.is_in_use = False
        # It was taken from a session, and the user has not yet agreed to contact it.
        self.is_unconfirmed = False
        # The sampler settings that the server uses for this model, once it has told them.
        self.defaults: Changes = {}
        self.model = with_tooltip(
            QComboBox(editable=True), "One of the models that the server lists."
        )
        self.model.setSizeAdjustPolicy(
            QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon
        )
        if editor := self.model.lineEdit():
            editor.setPlaceholderText("the server's only model")
        self.key = QLineEdit(placeholderText="none", echoMode=QLineEdit.EchoMode.Password)
        with_tooltip(
            self.key, "The key is never saved, and is cleared when the URL's host changes."
        )
        self.list_models = link_button("List models")
        grid = QGridLayout(self)
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setVerticalSpacing(1)
        grid.addWidget(label("Model name", "muted"), 0, 0)
        grid.addWidget(with_tooltip(self.list_models, "Ask for its models and its defaults."), 0, 1)
        grid.addWidget(label("API key", "muted"), 0, 2)
        grid.addWidget(self.model, 1, 0, 1, 2)
        grid.addWidget(self.key, 1, 2)
        grid.setColumnStretch(0, 2)
        grid.setColumnStretch(2, 1)
        self.model.currentTextChanged.connect(lambda: self.show_defaults({}))

    @property
    def url(self) -> str:
        """Fit to save and to show. Empty if it cannot be read, or if no server is chosen."""
        return _without_secrets(self._typed) if self.is_in_use else ""

    def set_url(self, text: str) -> None:
        if text == self._typed:
            return
        earlier, url = _without_secrets(self._typed), _without_secrets(text)
        self._typed, self.is_unconfirmed = text, False
        if url != earlier:
            self.model.clear()
            self.show_defaults({})
        if url.split("/")[:3] != earlier.split("/")[:3]:
            self.key.clear()

    def offer(self, server: Server) -> None:
        if server.models and server.url == self.url:
            chosen = self.model.currentText()
            self.model.clear()
            self.model.addItems(list(map(visible, server.models)))
            self.model.setCurrentText(chosen)
            self.show_defaults(server.defaults)

    def show_defaults(self, defaults: Changes) -> None:
        self.defaults = defaults
        self.defaults_changed.emit()

    def server(self) -> Server | None:
        """None if the user will not have it contacted."""
        if not self._typed:
            raise DecodescopeError("Enter the server's URL in Settings.")
        server = Server(self._typed, self.key.text() or None)
        if self.is_unconfirmed:
            text = f"This URL came from a saved session. Send requests to {server.url}?"
            if (
                plain_question("Contact the server", text, self).exec()
                != QMessageBox.StandardButton.Yes
            ):
                return None
            self.is_unconfirmed = False
        return server


def _without_secrets(url: str) -> str:
    with suppress(DecodescopeError):
        return Address(url).url
    return ""
