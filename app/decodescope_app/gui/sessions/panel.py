"""The list of saved sessions, in which they are opened, named, searched and deleted."""

from pathlib import Path

from PySide6.QtCore import QSettings, QSignalBlocker, Qt, QUrl, Signal
from PySide6.QtGui import QDesktopServices, QShortcut, QShowEvent
from PySide6.QtWidgets import (
    QApplication,
    QLineEdit,
    QListWidget,
    QListWidgetItem,
    QMessageBox,
    QPushButton,
    QVBoxLayout,
    QWidget,
)

from decodescope.errors import DecodescopeError
from decodescope.formatting import counted, excerpt, format_bytes, visible
from decodescope_app.gui.sessions.catalog import Annotation, Catalog, Entry, total_size
from decodescope_app.gui.sessions.entry_painter import EntryPainter
from decodescope_app.gui.widgets.basic import label, link_button, row_of, tooltip, with_tooltip
from decodescope_app.gui.widgets.text_editor import TextEditor
from decodescope_app.storage import sessions_folder

_PATH = Qt.ItemDataRole.UserRole
_MOST_NAMED = 8


class SessionsPanel(QWidget):
    chosen = Signal(Path)
    # The baseline, and the variant.
    compared = Signal(Path, Path)
    renamed = Signal()
    deleted = Signal(Path)
    failed = Signal(str)

    def __init__(self, settings: QSettings) -> None:
        super().__init__()
        self.catalog = Catalog(settings)
        self._entries: dict[str, Entry] = {}
        self._is_running = False
        self.search = QLineEdit(clearButtonEnabled=True)
        self.search.setPlaceholderText("Search names, notes, models and prompts")
        self.list = QListWidget()
        self.list.setSelectionMode(QListWidget.SelectionMode.ExtendedSelection)
        self.list.setItemDelegate(EntryPainter(self.list))
        self.list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.list.setVerticalScrollMode(QListWidget.ScrollMode.ScrollPerPixel)
        self.name = QLineEdit(placeholderText="No name", maxLength=200)
        self.note = TextEditor("What you changed, or what you found")
        self.note.setFixedHeight(56)
        self.compare = with_tooltip(
            QPushButton("Compare"),
            "Compare two runs, or two load sweeps. The older one is the baseline.",
        )
        self.delete = with_tooltip(QPushButton("Delete…"), "Delete the selected sessions' files.")
        self.forget = with_tooltip(
            QPushButton("Remove from list"),
            "Take sessions that you opened from other folders off this list. Their files stay.",
        )
        self.space = label(look="muted")
        self._hint = label(look="muted", wrap=True)
        self._folder = with_tooltip(link_button("Show the folder"), str(sessions_folder()))
        self._lay_out()
        self._connect()

    def add(self, path: Path, result: object) -> None:
        """It reads no other entry, since a run may be being timed."""
        if not (entry := self.catalog.add(path, result)):
            return
        self._take([*self._entries.values(), entry])
        if self.name.hasFocus() or self.note.hasFocus():
            # What the user is typing must not go on in another session's name.
            self._filter()
        else:
            self._fill_list({str(entry.path)})

    def set_running(self, running: bool) -> None:
        """Work under way may be reading or writing any of the files, so none can be deleted."""
        self._is_running = running
        self._show_selection()

    def selected(self) -> list[Entry]:
        """The newest first. None of them is hidden by the search."""
        paths = {item.data(_PATH) for item in self.list.selectedItems()}
        return [entry for path, entry in self._entries.items() if path in paths]

    def refresh(self) -> None:
        self._take(self.catalog.entries())
        self._filter()

    def showEvent(self, event: QShowEvent) -> None:
        self.refresh()

    def _take(self, entries: list[Entry]) -> None:
        """Of two for one file, the later counts. Descriptions begin with their date."""
        by_path = {str(entry.path): entry for entry in entries}
        dates = {path: entry.description.partition(" · ")[0] for path, entry in by_path.items()}
        in_order = sorted(by_path, key=lambda path: (dates[path], path), reverse=True)
        self._entries = {path: by_path[path] for path in in_order}

    def _filter(self) -> None:
        self._fill_list({str(entry.path) for entry in self.selected()})

    def _fill_list(self, selected: set[str]) -> None:
        shown = [entry for entry in self._entries.values() if entry.matches(self.search.text())]
        paths = [str(entry.path) for entry in shown]
        with QSignalBlocker(self.list):
            # Rows that stay keep the scroll position, and the anchor of a Shift+click.
            if paths != [self.list.item(row).data(_PATH) for row in range(self.list.count())]:
                self.list.clear()
                self.list.addItems(paths)
            for row, entry in enumerate(shown):
                _describe(item := self.list.item(row), entry)
                item.setSelected(str(entry.path) in selected)
        count = counted(len(self._entries), "session")
        if self.search.text().strip():
            count = f"{len(shown):,} of {count}"
        self.space.setText(f"{count}, {format_bytes(total_size(shown))}")
        self._show_selection()

    def _show_selection(self) -> None:
        selected = self.selected()
        self._editor.setVisible(len(selected) == 1)
        if len(selected) == 1 and (annotation := selected[0].annotation) != self._typed():
            with QSignalBlocker(self.note):
                self.name.setText(annotation.name)
                # Not as an edit, or Undo would bring in another session's note.
                self.note.setPlainText(annotation.note)
        self.compare.setEnabled(len(selected) == 2)
        self.delete.setEnabled(bool(selected) and not self._is_running)
        self.forget.setVisible(bool(selected) and all(map(_is_from_elsewhere, selected)))
        if not self._entries:
            hint = "Every run and result is saved, and will be listed here."
        elif len(selected) > 1:
            hint = f"{len(selected):,} selected, {format_bytes(total_size(selected))}."
        else:
            hint = "Click to open. Ctrl+click to select several."
        self._hint.setText(hint)

    def _typed(self) -> Annotation:
        return Annotation(name=self.name.text(), note=self.note.value())

    def _annotate(self, **edited: str) -> None:
        """At every keystroke, so that nothing typed is lost."""
        (item,) = self.list.selectedItems()
        entry = self._entries[item.data(_PATH)]._replace(annotation=self._typed())
        try:
            self.catalog.annotate([entry.path], **edited)
        except DecodescopeError as error:
            self.failed.emit(str(error))
            return
        self._entries[item.data(_PATH)] = entry
        _describe(item, entry)
        self.renamed.emit()

    def _choose(self, item: QListWidgetItem) -> None:
        selecting = Qt.KeyboardModifier.ControlModifier | Qt.KeyboardModifier.ShiftModifier
        if not QApplication.keyboardModifiers() & selecting:
            self.chosen.emit(Path(item.data(_PATH)))

    def _compare(self) -> None:
        newer, older = self.selected()
        self.compared.emit(older.path, newer.path)

    def _ask_to_delete(self) -> None:
        entries = self.selected()
        question = QMessageBox(
            QMessageBox.Icon.Warning, "Delete sessions", _warning(entries), parent=self
        )
        question.setTextFormat(Qt.TextFormat.PlainText)
        question.setDefaultButton(question.addButton(QMessageBox.StandardButton.Cancel))
        delete = question.addButton("Delete", QMessageBox.ButtonRole.DestructiveRole)
        delete.clicked.connect(lambda: self._delete(entries))
        question.finished.connect(question.deleteLater)
        question.open()

    def _delete(self, entries: list[Entry]) -> None:
        deleted, problems = [], []
        for entry in entries:
            try:
                entry.delete_files()
            except DecodescopeError as error:
                problems.append(str(error))
            else:
                deleted.append(entry)
                for path in entry.files:
                    self.deleted.emit(path)
        self._forget(deleted)
        if problems:
            self.failed.emit(" ".join(problems[:_MOST_NAMED]))

    def _forget(self, entries: list[Entry]) -> None:
        try:
            self.catalog.forget(entries)
        except DecodescopeError as error:
            self.failed.emit(str(error))
        self.refresh()

    def _connect(self) -> None:
        self.search.textChanged.connect(self._filter)
        self.list.itemClicked.connect(self._choose)
        self.list.itemActivated.connect(self._choose)
        self.list.itemSelectionChanged.connect(self._show_selection)
        self.name.textEdited.connect(lambda name: self._annotate(name=name))
        self.note.textChanged.connect(lambda: self._annotate(note=self.note.value()))
        self.compare.clicked.connect(self._compare)
        self.delete.clicked.connect(self._ask_to_delete)
        self.forget.clicked.connect(lambda: self._forget(self.selected()))
        key = QShortcut(Qt.Key.Key_Delete, self.list)
        key.setContext(Qt.ShortcutContext.WidgetShortcut)
        key.activated.connect(self.delete.click)
        self._folder.clicked.connect(
            lambda: QDesktopServices.openUrl(QUrl.fromLocalFile(sessions_folder()))
        )

    def _lay_out(self) -> None:
        self._editor = QWidget()
        editor = QVBoxLayout(self._editor)
        editor.setContentsMargins(0, 0, 0, 0)
        editor.setSpacing(1)
        for widget in (label("Name", "muted"), self.name, label("Note", "muted"), self.note):
            editor.addWidget(widget)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(8, 6, 6, 4)
        layout.setSpacing(5)
        layout.addWidget(self.search)
        layout.addWidget(self.list, 1)
        layout.addWidget(self._hint)
        layout.addWidget(self._editor)
        layout.addWidget(row_of(self.compare, self.delete, self.forget, None))
        layout.addWidget(row_of(self.space, None, self._folder))


