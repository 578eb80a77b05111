"""Asks for a flashinfer-bench solution, its workloads, and where its Trace records go."""

from collections.abc import Callable
from typing import Any

from PySide6.QtWidgets import (
    QDialog,
    QDialogButtonBox,
    QFileDialog,
    QFormLayout,
    QLineEdit,
    QWidget,
)

from decodescope.backends.local.engine import Engine
from decodescope.errors import DecodescopeError
from decodescope.files import check_target, expand_home
from decodescope.spec.declaration import validated
from decodescope.studies.sampler_check.contract import SamplerCheckSpec
from decodescope.studies.solution_check.batch_checks import run_solution_check
from decodescope.studies.solution_check.solution import read_solution
from decodescope.studies.solution_check.trace import write_traces
from decodescope.studies.solution_check.workloads import batches_for, with_time_for
from decodescope_app.gui.widgets.basic import label, link_button, row_of


class SolutionDialog(QDialog):
    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Verify a flashinfer-bench solution")
        self.setMinimumWidth(560)
        self._form = QFormLayout(self)
        self.solution = self._add_file("Solution", "A Python or Triton solution", "*.json")
        self.workloads = self._add_file("Workloads", "Without a file, the built-in rows", "*.jsonl")
        self.trace = self._add_file("Trace", "A new file for the records, if wanted", "*.jsonl")
        self.seconds = QLineEdit(placeholderText="auto")
        self._form.addRow("Time limit", row_of(self.seconds, label("s, for all the draws"), None))
        self._form.addRow(label("This runs the solution's code with your rights.", wrap=True))
        buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Cancel)
        verify = buttons.addButton("Verify", QDialogButtonBox.ButtonRole.AcceptRole)
        verify.setDefault(True)
        self.solution.textChanged.connect(lambda text: verify.setEnabled(bool(text.strip())))
        verify.setEnabled(False)
        buttons.accepted.connect(self.accept)
        buttons.rejected.connect(self.reject)
        self._form.addRow(buttons)

    def _add_file(self, title: str, hint: str, pattern: str) -> QLineEdit:
        field, browse = QLineEdit(placeholderText=hint), link_button("Browse…")

        def choose() -> None:
            ask = (
                QFileDialog.getSaveFileName if field is self.trace else QFileDialog.getOpenFileName
            )
            options = QFileDialog.Option.DontConfirmOverwrite
            if name := ask(self, title, field.text(), f"{title} ({pattern})", options=options)[0]:
                field.setText(name)

        browse.clicked.connect(choose)
        self._form.addRow(title, row_of(field, browse))
        return field


def ask_for_solution(
    parent: QWidget, engine: Engine, settings: dict[str, Any]
) -> Callable[..., object] | None:
    """None if the user cancels. The dialog is kept, so that an edited solution is soon retried."""
    dialog = parent.findChild(SolutionDialog) or SolutionDialog(parent)
    if not dialog.exec():
        return None
    file, workloads, trace = (
        expand_home(text) if (text := field.text().strip()) else None
        for field in (dialog.solution, dialog.workloads, dialog.trace)
    )
    assert file
    solution = read_solution(file)
    seconds = dialog.seconds.text().strip()
    entered = {"sampler": str(file)} | ({"seconds": seconds} if seconds else {})
    spec = validated(SamplerCheckSpec, settings | entered)
    if trace and not workloads:
        raise DecodescopeError("A Trace record names its workload. Choose a workload file too.")
    if trace and trace.exists():
        raise DecodescopeError(f"{trace} already exists. Choose another name for the records.")
    if trace:
        check_target(trace, overwrite=False)

    def work(**hooks: Any) -> object:
        batches, source = batches_for(solution, workloads, spec.seed, {})
        timed = spec if seconds else with_time_for(spec, batches)
        result = run_solution_check(engine.location, timed, solution, batches, source, **hooks)
        if result and trace:
            write_traces(result, trace, overwrite=False)
        return result

    return work
