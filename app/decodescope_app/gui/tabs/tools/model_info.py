"""What a model's files say, and the exact prompt that it would get."""

from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QPlainTextEdit, QPushButton, QScrollArea, QWidget

from decodescope.formatting import show_spaces, visible
from decodescope.studies.model_info.inspection import inspect_model
from decodescope.studies.model_info.result import ModelInfo, describe_model
from decodescope_app.gui.tabs.tools.tool_tab import ToolTab, start_button
from decodescope_app.gui.widgets.basic import Card, fact_grid, row_of, split, with_tooltip
from decodescope_app.gui.widgets.labels import Paragraph
from decodescope_app.gui.widgets.theme import Theme, fixed_font
from decodescope_app.gui.workbench import Workbench

_MAX_SHOWN = 200_000


class ModelInfoTab(ToolTab):
    title = "Model"
    purpose = "A model's special tokens and chat template, and the exact prompt."
    result_type = ModelInfo

    def __init__(self, theme: Theme) -> None:
        super().__init__(theme)
        self.start = with_tooltip(
            start_button("Inspect"), "Read the files of the model in Settings, but not its weights."
        )
        self.preview = with_tooltip(
            QPushButton("Preview the prompt"),
            "Show the exact prompt, and check every prompt for problems.",
        )
        self.facts = QScrollArea(widgetResizable=True)
        self.facts.setFrameShape(QScrollArea.Shape.NoFrame)
        self.template = _text_box("Press Inspect.")
        self.prompt = _text_box("Press Preview the prompt.")
        self.checks = Paragraph(look="note")
        facts = Card("Model", "Read from the model's metadata and vocabulary.", self.facts)
        template = Card("Chat template", "The template in the model's files.", self.template)
        what = "What the model receives. For a set, this is the first prompt. A dot is a space."
        self._prompt_card = Card("Exact prompt", what, self.checks, self.prompt)
        controls = row_of(self.start, self.preview, None)
        texts = split(Qt.Orientation.Horizontal, {self._prompt_card: 1200, template: 1000})
        self.lay_out([controls], split(Qt.Orientation.Vertical, {facts: 1000, texts: 1200}))

    def attach(self, workbench: Workbench) -> None:
        super().attach(workbench)
        self.start.clicked.connect(lambda: self.inspect(with_prompts=False))
        self.preview.clicked.connect(lambda: self.inspect(with_prompts=True))

    def inspect(self, with_prompts: bool) -> None:
        engine, form = self.workbench.engine, self.workbench.form
        self.workbench.launch(
            lambda _: partial(inspect_model, engine(), form.spec(with_prompts), with_prompts)
        )

    def show_result(self, model: ModelInfo | None) -> None:
        page = QWidget()
        hint = {"": "Inspect shows the model's tokens, and whether it supports fill-in-the-middle."}
        page.setLayout(fact_grid(describe_model(model) if model else hint))
        self.facts.setWidget(page)
        page.setAutoFillBackground(False)
        self.facts.viewport().setAutoFillBackground(False)
        self.checks.setVisible(bool(model and model.prompt_ids is not None))
        if not model:
            self.template.clear()
            self.prompt.clear()
            self._prompt_card.title.setText("Exact prompt")
            return
        self.template.setPlainText(visible(model.chat_template or "none", keep="\n\t"))
        lines = (model.prompt_text or "")[:_MAX_SHOWN].split("\n")
        self.prompt.setPlainText("↵\n".join(map(show_spaces, lines)))
        count = "" if model.prompt_ids is None else f", {len(model.prompt_ids):,} tokens"
        self._prompt_card.title.setText(f"Exact prompt{count}")
        problems = [check.message for check in model.checks] or ["The checks found nothing wrong."]
        self.checks.setText("\n".join(map(visible, [*problems, *model.notes])))


def _text_box(hint: str) -> QPlainTextEdit:
    box = QPlainTextEdit(readOnly=True, placeholderText=hint)
    box.setFrameShape(QPlainTextEdit.Shape.NoFrame)
    box.setFont(fixed_font())
    return box
