"""Everything recorded about the selected token."""

import math
from functools import cache

from numpy.typing import ArrayLike
from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QColor, QFont, QIcon, QPixmap
from PySide6.QtWidgets import QTabWidget, QVBoxLayout, QWidget

from decodescope.analysis.breakdown.breakdown import breakdown
from decodescope.analysis.breakdown.causes import CAUSES
from decodescope.analysis.requests.latency import finish_reasons
from decodescope.analysis.timing.machine import marks
from decodescope.analysis.timing.stages import clock_means, server_times, stage_names, stage_times
from decodescope.analysis.tokens.candidates import Candidate, candidates
from decodescope.analysis.tokens.distortion import distortion
from decodescope.formatting import (
    format_bytes,
    format_duration,
    format_narrow_percent,
    format_number,
    format_percent,
    format_token,
    visible,
)
from decodescope.presentation.costs import MARK_LABELS, name_of_step
from decodescope.presentation.grammar import UNLIKELY_CAUSES, format_bits
from decodescope.presentation.setup import prompt_gist
from decodescope.session import records
from decodescope.session.records import GrammarCheck, Origin
from decodescope.session.session import Session, rows_before
from decodescope.session.stages import STAGE_LABELS
from decodescope_app.gui.panels.inspector.funnel import FunnelView
from decodescope_app.gui.panels.inspector.token_list import TokenList
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.widgets.basic import Card, label, scrolled, show_tab, tooltip
from decodescope_app.gui.widgets.labels import ElidedLabel
from decodescope_app.gui.widgets.tables.text_table import TextTable
from decodescope_app.gui.widgets.theme import STAGE_COLOURS, Theme, fixed_font, tint

_CANDIDATE_COLUMNS = {
    "Candidate": "The most likely tokens. Those that the grammar masked are struck out.",
    "Model": "The model's own probability. vLLM and SGLang give it after the grammar's mask.",
    "Grammar": "The probability among the tokens that the grammar allowed.",
    "Final": "The probability of being sampled, after the grammar and the sampler.",
}
_ORIGINS = {
    Origin.ACCEPTED: "accepted",
    Origin.RELAXED: "accepted (relaxed rule)",
    Origin.CORRECTED: "rejected by the model",
    Origin.CORRECTED_BY_GRAMMAR: "rejected by the grammar",
}


def token_facts(session: Session, index: int) -> list[tuple[str, str, str]]:
    """Each fact's name, value and formula."""
    token = session.probes[index]
    if not session.info.observed.whole_distributions:
        server = session.info.server
        return _logprob_facts(session, index, f"They are {server.logprobs}." if server else "")
    facts = [
        (
            "Probability",
            format_percent(math.exp(token["logprob"])),
            "softmax(the model's raw logits).",
        ),
        (
            "Rank",
            f"{token['rank']:,}",
            "1 + the number of tokens that the model found more likely.",
        ),
        (
            "Entropy",
            f"{format_number(token['entropy'])} bits",
            "−Σ p log₂ p, of the model's probabilities.",
        ),
    ]
    if token["allowed_count"] < 0:
        return [*facts, ("Grammar", "not known yet", "The full masks are computed after the run.")]
    if session.spec_at(index).grammar:
        facts += _grammar_facts(session, index)
    if token["kept_count"] >= 0:
        facts.append(
            (
                "Kept by the sampler",
                f"{token['kept_count']:,}",
                "Those left after the sampler's filters.",
            )
        )
    return facts


def _logprob_facts(session: Session, index: int, origin: str) -> list[tuple[str, str, str]]:
    token, effect = session.probes[index], distortion(session, slice(index, index + 1))
    if math.isnan(token["logprob"]):
        return [
            ("Probability", "not known", "The untimed request gave no logprobs for this token.")
        ]
    facts = [
        ("Probability", format_percent(math.exp(token["logprob"])), f"From its logprobs. {origin}")
    ]
    if token["rank"] > 0:
        facts.append(("Rank", f"{token['rank']:,}", "Its rank among the most likely tokens."))
    if not math.isnan(bits := effect.least_bits[0]):
        formula = "−log₂ of the probability that is not known to be masked."
        facts.append(("Distortion", f"{format_bits(bits, is_exact=False)} bits", formula))
    return facts + _wanted_fact(session, effect.wanted[0])


def _wanted_fact(session: Session, wanted: int) -> list[tuple[str, str, str]]:
    if wanted < 0:
        return []
    text = format_token(session.piece(wanted))[:20]
    return [("Model wanted", text, "The model's top token, which the grammar masked.")]


