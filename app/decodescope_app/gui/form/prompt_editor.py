"""The prompt: a message, the code around a gap, or a set read from a file."""

from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import (
    QCheckBox,
    QFileDialog,
    QInputDialog,
    QMenu,
    QPushButton,
    QVBoxLayout,
    QWidget,
)

from decodescope.errors import DecodescopeError, StoppedError, UnclearColumnError
from decodescope.formatting import counted, excerpt, listed, visible
from decodescope.grammar.tools import read_tools, tool_names
from decodescope.spec.declaration import LOCAL_BACKEND, Changes
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.prompt_sets.reading import SUFFIXES, read_prompts
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import SETTINGS
from decodescope_app.gui.form.fields import Fields, declared_in
from decodescope_app.gui.form.section import Section
from decodescope_app.gui.widgets.basic import (
    DropDown,
    heading,
    label,
    link_button,
    shrinkable,
    with_tooltip,
)
from decodescope_app.gui.widgets.text_editor import TextEditor
from decodescope_app.gui.widgets.waiting import wait_for

_KINDS = {"message": "One message", "set": "A file of prompts", "infill": "Fill in the middle"}
_FILES = "ShareGPT, JSONL, CSV, Parquet or text"


class PromptEditor(QWidget):
    failed = Signal(str)
    # With the last failure, once a file has been read after all.
    mended = Signal(str)
    # Whether any of the prompts has a grammar of its own, or gets one from a tool choice.
    has_grammars = Signal(bool)

    def __init__(self) -> None:
        super().__init__()
        self._is_local = True
        self._file_name = self._failure = ""
        self._prompts: tuple[Prompt, ...] = ()
        self._tools: tuple[dict[str, Any], ...] = ()
        self.kind = with_tooltip(DropDown(_KINDS), "The kind of prompt.")
        self.text = TextEditor("The user's message")
        self.prefix, self.suffix = TextEditor(""), TextEditor("")
        self._prefix_title = label("Code before the gap", "muted")
        self._suffix_title = label("Code after the gap", "muted")
        self._listing = shrinkable(label(look="card", wrap=True))
        self._listing.setAlignment(Qt.AlignmentFlag.AlignTop)
        self._listing.setMargin(4)
        self.choose_file = QPushButton("Choose a file of prompts…")
        self.tools = with_tooltip(link_button(""), "Click to remove the tools.")
        self.system = TextEditor("None")
        self.system.setFixedHeight(44)
        self.raw = with_tooltip(
            QCheckBox(SETTINGS["raw"].setting.label), SETTINGS["raw"].explanation
        )
        self.preview = with_tooltip(
            link_button("Preview"), "Show and check the exact prompt that the model will get."
        )
        self.fim = Section("FIM tokens and order", Fields(declared_in("infill")))
        self.template = Section(
            "System message and chat template",
            Fields(declared_in("template")),
            above=[label("System message", "muted"), self.system, self.raw],
            more_changes=self._changed_labels,
        )
        self.menu = QMenu(self)
        self.menu.addAction(f"Prompts ({_FILES})…").triggered.connect(self._browse)
        self.menu.addAction("Tool definitions…").triggered.connect(self._browse_tools)
        self._lay_out()
        self.choose_file.clicked.connect(self._browse)
        self.tools.clicked.connect(lambda: self._set_tools(()))
        self.kind.changed.connect(self._show)
        self.system.textChanged.connect(self.template.count_changes)
        self.raw.toggled.connect(self.template.count_changes)
        self.template.fields.on_change("tool_choice", self._show)

    def show_for(self, backend: str) -> None:
        self._is_local = backend == LOCAL_BACKEND
        for section in (self.fim, self.template):
            section.fields.show_for(backend)
        self._show()

    def contents(self) -> object:
        """But for its `Fields`, which the form compares itself. It need not be valid."""
        texts = [editor.value() for editor in (self.text, self.prefix, self.suffix, self.system)]
        return self.kind.value, texts, self.raw.isChecked(), self._prompts, self._tools

    def values(self, needs_prompts: bool = True) -> Changes:
        if needs_prompts and self.kind.value == "set" and not self._prompts:
            raise DecodescopeError(
                "No file of prompts is chosen. Choose one under Prompt in Settings."
            )
        by_kind: dict[str, dict[str, Any]] = {
            "message": {"prompt": self.text.value()},
            "infill": {"prefix": self.prefix.value(), "suffix": self.suffix.value()},
            "set": {"prompts": self._prompts} if self._prompts else {"prompt": ""},
        }
        common: dict[str, Any] = {"system": self.system.value(), "raw": self.raw.isChecked()}
        common |= self.template.fields.values() | {"tools": self._tools}
        if self._is_infill:
            common = self.fim.fields.values()
        return common | by_kind[self.kind.value]

    def fill(self, spec: RunSpec) -> None:
        self.system.set_value(spec.system)
        self.text.set_value(spec.prompt)
        self.prefix.set_value(spec.prefix or "")
        self.suffix.set_value(spec.suffix or "")
        self.raw.setChecked(spec.raw)
        for section in (self.fim, self.template):
            section.fields.fill(spec)
        self._prompts, self._tools, self._file_name = spec.prompts, spec.tools, ""
        single = "infill" if spec.is_infill else "message"
        self.kind.choose("set" if spec.prompts else single)

    def load(self, path: Path, column: str | None = None) -> None:
        try:
            read = partial(read_prompts, path, column)
            self._prompts = tuple(wait_for(self, f"Reading {path.name}", read))
        except StoppedError:
            return
        except UnclearColumnError as error:
            question = "Which column holds the prompts?"
            chosen, agreed = QInputDialog.getItem(
                self, path.name, question, error.columns, 0, False
            )
            if agreed:
                self.load(path, chosen)
        except DecodescopeError as error:
            self._failure = str(error)
            self.failed.emit(self._failure)
        else:
            self._file_name = path.name
            self.mended.emit(self._failure)
            self.kind.choose("set")

    def load_tools(self, path: Path) -> None:
        try:
            self._set_tools(tuple(read_tools(path)))
        except DecodescopeError as error:
            self.failed.emit(str(error))

    def _set_tools(self, tools: tuple[dict[str, Any], ...]) -> None:
        self._tools = tools
        self._show()

    @property
    def _is_infill(self) -> bool:
        first = self._prompts[:1] if self.kind.value == "set" else ()
        return self.kind.value == "infill" or any(prompt.prefix is not None for prompt in first)

    def _show(self) -> None:
        kind, infill = self.kind.value, self._is_infill
        shown = {
            self.text: kind == "message",
            self._prefix_title: kind == "infill",
            self.prefix: kind == "infill",
            self._suffix_title: kind == "infill",
            self.suffix: kind == "infill",
            self._listing: kind == "set" and bool(self._prompts),
            self.choose_file: kind == "set",
            self.fim: infill and self._is_local,
            self.template: not infill,
            self.tools: bool(self._tools) and not infill,
            self.preview: self._is_local,
        }
        for widget, is_shown in shown.items():
            widget.setVisible(is_shown)
        first = (visible(excerpt(prompt.excerpt, 40)) for prompt in self._prompts[:2])
        source = f" from {visible(excerpt(self._file_name, 24))}" if self._file_name else ""
        lines = [f"{counted(len(self._prompts), 'prompt')}{source}:", *first]
        if unused := [name for prompt in self._prompts for name in prompt.unused]:
            lines.append(visible(f"Not used: {listed(unused)}"))
        self._listing.setText("\n".join(lines))
        names = excerpt(listed(tool_names(self._tools), 3), 36)
        # A button would take an ampersand for a shortcut.
        self.tools.setText(visible(f"✕ Tools: {names}").replace("&", "&&"))
        own = any(one.settings.keys() & {"grammar.text", "tool_choice"} for one in self._prompts)
        chooses_tools = bool(self.template.fields.text("tool_choice")) and not infill
        self.has_grammars.emit((kind == "set" and own) or chooses_tools)

    def _changed_labels(self) -> list[str]:
        changed = {"System message": self.system.value(), self.raw.text(): self.raw.isChecked()}
        return [name for name, is_changed in changed.items() if is_changed]

    def _lay_out(self) -> None:
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(3)
        top = heading("Prompt", self.kind, self.preview, link_button("Open ▾", self.menu))
        top.setSpacing(0)
        layout.addLayout(top)
        for widget in (
            *(self.text, self._prefix_title, self.prefix, self._suffix_title, self.suffix),
            *(self._listing, self.choose_file),
        ):
            layout.addWidget(widget, 1 if isinstance(widget, TextEditor) else 0)
        layout.addWidget(self.tools, alignment=Qt.AlignmentFlag.AlignLeft)
        layout.addWidget(self.fim)
        layout.addWidget(self.template)

    def _browse_tools(self) -> None:
        kinds = "Tools (*.json *.yaml *.yml)"
        if name := QFileDialog.getOpenFileName(self, "Open a file of tools", "", kinds)[0]:
            self.load_tools(Path(name))

    def _browse(self) -> None:
        kinds = f"Prompts ({' '.join(f'*{suffix}' for suffix in SUFFIXES)});;All files (*)"
        if name := QFileDialog.getOpenFileName(self, "Open a file of prompts", "", kinds)[0]:
            self.load(Path(name))
