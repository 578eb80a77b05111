"""The window's actions, and the replay controls."""

from PySide6.QtCore import QSignalBlocker, QSize, Qt
from PySide6.QtGui import QAction, QKeySequence
from PySide6.QtWidgets import QComboBox, QDialog, QMenu, QSlider, QToolBar, QToolButton, QWidget

from decodescope_app.gui.state.playhead import Playhead
from decodescope_app.gui.widgets.basic import fact_grid, label, with_tooltip
from decodescope_app.gui.widgets.theme import Theme

_KEYS = {
    "W, S, the wheel": "Zoom in, zoom out",
    "A, D, Shift+drag": "Move left, move right",
    "Drag": "On a plot, select a range for every statistic; on a histogram, list those tokens",
    "F": "Fit the selected range, or else the whole run",
    "Double click": "Clear the range and the zoom",
    "T": "Switch the axis between tokens and time",
    ", and .": "One step back or on; one token, if you have selected one",
    "N": "Go to the next outlier",
    "Space": "Play or pause",
    "Home, End": "Go to the start, the end",
    "Ctrl+F": "Search the outputs",
    "Ctrl+Return, Esc": "Run, stop",
    "Ctrl+O": "Open a session",
    "Ctrl+V": "Paste a llama.cpp command, a Modelfile or a request into Set-up",
    "Right click": "Copy or save a panel as a picture, or its table as CSV",
    "?": "Show these keys",
}
_SPEEDS = (0.01, 0.1, 0.25, 0.5, 1, 2, 4, 16)


class Toolbar(QToolBar):
    def __init__(self, playhead: Playhead) -> None:
        super().__init__(movable=False, iconSize=QSize(18, 18))
        self.toggleViewAction().setVisible(False)
        self._playhead = playhead
        self._icons: dict[QAction, str] = {}
        self.run = self._add("Run", "play", "Ctrl+Return", named=True)
        self._button(self.run).setObjectName("run")
        self.stop = self._add("Stop", "stop", "Escape", named=True)
        self.addSeparator()
        self.open = self._add("Open", "folder-open-outline", "Ctrl+O", named=True)
        self.export = self._add("Export", "export-variant", named=True)
        self.export_menu = QMenu(self)
        self._button(self.export).setMenu(self.export_menu)
        self._button(self.export).setPopupMode(QToolButton.ToolButtonPopupMode.InstantPopup)
        self.addSeparator()

        self.rewind = self._add("Go to the start", "skip-backward", "Home")
        self.back = self._add("Step back", "chevron-left", ",")
        self.play = self._add("Play or pause the replay", "play-circle-outline", "Space")
        self.forward = self._add("Step forward", "chevron-right", ".")
        self.end = self._add("Go to the end", "skip-forward", "End")
        self.slider = QSlider(Qt.Orientation.Horizontal)
        self._position = label(look="muted")
        self._position.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self._position.setMinimumWidth(110)
        self.speed = with_tooltip(QComboBox(), "Replay speed, against the pace of the run.")
        for speed in _SPEEDS:
            self.speed.addItem(f"{speed}×", speed)
        self.speed.setCurrentIndex(_SPEEDS.index(1))
        for widget in (self.slider, self._position, self.speed):
            self.addWidget(widget)
        self.addSeparator()
        self.keys = self._add("Keys", "keyboard-outline", "?")
        self.switch_theme = self._add("Light or dark theme", "theme-light-dark")

        self.keys.triggered.connect(lambda: _show_keys(self.window()))
        self.rewind.triggered.connect(lambda: playhead.seek(0))
        self.back.triggered.connect(lambda: playhead.step(-1))
        self.play.triggered.connect(playhead.toggle)
        self.forward.triggered.connect(lambda: playhead.step(1))
        self.end.triggered.connect(lambda: playhead.seek(playhead.length))
        self.slider.valueChanged.connect(playhead.seek)
        self.speed.currentIndexChanged.connect(self._set_speed)
        playhead.changed.connect(self._follow_playhead)
        self._follow_playhead()

    def set_theme(self, theme: Theme) -> None:
        self._theme = theme
        for action in self._icons:
            self._draw_icon(action)

    def set_running(self, running: bool) -> None:
        self.run.setEnabled(not running)
        self.open.setEnabled(not running)
        self.stop.setEnabled(running)

    def _add(self, text: str, icon: str, keys: str = "", named: bool = False) -> QAction:
        action = self.addAction(text)
        self._icons[action] = icon
        if keys:
            action.setShortcut(keys)
            spelled = action.shortcut().toString(QKeySequence.SequenceFormat.NativeText)
            action.setToolTip(f"{text} ({spelled})")
        if named:
            self._button(action).setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
        return action

    def _button(self, action: QAction) -> QToolButton:
        button = self.widgetForAction(action)
        assert isinstance(button, QToolButton)
        return button

    def _draw_icon(self, action: QAction) -> None:
        # Slow to import, and not needed for the first paint.
        import qtawesome

        colour = self._theme.surface if action is self.run else self._theme.text
        action.setIcon(qtawesome.icon(f"mdi6.{self._icons[action]}", color=colour))

    def _set_speed(self) -> None:
        self._playhead.speed = self.speed.currentData()

    def _follow_playhead(self) -> None:
        position, length = self._playhead.position, self._playhead.length
        for control in (self.rewind, self.back, self.play, self.forward, self.end, self.slider):
            control.setEnabled(length > 0)
        with QSignalBlocker(self.slider):
            self.slider.setMaximum(length)
            self.slider.setValue(position)
        self._position.setText(f"{position:,} of {length:,} steps" if length else "")
        icon = "pause-circle-outline" if self._playhead.playing else "play-circle-outline"
        if self._icons[self.play] != icon:
            self._icons[self.play] = icon
            self._draw_icon(self.play)


def _show_keys(window: QWidget) -> None:
    dialog = QDialog(window)
    dialog.setWindowTitle("Keys")
    dialog.setLayout(fact_grid(_KEYS))
    dialog.resize(660, dialog.heightForWidth(660))
    dialog.finished.connect(dialog.deleteLater)
    dialog.show()