def _grammar_facts(session: Session, index: int) -> list[tuple[str, str, str]]:
    token, effect = session.probes[index], distortion(session, slice(index, index + 1))
    count = f"{token['allowed_count']:,} of {session.vocabulary_size:,}"
    held = f"{format_percent(math.exp(token['allowed_logprob']))}, {effect.bits[0]:.2f} bits"
    facts = [
        ("Allowed tokens", count, "The tokens that the grammar's mask left."),
        (
            "Allowed probability",
            held,
            "The model's total probability of the allowed tokens, and −log₂ of it.",
        ),
    ]
    facts += _wanted_fact(session, effect.wanted[0])
    if cause := effect.odd_by[0]:
        formula = "Under 10% likely. The cause is whichever gave more of its −log₂ p."
        facts.append(("Unlikely token", UNLIKELY_CAUSES[cause], formula))
    if (check := session.tokens["check"][index]) == GrammarCheck.FREE:
        facts.append(
            ("Grammar", "not started", "The text that starts the grammar has not appeared yet.")
        )
    elif check:
        outcome = GrammarCheck(check).name.lower().replace("_", " ")
        formula = "The total variation distance between this distribution and mask-first's."
        facts += [
            ("Strategy", outcome, "How the grammar was checked."),
            ("Shift from mask-first", format_narrow_percent(token["shift"]), formula),
        ]
    return facts


