"""The window's actions, and the replay controls."""

from PySide6.QtCore import QSignalBlocker, QSize, Qt
from PySide6.QtGui import QAction, QKeySequence
from PySide6.QtWidgets import (
    QComboBox,
    QDialog,
    QMenu,
    QSizePolicy,
    QSlider,
    QToolBar,
    QToolButton,
    QWidget,
)

from decodescope_app.gui.state.playhead import Playhead
from decodescope_app.gui.widgets.basic import fact_grid, label, with_tooltip
from decodescope_app.gui.widgets.theme import Theme

_KEYS = {
    "W, S, mouse wheel": "Zoom in and out",
    "A, D, Shift+drag": "Pan left and right",
    "Drag on a plot": "Select a range of steps. Every statistic then covers only that range",
    "Drag on a histogram": "List the tokens or requests in those bars",
    "F": "Zoom to the selected range, or to the whole run",
    "Double click": "Clear the range and the zoom",
    "T": "Switch the horizontal axis between tokens and time",
    "Comma, full stop": "Go to the previous or next step, or token if one is selected",
    "N": "Go to the next unusually slow step",
    "M": "Maximise the panel under the pointer, or bring the others back",
    "Space": "Play or pause the replay",
    "Home, End": "Go to the start or the end of the run",
    "Ctrl+F": "Search the outputs, and a server's requests",
    "Ctrl+Return, Esc": "Run, stop",
    "Ctrl+R": "Record your own application",
    "Ctrl+N, Ctrl+O": "Choose something new to profile, open a session",
    "Ctrl+B": "Show or hide Settings",
    "Ctrl+V": "Fill in the settings from a llama.cpp command, a Modelfile or a request",
    "Right click": "Copy or save a panel as a picture, or its table as CSV",
    "?": "Show this list",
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
        self.new = self._add("New", "plus", "Ctrl+N", named=True)
        self.record = self._add("Record", "record-circle-outline", "Ctrl+R", named=True)
        self.open = self._add("Open", "folder-open-outline", "Ctrl+O", named=True)
        self.side_pages = {
            "Settings": self._add("Settings", "tune", "Ctrl+B", named=True),
            "Sessions": self._add("Sessions", "history", named=True),
        }
        for action in self.side_pages.values():
            action.setCheckable(True)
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
        self.speed = with_tooltip(
            QComboBox(), "The replay speed. 1× is the speed of the original run."
        )
        for speed in _SPEEDS:
            self.speed.addItem(f"{speed}×", speed)
        self.speed.setCurrentIndex(_SPEEDS.index(1))
        self._replay = [self.rewind, self.back, self.play, self.forward, self.end]
        self._replay += map(self.addWidget, (self.slider, self._position, self.speed))
        (gap := QWidget()).setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self._gap = self.addWidget(gap)
        self.addSeparator()
        self.keys = self._add("Keyboard shortcuts", "keyboard-outline", "?")
        self.switch_theme = self._add(
            "Switch between the light and dark themes", "theme-light-dark"
        )

        self.keys.triggered.connect(lambda: _show_keys(self.window()))
        self.rewind.triggered.connect(lambda: playhead.seek(0))
        self.back.triggered.connect(lambda: playhead.step(-1))
        self.play.triggered.connect(playhead.toggle)
        self.forward.triggered.connect(lambda: playhead.step(1))
        self.end.triggered.connect(lambda: playhead.seek(playhead.length))
        self.slider.valueChanged.connect(playhead.seek)
        self.speed.currentIndexChanged.connect(self._set_speed)
        playhead.changed.connect(self._follow_playhead)
        playhead.progressed.connect(self._follow_playhead)
        self._follow_playhead()

    def set_theme(self, theme: Theme) -> None:
        self._theme = theme
        for action in self._icons:
            self._draw_icon(action)

    def show_side_page(self, shown: str) -> None:
        for page, action in self.side_pages.items():
            action.setChecked(page == shown)

    def set_running(self, running: bool) -> None:
        self.run.setEnabled(not running)
        self.record.setEnabled(not running)
        self.new.setEnabled(not running)
        self.open.setEnabled(not running)
        self.stop.setEnabled(running)

    def _add(self, text: str, icon: str, keys: str = "", named: bool = False) -> QAction:
        action = self.addAction(text)
        self._icons[action] = icon
        if keys:
            action.setShortcut(keys)
            shortcut = action.shortcut().toString(QKeySequence.SequenceFormat.NativeText)
            action.setToolTip(f"{text} ({shortcut})")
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
        for control in self._replay:
            control.setVisible(length > 0)
        self._gap.setVisible(length == 0)
        with QSignalBlocker(self.slider):
            self.slider.setMaximum(length)
            self.slider.setValue(position)
        self._position.setText(f"Step {position:,} of {length:,}")
        icon = "pause-circle-outline" if self._playhead.playing else "play-circle-outline"
        if self._icons[self.play] != icon:
            self._icons[self.play] = icon
            self._draw_icon(self.play)


def _show_keys(window: QWidget) -> None:
    dialog = QDialog(window)
    dialog.setWindowTitle("Keyboard shortcuts")
    dialog.setLayout(fact_grid(_KEYS))
    dialog.resize(660, dialog.heightForWidth(660))
    dialog.finished.connect(dialog.deleteLater)
    dialog.show()
