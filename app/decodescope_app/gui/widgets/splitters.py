"""Names each splitter of a view, so that its sizes can be remembered."""

from PySide6.QtWidgets import (
    QSplitter,
    QWidget,
)


def splitters(parent: QWidget) -> dict[str, QSplitter]:
    """Each under its view and what it holds, since their order changes as pages are raised."""
    named = {}
    for splitter in parent.findChildren(QSplitter):
        kinds = "-".join(_kind(splitter.widget(n)) for n in range(splitter.count()))
        named[f"splitters/{_view_of(splitter)}-{splitter.orientation().name}-{kinds}"] = splitter
    return named


def _view_of(widget: QWidget | None) -> str:
    while widget and type(widget).__module__.startswith("PySide6"):
        widget = widget.parentWidget()
    return type(widget).__name__


def _kind(widget: QWidget | None) -> str:
    inner = widget.widget(0) if isinstance(widget, QSplitter) else widget
    return type(inner).__name__