class Inspector(Card):
    token_clicked = Signal(int)

    def __init__(self, theme: Theme) -> None:
        super().__init__("Token", "What is selected. Click a lane, a bar or a word to change that.")
        self.setMinimumSize(332, 150)
        self._theme = theme
        self.piece = ElidedLabel()
        self.piece.setFont(fixed_font())
        self.piece.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self._id = label(look="muted")
        self.heading.addWidget(self.piece, 1)
        self.heading.addWidget(self._id)
        self.facts, self.times = (TextTable({"Figure": "", "Value": ""}) for _ in range(2))
        self.facts.setHeaderHidden(True)
        self.times.setHeaderHidden(True)
        self.candidates = TextTable(_CANDIDATE_COLUMNS)
        self.funnel = FunnelView(theme)
        figures = QWidget()
        layout = QVBoxLayout(figures)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(2)
        self._tables = self.facts, self.candidates, self.times
        for table in self._tables:
            layout.addWidget(table)
        layout.addStretch()
        self.tabs = QTabWidget()
        self.causes = TextTable({"Its time went to": "", "Time": "", "Share": ""})
        self.tabs.addTab(scrolled(figures), "Token")
        self.tabs.addTab(self.causes, "Request")
        self.funnel_page = scrolled(self.funnel)
        self.tabs.addTab(self.funnel_page, "Sampler stages")
        self.list = TokenList()
        self.tabs.addTab(self.list, "List")
        self.list.table.item_clicked.connect(
            lambda row: self.token_clicked.emit(int(self.list.tokens[row]))
        )
        self.tabs.currentChanged.connect(lambda: self.show_frame(self._frame))
        self.body.addWidget(self.tabs)
        self._frame: Frame | None = None

    def begin_session(self, session: Session) -> None:
        self.list.clear()
        self._offer(self.list, False)
        self._offer(self.funnel_page, _has_the_sampler(session))
        is_about_requests = session.info.recorded_at or len(session.requests) > 1
        if is_about_requests and session.info.spec.detail != "full":
            self.tabs.setCurrentWidget(self.causes)
        elif self.tabs.currentWidget() is self.causes:
            self.tabs.setCurrentIndex(0)

    def _offer(self, page: QWidget, is_offered: bool) -> None:
        if not is_offered and self.tabs.currentWidget() is page:
            self.tabs.setCurrentIndex(0)
        show_tab(self.tabs.tabBar(), self.tabs.indexOf(page), is_offered)

    def show_list(self, session: Session, tokens: ArrayLike, which: str, stage: str) -> None:
        self.list.show_tokens(session, tokens, which, stage)
        self._offer(self.list, True)
        self.tabs.setCurrentWidget(self.list)

    def show_frame(self, frame: Frame | None) -> None:
        self._frame = frame
        if self.tabs.currentWidget() is self.funnel_page:
            self.funnel.show_frame(frame)
        if frame and self.tabs.currentWidget() is self.causes:
            self._show_the_request(frame.session, frame.request)
            return
        for table in self._tables:
            table.clear()
        if not frame or frame.selected is None:
            self.title.setText("Token")
            self.piece.show_text("none selected")
            self._id.clear()
            self.candidates.setHeaderHidden(True)
            return
        session, index = frame.session, frame.selected
        token, probed = session.tokens[index], len(session.probes) > 0
        self.title.setText(f"Token {frame.output.searchsorted(index):,}")
        self.piece.show_text(format_token(session.piece(token["id"])))
        self._id.setText(f"id {token['id']}" if session.info.observed.token_ids else "")
        for name, value, formula in token_facts(session, index) if probed else []:
            self.facts.add([name, value]).setToolTip(0, tooltip(formula))
        if origin := _ORIGINS.get(token["origin"]):
            knows_why = session.info.observed.decisions
            self.facts.add(["Draft token", origin if knows_why else origin.split()[0]])
        self._show_times(session, int(token["step"]))
        is_whole = session.info.observed.whole_distributions
        self.candidates.setColumnHidden(2, not (is_whole and session.spec_at(index).grammar))
        self.candidates.setColumnHidden(3, not _has_the_sampler(session))
        for candidate in candidates(session, index) if probed else []:
            text = format_token(session.piece(candidate.token_id))
            self._add_candidate(candidate, text, session.info.observed.token_ids)
        self.candidates.setHeaderHidden(not self.candidates.topLevelItemCount())
        for table in self._tables:
            table.fit_height()

    def _show_the_request(self, session: Session, request: int) -> None:
        self.title.setText(visible(f"Request {session.label(request)}"))
        self.piece.show_text(visible(prompt_gist(session, request)))
        self._id.clear()
        self.causes.clear()
        parts, estimated = breakdown(session)
        own = {cause: times[request] for cause, times in parts.items() if times[request] > 0}
        for cause, time in own.items():
            about = "≈ " if cause in estimated else ""
            share = format_narrow_percent(time / sum(own.values()))
            row = self.causes.add([CAUSES[cause].label, about + format_duration(time), share])
            row.setIcon(0, _swatch(CAUSES[cause].colour))
        if not own:
            reason = finish_reasons(session)[request]
            self.causes.add([f"Its finish reason: {reason}" if reason else "It has not ended yet."])

    def _show_times(self, session: Session, index: int) -> None:
        step = session.steps[index : index + 1]
        name = name_of_step(session, index)
        if session.info.observed.engine_steps and len(session.requests) > 1:
            name += f", batch {step['batch'][0]}"
        row = self.times.add([name, format_duration(step["total_ms"][0])])
        bold = QFont()
        bold.setBold(True)
        for column in (0, 1):
            row.setFont(column, bold)
        if not session.info.observed.engine_steps:
            if not math.isnan(told := server_times(session)[index]):
                self.times.add(["By the server's clock", format_duration(told)])
            if (
                count := rows_before(session.tokens, index + 1) - rows_before(session.tokens, index)
            ) > 1:
                self.times.add(["Arrived together", f"{count:,} tokens"])
        for stage in stage_names(session):
            row = self.times.add(
                [STAGE_LABELS[stage], format_duration(stage_times(step, stage)[0])]
            )
            row.setIcon(0, _swatch(STAGE_COLOURS[stage]))
            row.setToolTip(1, tooltip(_by_clock(step, stage)))
        if (hidden := step["grammar_hidden_ms"][0]) > 0:
            self.times.add(["Mask time overlapped", format_duration(hidden)])
        for cause, marked in marks(step).items():
            if marked[0]:
                name = f"▾ {MARK_LABELS[cause]}"
                self.times.add([name, format_duration(step[f"{cause}_ms"][0])])
        if (cached_tokens := step["cached_tokens"][0]) >= 0:
            self.times.add(["KV cache", f"{cached_tokens:,} tokens"])
        memory = session.tables["memory"]
        for sample in memory[: rows_before(memory, index + 1)][-1:]:
            row = self.times.add(["Memory", format_bytes(sample["used_bytes"])])
            cache = (
                f"{format_bytes(sample['cache_bytes'])} of "
                f"{format_bytes(sample['cache_reserved_bytes'])}"
            )
            row.setToolTip(1, tooltip(f"At step {sample['step']:,}. KV cache: {cache}."))

    def _add_candidate(self, candidate: Candidate, text: str, has_id: bool) -> None:
        shares = (candidate.probability, candidate.grammar_probability, candidate.final_probability)
        row = self.candidates.add([text, *map(format_narrow_percent, shares)])
        row.setToolTip(0, tooltip(f"{text}\nid {candidate.token_id}" if has_id else text))
        font = fixed_font()
        font.setStrikeOut(candidate.grammar_probability is None)
        row.setFont(0, font)
        for column, share in enumerate((None, *shares)):
            if share:
                row.setToolTip(column, format_number(share))
            if candidate.chosen:
                row.setBackground(column, tint(self._theme.accent, 0.22))
            elif candidate.final_probability == 0:
                row.setForeground(column, QColor(self._theme.muted))


def _by_clock(step: records.Table, stage: str) -> str:
    clocks = zip(
        ("Host wall", "Thread CPU", "Device"), clock_means(step, stage).values(), strict=True
    )
    return "\n".join(f"{name}: {format_duration(time)}" for name, time in clocks)


def _has_the_sampler(session: Session) -> bool:
    return session.info.spec.detail == "full" and not session.info.server


@cache
def _swatch(colour: str) -> QIcon:
    pixmap = QPixmap(9, 9)
    pixmap.fill(QColor(colour))
    return QIcon(pixmap)
