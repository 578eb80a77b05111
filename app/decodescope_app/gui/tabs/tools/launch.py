"""Which flags a server should be started with."""

import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtWidgets import (
    QDialog,
    QDialogButtonBox,
    QFormLayout,
    QLineEdit,
    QWidget,
)

from decodescope.backends.launch.command import configurations, split_command
from decodescope.backends.launch.launcher import Launcher
from decodescope.errors import DecodescopeError
from decodescope.spec.declaration import validated
from decodescope.spec.groups.slo import SLO
from decodescope.spec.resolving import make_spec
from decodescope.spec.settings import with_values
from decodescope.studies.best_configuration.result import BestConfiguration
from decodescope.studies.best_configuration.wording import decide_best, describe_search
from decodescope.studies.experiment.cures import launch_each
from decodescope.studies.load_sweep.spec import for_made_up_prompts, make_load_spec
from decodescope_app.gui.panels.studies.decision import DecisionView
from decodescope_app.gui.state.run_thread import Work
from decodescope_app.gui.tabs.tools.tool_tab import ToolTab, choice_box, start_button
from decodescope_app.gui.widgets.basic import label, row_of, with_tooltip
from decodescope_app.gui.widgets.labels import Paragraph
from decodescope_app.gui.widgets.theme import Theme
from decodescope_app.gui.workbench import Workbench

_TRAFFIC = {
    "synthetic": "Synthetic prompts, at rising load",
    "settings": "The prompts in Settings, at rising load",
    "session": "The open session's requests, at their own times",
}
_HINT = (
    "decodescope starts your server once for each combination of the values, and sends each the "
    "same traffic. At rising load, it finds which carries the most within your limits. On a "
    "session's requests, it compares what their users would feel. Stop any server of your own "
    "first, so that these have its memory."
)


class LaunchTab(ToolTab):
    title = "Flags"
    purpose = "Starts your server with several values of its flags, and finds the best."
    result_type = BestConfiguration
    reads_settings = False

    def __init__(self, theme: Theme) -> None:
        super().__init__(theme)
        self.command = with_tooltip(
            QLineEdit(
                placeholderText="such as llama-server -m model.gguf --port {port} -np {slots}"
            ),
            "{port} stands for a free port, and each other name in braces for its values.",
        )
        self.values = with_tooltip(
            QLineEdit(placeholderText="such as slots=1,4"), "Separate several names with spaces."
        )
        self.ssh = QLineEdit(placeholderText="this computer")
        self.traffic = choice_box(_TRAFFIC)
        self.limits = {name: QLineEdit(placeholderText="none") for name in ("ttft", "tpot", "itl")}
        self.seconds = with_tooltip(
            QLineEdit(placeholderText="60 for each finalist"),
            "For the whole search at rising load.",
        )
        self.start = start_button("Start")
        self.decision, self._hint = DecisionView(theme), Paragraph(_HINT, "muted")
        limits: list[QWidget] = []
        for name, field in self.limits.items():
            field.setFixedWidth(64)
            limits += [label(name.upper()), field]
        form = QFormLayout(controls := QWidget())
        form.setContentsMargins(0, 0, 0, 0)
        form.addRow(label("Command"), self.command)
        form.addRow(label("Values"), row_of(self.values, label("ssh host"), self.ssh))
        form.addRow(
            label("Limits in ms"), row_of(*limits, label("Time limit in s"), self.seconds, None)
        )
        form.addRow(label("Traffic"), row_of(self.traffic, self.start, None))
        self.lay_out([controls, self._hint], self.decision, QWidget())

    def attach(self, workbench: Workbench) -> None:
        super().attach(workbench)
        self.start.clicked.connect(lambda: workbench.launch(self._work))

    def _work(self, _: Path) -> Work:
        # scipy is slow to import, and the first paint does not need it.
        from decodescope.studies.best_configuration.search import find_best
        from decodescope.studies.experiment.trials import run_launched

        words, launcher = split_command(self.command.text()), _launcher(self.ssh)
        options, seconds = _split(self.values.text()), self.seconds.text().strip() or None
        typed = {f"{name}_ms": field.text().strip() for name, field in self.limits.items()}
        limits = validated(SLO, {name: text for name, text in typed.items() if text})
        if (traffic := self.traffic.currentData()) == "session":
            if seconds:
                raise DecodescopeError("The time limit is for rising load. Clear it.")
            plan = launch_each(self.workbench.session(), words, options, limits)
            return partial(run_launched, launcher, plan)
        is_made_up = traffic == "synthetic"
        spec = make_spec(for_made_up_prompts({})) if is_made_up else self.workbench.form.spec()
        spec = with_values(spec, {"limits": limits}) if limits.given else spec
        asked = make_load_spec({"time_limit": seconds}, has_prompts=not is_made_up)
        budget = asked.time_limit if seconds else None
        return partial(find_best, launcher, spec, asked, configurations(words, options), budget)

    def show_result(self, result: BestConfiguration | None) -> None:
        self._hint.setVisible(not result)
        facts = describe_search(result) if result and result.is_finished else {}
        self.decision.show_decision(decide_best(result) if result else None, facts)


class CommandDialog(QDialog):
    """Asks for the command that starts the user's server, since a session never supplies one."""

    def __init__(
        self, parent: QWidget, workbench: Workbench, use: Callable[[list[str], Launcher], None]
    ) -> None:
        super().__init__(parent)
        self.setWindowTitle("Try the cure")
        self.setMinimumWidth(640)
        self.command = QLineEdit(workbench.server_command)
        self.command.setPlaceholderText("such as llama-server -m model.gguf")
        self.ssh = QLineEdit(workbench.server_host, placeholderText="this computer")
        purpose = (
            "Which command starts your server? decodescope runs it on a free port, with and "
            "without the cure, and sends both this session's requests. Stop your own server first, "
            "if there is no memory for two."
        )
        self._problem = label(look="failure", wrap=True)
        kinds = QDialogButtonBox.StandardButton
        buttons = QDialogButtonBox(kinds.Ok | kinds.Cancel)
        form = QFormLayout(self)
        form.addRow(label(purpose, wrap=True))
        form.addRow(label("Command"), self.command)
        form.addRow(label("ssh host"), self.ssh)
        form.addRow(self._problem)
        form.addRow(buttons)
        self._workbench, self._use = workbench, use
        buttons.accepted.connect(self.accept)
        buttons.rejected.connect(self.reject)
        self.finished.connect(self.deleteLater)

    def accept(self) -> None:
        workbench = self._workbench
        workbench.server_command, workbench.server_host = self.command.text(), self.ssh.text()
        try:
            words, launcher = split_command(self.command.text()), _launcher(self.ssh)
        except DecodescopeError as error:
            self._problem.setText(str(error))
            return
        super().accept()
        self._use(words, launcher)


def _launcher(ssh: QLineEdit) -> Launcher:
    return Launcher(ssh.text().strip() or None)


def _split(values: str) -> list[str]:
    try:
        return shlex.split(values.replace("\\", "\\\\"))
    except ValueError as error:
        raise DecodescopeError(f"Cannot read the values: {error}.") from error
