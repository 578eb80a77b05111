"""A list of tokens: those of a finding, or of a stretch of a histogram."""

import numpy as np
from numpy.typing import ArrayLike
from PySide6.QtWidgets import QWidget

from decodescope.analysis.timing.stages import stage_times
from decodescope.formatting import counted, format_duration, format_narrow_percent, format_token
from decodescope.session.session import Session
from decodescope_app.gui.widgets.basic import column
from decodescope_app.gui.widgets.labels import Paragraph
from decodescope_app.gui.widgets.tables.long_table import LongTable, TableColumn

_MOST = 100_000


class TokenList(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.note = Paragraph(look="muted")
        self.table = LongTable()
        self.tokens = np.empty(0, np.intp)
        column(self, self.note, self.table)

    def clear(self) -> None:
        self.table.show_items([], self.tokens[:0], None)

    def show_tokens(self, session: Session, tokens: ArrayLike, which: str, stage: str) -> None:
        indices = np.asarray(tokens, np.intp)
        more = f", of which the first {_MOST:,} are listed" if len(indices) > _MOST else ""
        self.note.setText(f"{counted(len(indices), 'token')} {which}{more}.")
        self.tokens = indices = indices[:_MOST]
        rows = session.tokens[indices]
        logprobs = (
            session.probes["logprob"][indices]
            if len(session.probes)
            else np.full(len(indices), np.nan)
        )
        times = stage_times(session.steps[rows["step"]], stage)
        columns = [
            TableColumn("#", "Its number among all tokens of the run.", indices),
            TableColumn(
                stage.replace("total", "step").title(),
                "The time that this took in the token's step.",
                times,
                format_duration,
            ),
            TableColumn(
                "Prob.", "The model's probability.", np.exp(logprobs), format_narrow_percent
            ),
            TableColumn(
                "Token",
                "Its text.",
                rows["id"],
                lambda token: format_token(session.piece(token)),
                is_text=True,
            ),
        ]
        self.table.show_items(columns, np.arange(len(indices)), None)