def _is_from_elsewhere(entry: Entry) -> bool:
    return entry.path.parent != sessions_folder()


def _lines(entry: Entry) -> list[str]:
    heading, *details = entry.description.split("\n")
    date, _, title = heading.partition(" · ")
    name, note = entry.annotation.name.strip(), " ".join(entry.annotation.note.split())
    lines = [name, title, *details, note and f"Note: {note}"]
    return [*map(visible, filter(None, lines)), f"{date} · {format_bytes(entry.size)}"]


def _describe(item: QListWidgetItem, entry: Entry) -> None:
    item.setData(_PATH, str(entry.path))
    item.setText(text := "\n".join(_lines(entry)))
    item.setToolTip(tooltip(f"{text}\n{visible(str(entry.path))}"))


def _warning(entries: list[Entry]) -> str:
    """Names the user's own files first, since those are the ones that they may not expect."""
    lines = [
        f"Delete {counted(len(entries), 'session')}, and free {format_bytes(total_size(entries))}? "
        "This cannot be undone.",
        "",
    ]
    for entry in sorted(entries, key=_is_from_elsewhere, reverse=True)[:_MOST_NAMED]:
        where = entry.path if _is_from_elsewhere(entry) else entry.path.name
        loads = len(entry.files) - 1
        more = f", with the sessions of its {counted(loads, 'load')}" if loads else ""
        lines.append(visible(f"• {excerpt(_lines(entry)[0], 60)} ({where}){more}"))
    if len(entries) > _MOST_NAMED:
        lines.append(f"… and {len(entries) - _MOST_NAMED:,} more")
    if own := sum(map(_is_from_elsewhere, entries)):
        lines += ["", f"This includes {counted(own, 'file')} that you opened from other folders."]
    return "\n".join(lines)
