"""Fields that hold the latency limits, with a list of presets that fills them in."""

from typing import Any

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QComboBox, QLineEdit

from decodescope.spec.run_spec import SLO, SLO_PRESETS, validated
from decodescope_app.gui.form.fields import Field, Fields, nested


class LimitFields(Fields):
    changed = Signal()

    def __init__(self, fields: dict[str, Field]) -> None:
        super().__init__(fields)
        for name, widget in self.inputs.items():
            if isinstance(widget, QComboBox):
                widget.textActivated.connect(self._use_preset)
            elif isinstance(widget, QLineEdit) and name.startswith("limits."):
                widget.textEdited.connect(self._leave_preset)

    def texts(self) -> dict[str, Any]:
        return {name: text for name, text in super().texts().items() if name != "preset"}

    def limits(self) -> SLO:
        return validated(SLO, nested(self.texts().items()).get("limits", {}))

    def _use_preset(self, name: str) -> None:
        for limit, value in SLO_PRESETS.get(name, SLO()):
            self.set_text(f"limits.{limit}", value)
        self.changed.emit()

    def _leave_preset(self) -> None:
        self.set_text("preset", "")
        self.changed.emit()
