"""Where the window speaks: the banner and the progress above the views, and the status bar."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PySide6.QtCore import QElapsedTimer, Qt
from PySide6.QtGui import QEnterEvent
from PySide6.QtWidgets import QFrame, QHBoxLayout, QLabel, QProgressBar, QPushButton, QStatusBar

from decodescope.errors import DecodescopeError
from decodescope.formatting import visible
from decodescope.presentation.costs import describe_costs
from decodescope.presentation.setup import describe_grammar, describe_setup, model_name
from decodescope.session.info import Progress
from decodescope.session.session import Session
from decodescope_app.gui.widgets.basic import label, shrinkable, tooltip


class Banner(QLabel):
    def __init__(self) -> None:
        super().__init__(textFormat=Qt.TextFormat.PlainText, wordWrap=True)
        self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        shrinkable(self).hide()

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except DecodescopeError as error:
            self.show_error(str(error))

    def show_error(self, message: str) -> None:
        self.show_lines([message], failed=True)

    def withdraw(self, message: str) -> None:
        """Unless something else has been said since."""
        if self.text() == visible(message):
            self.hide()

    def show_lines(self, lines: list[str], failed: bool) -> None:
        self.setText("\n".join(map(visible, lines)))
        self.setObjectName("error" if failed else "note")
        # Qt looks at the name again only when asked to restyle.
        self.setStyleSheet("/**/")
        self.setVisible(bool(lines))


class ProgressStrip(QFrame):
    """What is under way and for how long, with a button that stops it."""

    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("progress")
        self.text = shrinkable(label())
        self.stop = QPushButton("Stop")
        self._bar = ProgressBar()
        self._bar.setFixedWidth(160)
        self._elapsed = label(look="muted")
        self._clock = QElapsedTimer()
        row = QHBoxLayout(self)
        row.setContentsMargins(10, 3, 4, 3)
        row.setSpacing(10)
        row.addWidget(self._bar)
        row.addWidget(self.text, 1)
        row.addWidget(self._elapsed)
        row.addWidget(self.stop)
        self.hide()

    def start_clock(self) -> None:
        self._clock.start()

    def show_progress(self, progress: Progress) -> None:
        self.text.setText(visible(f"{progress.text}…"))
        self._bar.show_fraction(progress.fraction)
        self._elapsed.setText(f"{self._clock.elapsed() // 1000} s")
        self.show()


class ProgressBar(QProgressBar):
    """It is never animated: the repainting would take CPU time from what is being measured."""

    def __init__(self) -> None:
        super().__init__(textVisible=False, maximum=1000)
        self.setFixedHeight(6)

    def show_fraction(self, fraction: float | None) -> None:
        self.setVisible(fraction is not None)
        self.setValue(round(1000 * (fraction or 0)))


class _SetupLabel(QLabel):
    """Its tooltip is worked out when it is asked for, since a long session's takes a while."""

    def __init__(self) -> None:
        super().__init__(textFormat=Qt.TextFormat.PlainText)
        self.setObjectName("muted")
        self.session: Session | None = None

    def enterEvent(self, event: QEnterEvent) -> None:
        if self.session:
            facts = describe_setup(self.session) | describe_costs(self.session)
            self.setToolTip(tooltip("\n".join(f"{name}: {text}" for name, text in facts.items())))


class StatusBar(QStatusBar):
    def __init__(self) -> None:
        super().__init__(sizeGripEnabled=False)
        self.setContentsMargins(6, 0, 6, 0)
        self.text = shrinkable(label())
        self._setup = _SetupLabel()
        self.addWidget(self.text, 1)
        self.addPermanentWidget(self._setup)

    def show_text(self, text: str) -> None:
        self.text.setText(visible(text))

    def forget_session(self) -> None:
        self.text.clear()
        self._setup.clear()
        self._setup.setToolTip("")
        self._setup.session = None

    def show_session(self, session: Session, path: Path) -> None:
        info, status = session.info, session.outcome.status
        self.show_text(
            f"{status.title()}. {'Saving to' if status == 'running' else 'Saved in'} {path}"
        )
        device = (info.hardware.accelerator if info.hardware else None) or info.model.device
        parts = (
            model_name(info)[-60:],
            info.server.url[:60] if info.server else f"{device}, {info.model.dtype}",
            info.runtime,
            describe_grammar(session),
        )
        self._setup.setText(visible(" · ".join(parts)))
        self._setup.session = session
