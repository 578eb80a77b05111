"""Fields that hold the latency limits, with a list of presets that fills them in."""

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QComboBox, QLineEdit

from decodescope.spec.declaration import Changes, validated
from decodescope.spec.groups.slo import SLO, SLO_PRESETS
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import Declared, nested
from decodescope_app.gui.form.fields import Fields


class LimitFields(Fields):
    changed = Signal()

    def __init__(self, settings: list[Declared]) -> None:
        super().__init__(settings)
        self._has_mlperf_rule = False
        for key, widget in self.inputs.items():
            if isinstance(widget, QComboBox) and key == "limits":
                widget.textActivated.connect(self._use_preset)
            elif isinstance(widget, QLineEdit) and key.startswith("limits."):
                widget.textEdited.connect(self._leave_preset)

    def values(self) -> Changes:
        values = {key: value for key, value in super().values().items() if key != "limits"}
        return values | ({"limits.mlperf_rule": True} if self._has_mlperf_rule else {})

    def fill(self, spec: RunSpec) -> None:
        super().fill(spec)
        self._has_mlperf_rule = spec.limits.mlperf_rule
        self.set_value(
            "limits", next((name for name, slo in SLO_PRESETS.items() if slo == spec.limits), None)
        )

    def slo(self) -> SLO:
        return validated(SLO, nested(self.values()).get("limits", {}))

    def _use_preset(self, name: str) -> None:
        preset = SLO_PRESETS.get(name, SLO())
        self._has_mlperf_rule = preset.mlperf_rule
        for limit in ("ttft_ms", "tpot_ms", "itl_ms"):
            self.set_value(f"limits.{limit}", getattr(preset, limit))
        self.changed.emit()

    def _leave_preset(self) -> None:
        self._has_mlperf_rule = False
        self.set_value("limits", None)
        self.changed.emit()
