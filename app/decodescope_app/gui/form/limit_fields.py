"""Fields that hold the latency limits, with a list of presets that fills them in."""

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QComboBox, QLineEdit

from decodescope.spec.declaration import Changes, validated
from decodescope.spec.settings import Declared, nested
from decodescope.spec.slo import SLO, SLO_PRESETS
from decodescope_app.gui.form.fields import Fields


class LimitFields(Fields):
    changed = Signal()

    def __init__(self, settings: list[Declared]) -> None:
        super().__init__(settings)
        for key, widget in self.inputs.items():
            if isinstance(widget, QComboBox) and key == "limits":
                widget.textActivated.connect(self._use_preset)
            elif isinstance(widget, QLineEdit) and key.startswith("limits."):
                widget.textEdited.connect(self._leave_preset)

    def values(self) -> Changes:
        return {key: value for key, value in super().values().items() if key != "limits"}

    def slo(self) -> SLO:
        return validated(SLO, nested(self.values()).get("limits", {}))

    def _use_preset(self, name: str) -> None:
        for limit, value in SLO_PRESETS.get(name, SLO()):
            self.set_value(f"limits.{limit}", value)
        self.changed.emit()

    def _leave_preset(self) -> None:
        self.set_value("limits", None)
        self.changed.emit()
