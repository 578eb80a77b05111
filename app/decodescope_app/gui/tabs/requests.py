"""A set of requests: its figures and limits, a table, and plots."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QWidget

from decodescope.analysis.requests.latency import (
    finish_reasons,
    is_counted,
    latencies,
    longest_itl,
    output_lengths,
)
from decodescope.analysis.requests.outputs import flags
from decodescope.analysis.requests.responses import reasoning_lengths, response_latencies, responses
from decodescope.analysis.requests.turns import read_calls, times_since_parents
from decodescope.errors import DecodescopeError
from decodescope.formatting import ABSENT, excerpt, format_duration, show_spaces, visible
from decodescope.presentation.setup import prompt_gist
from decodescope.presentation.workload import LATENCIES, describe_workload
from decodescope.session.records import Table
from decodescope.session.session import Session
from decodescope_app.gui.form.fields import declared_in
from decodescope_app.gui.form.limit_fields import LimitFields
from decodescope_app.gui.panels.request_plots import request_plots
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.widgets.basic import Card, DropDown, WheelGuard, column, link_button, split
from decodescope_app.gui.widgets.labels import FactsCard
from decodescope_app.gui.widgets.plot import show_those_that_apply
from decodescope_app.gui.widgets.tables.long_table import LongTable, TableColumn
from decodescope_app.gui.widgets.theme import Theme

_TIMES = ("queue_ms", "ttft_ms", "tpot_ms", "total_ms")


class RequestsTab(QWidget):
    request_clicked = Signal(int)

    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self._frame: Frame | None = None
        self.limits = LimitFields(declared_in("limits"))
        self.limits.setFixedWidth(300)
        WheelGuard(self.limits)
        self.facts = FactsCard(self.limits)
        self.check_limits = link_button("Check latency limits…")
        self.table = LongTable()
        self.filter = DropDown(
            {"all": "All", "flagged": "Flagged", "no_tpot": "Too short for a TPOT"}
        )
        self.only = link_button("")
        self.only.hide()
        self._only: ArrayLike | None = None
        self.plots = request_plots(theme)
        listing = Card("Requests", "Click a heading to sort, or a row to see its output below.")
        listing.heading.addWidget(self.only)
        listing.end_heading_with(self.check_limits)
        listing.heading.addWidget(self.filter)
        listing.body.addWidget(self.table)
        self._plots = plots = split(Qt.Orientation.Horizontal, dict.fromkeys(self.plots, 1000))
        column(self, self.facts, split(Qt.Orientation.Vertical, {plots: 700, listing: 1100}))
        self.table.item_clicked.connect(self.request_clicked)
        self.check_limits.clicked.connect(lambda: self._show_limits(True))
        self.only.clicked.connect(lambda: self.show_only(None, ""))
        for histogram in self.plots[:2]:
            histogram.requests_selected.connect(self.show_only)
        for changed in (self.filter.changed, self.limits.changed):
            changed.connect(lambda: self.show_frame(self._frame))

    def begin_session(self, session: Session) -> None:
        self._frame = self._only = None
        self.limits.fill(session.info.spec)
        self._show_limits(bool(session.info.spec.limits.given))

    def _show_limits(self, are_shown: bool) -> None:
        self.limits.setVisible(are_shown)
        self.check_limits.setVisible(not are_shown)

    def show_only(self, requests: ArrayLike | None, which: str) -> None:
        self._only = requests
        self.only.setText(f"{which} ✕")
        self.show_frame(self._frame)

    def show_frame(self, frame: Frame | None) -> None:
        self._frame = frame
        show_those_that_apply(self.plots, frame, self._plots)
        if not frame:
            return
        session = frame.session
        try:
            self.facts.show_facts(describe_workload(frame.part, self.limits.slo()))
        except DecodescopeError as error:
            self.facts.show_facts({}, str(error))
        raised = flags(session)
        shown = raised | {
            "all": np.ones(len(session.requests), bool),
            "flagged": np.any(list(raised.values()), axis=0),
        }
        items = np.flatnonzero(
            shown[self.filter.value] & (output_lengths(frame.part) > 0 if frame.span else True)
        )
        self.only.setVisible(self._only is not None)
        items = items if self._only is None else np.intersect1d(items, self._only)
        self.table.show_items(_columns(session), items, frame.request)


def _count_column(title: str, explanation: str, counts: Table) -> TableColumn:
    return TableColumn(
        title, explanation, counts, lambda count: ABSENT if count < 0 else str(count)
    )


def _conversation_columns(session: Session) -> Iterator[TableColumn]:
    """Those that say which request it is, and what came before it."""
    names, parents = session.requests["name"], session.requests["parent"]
    if names.any():
        yield TableColumn("Name", "Its id in the file.", names, partial(_text, session), True)
    if (parents >= 0).any():
        yield _count_column("After", "The turn before it in its conversation.", parents)
        explanation = "The application's own time, from the end of that turn."
        yield TableColumn("Pause", explanation, times_since_parents(session), format_duration)
    if len(called := session.tables["responses"]) and called["calls"].any():
        calls = np.zeros(len(parents), np.uint32)
        calls[called["request"]] = called["calls"]
        yield TableColumn("Calls", "Its tool calls.", calls, partial(_tools, session), True)


def _text(session: Session, text: int) -> str:
    return visible(excerpt(session.text(text).decode(errors="replace"), 30))


def _tools(session: Session, text: int) -> str:
    return visible(excerpt(", ".join(name for _, name in read_calls(session.text(text))), 30))


def _columns(session: Session) -> list[TableColumn]:
    numbers, times, raised = np.arange(len(session.requests)), latencies(session), flags(session)
    hits = np.nan_to_num(responses(session).cached_tokens, nan=-1)
    outputs = np.where(is_counted(session), output_lengths(session), -1)
    shown = {name: getattr(times, name) for name in _TIMES}
    if not session.info.observed.engine_steps:
        del shown["queue_ms"]
    if told := response_latencies(session):
        del told["server_load_ms"]
        if not any(reasoning_lengths(session)):
            del told["first_answer_ms"]
        shown |= {name: values for name, values in told.items() if np.isfinite(values).any()}
    bits = np.sum([values << bit for bit, values in enumerate(raised.values())], axis=0)
    references, reference_column = session.requests["reference_length"], []
    if (references >= 0).any():
        reference_column = [_count_column("Ref", "Tokens of the reference output.", references)]
    return [
        TableColumn("#", "The request's number, in the order of the file.", numbers),
        *_conversation_columns(session),
        _count_column("In", "Prompt tokens.", session.requests["prompt_length"]),
        *(
            [_count_column("Cached", "Those from the server's cache.", hits.astype(int))]
            if (hits > 0).any()
            else []
        ),
        _count_column("Out", "Output tokens, EOS included.", outputs),
        *reference_column,
        *(TableColumn(*LATENCIES[name], values, format_duration) for name, values in shown.items()),
        TableColumn(
            "Max ITL", "The longest wait between its tokens.", longest_itl(session), format_duration
        ),
        TableColumn("Finish", "The finish reason.", finish_reasons(session), is_text=True),
        TableColumn(
            "Flags",
            "What is wrong with its output.",
            bits,
            lambda own: ", ".join(flag for bit, flag in enumerate(raised) if own >> bit & 1),
            is_text=True,
        ),
        TableColumn(
            "Prompt",
            "For an output too short for a TPOT, this is the exact prompt, with spaces as dots.",
            numbers,
            lambda request: (
                show_spaces(excerpt(session.prompt_text(request), 600))
                if raised["no_tpot"][request] or not session.has_prompt_set
                else visible(prompt_gist(session, request))
            ),
            is_text=True,
        ),
    ]
