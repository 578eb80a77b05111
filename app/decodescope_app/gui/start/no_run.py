"""Stands in for the views of a run while there is none: what to do, the wait, or the failure."""

from PySide6.QtWidgets import QFrame, QHBoxLayout, QPushButton, QVBoxLayout

from decodescope.formatting import excerpt, visible
from decodescope_app.gui.form.target import Target
from decodescope_app.gui.widgets.basic import label, row_of
from decodescope_app.gui.widgets.messages import ProgressBar
from decodescope_app.gui.workbench import Workbench

_LOCAL_STEPS = (
    "Write a prompt in Settings. To constrain the output, open a JSON Schema, a "
    "pydantic class or a GBNF under Grammar."
)
_NEXT_STEPS: dict[Target, str] = {
    "model": f"{_LOCAL_STEPS}\n\nThe run shows where each token's time went, what the grammar and "
    "the sampler did to the distribution, and anything that looks wrong.",
    "gguf": f"{_LOCAL_STEPS}\n\nThe run shows where each token's time went in llama.cpp, and which "
    "rules of the grammar cost the most.",
    "server": "Write a prompt in Settings, or choose a file of prompts. The run shows "
    "the time to the first token, and between tokens, of every request.\n\nTo find how many "
    "requests per second the server can take, choose Load under Tools.",
}
_WHAT_TO_POINT = (
    "Copy the line above into its environment, or enter that URL as its base URL. Then use it as "
    "you always do. Each request shows here as it passes.\n\nPress Stop to end the recording."
)
# A message can quote a long stretch of a grammar.
_LONGEST_MESSAGE = 1500


class NoRunView(QFrame):
    def __init__(self, workbench: Workbench) -> None:
        super().__init__()
        self.setObjectName("stage")
        self._workbench, self._start = workbench, workbench.run_start
        self.title = label(look="headline")
        self.text = label(wrap=True)
        self.step = label(look="title", wrap=True)
        self._bar = ProgressBar()
        self._elapsed = label(look="muted")
        self.run = QPushButton("Run")
        self.run.setObjectName("primary")
        self.cancel = QPushButton("Cancel")
        self.back = QPushButton("Back to the last run")
        self._lay_out()
        self.run.clicked.connect(self._go_on)
        self.cancel.clicked.connect(workbench.live.stop)
        self.back.clicked.connect(lambda: self._start.earlier_wanted.emit(self._start.earlier))
        self._start.changed.connect(self._show)
        workbench.form.picker.changed.connect(self._show)
        self._show()

    def _go_on(self) -> None:
        start = self._start
        (start.start_view_wanted if self._goes_back() else start.run_wanted).emit()

    def _goes_back(self) -> bool:
        return self._start.is_recording and self._start.phase != "idle"

    def _show(self) -> None:
        start = self._start
        is_loading = start.phase == "loading"
        title, text = {
            "idle": ("Ready to run", _NEXT_STEPS[self._workbench.form.picker.target]),
            "loading": ("Starting the run", start.detail),
            "failed": ("The run could not start", start.detail),
            "cancelled": ("The run was cancelled", "It had not begun, so nothing was saved."),
            "waiting": ("Waiting for the first request", start.detail or _WHAT_TO_POINT),
            "empty": ("Nothing was recorded", "No request with a prompt came."),
        }[start.phase]
        self.title.setText(title)
        self.text.setText(visible(excerpt(text, _LONGEST_MESSAGE), keep="\n"))
        if (look := "failure" if start.phase == "failed" else "") != self.text.objectName():
            self.text.setObjectName(look)
            self.text.style().polish(self.text)
        self.step.setText(visible(f"{start.progress.text}…"))
        self._bar.show_fraction(start.progress.fraction if is_loading else None)
        self._elapsed.setText(f"{start.seconds:.0f} s so far")
        for widget in (self.step, self._elapsed, self.cancel):
            widget.setVisible(is_loading)
        self.run.setText("Run" if start.phase == "idle" else "Run again")
        if self._goes_back():
            self.run.setText("Back")
        self.run.setVisible(start.phase in ("idle", "failed", "cancelled"))
        self.back.setVisible(start.phase in ("failed", "cancelled") and bool(start.earlier))

    def _lay_out(self) -> None:
        middle = QVBoxLayout()
        middle.setSpacing(10)
        middle.addStretch(2)
        for widget in (self.title, self.text, self.step, self._bar, self._elapsed):
            middle.addWidget(widget)
        middle.addWidget(row_of(self.run, self.cancel, self.back, None))
        middle.addStretch(3)
        row = QHBoxLayout(self)
        row.addStretch(1)
        row.addLayout(middle, 3)
        row.addStretch(1)
