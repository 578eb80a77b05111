"""Starts the engine process while the user reads, since its imports take seconds."""

from importlib.util import find_spec

from PySide6.QtCore import QObject

from decodescope_app.gui.workbench import Workbench


class Preloader(QObject):
    def __init__(self, workbench: Workbench) -> None:
        super().__init__(workbench)
        self._form, self._live = workbench.form, workbench.live
        self._is_unused = False
        self._form.picker.changed.connect(self._stop_for_a_server)
        for button in self._form.picker.buttons.values():
            button.clicked.connect(self.start)
        workbench.launched.connect(self._keep)

    def start(self) -> None:
        """Only on this computer: no other host is contacted until the user asks for a run."""
        engine = self._live.engine
        runs_here = not (self._form.server.is_in_use or any(self._form.location()))
        is_idle = not self._live.busy and engine.pid is None and not any(engine.location)
        if runs_here and is_idle and find_spec("torch"):
            engine.preload()
            self._is_unused = True

    def _keep(self) -> None:
        self._is_unused = False

    def _stop_for_a_server(self) -> None:
        """Its imports would take CPU time from a server on this computer."""
        if self._is_unused and self._form.server.is_in_use:
            self._live.engine.close()
            self._is_unused = False
