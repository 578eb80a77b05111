"""The views, laid out. Only those in sight are drawn."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar, cast

from numpy.typing import ArrayLike
from PySide6.QtGui import QKeySequence, QShortcut
from PySide6.QtWidgets import QMenu, QSizePolicy, QStackedWidget, QWidget

from decodescope.analysis.findings import Finding, findings, is_ready_for_findings
from decodescope.analysis.tokens.rule_costs import RuleCost, by_rule
from decodescope.session.info import Progress
from decodescope.session.session import Session, rows_before
from decodescope_app.gui.form.rule_tints import RuleTints
from decodescope_app.gui.panels.findings import FindingsView
from decodescope_app.gui.panels.histograms import choose_subjects
from decodescope_app.gui.panels.inspector.inspector import Inspector
from decodescope_app.gui.panels.output.output import OutputView
from decodescope_app.gui.panels.summary import SummaryStrip
from decodescope_app.gui.start.no_run import NoRunView
from decodescope_app.gui.state.pacer import Pacer
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.state.preferences import Preferences
from decodescope_app.gui.tabs.grammar import GrammarTab
from decodescope_app.gui.tabs.requests import RequestsTab
from decodescope_app.gui.tabs.run_page import RunPage
from decodescope_app.gui.tabs.speculation import SpeculationTab
from decodescope_app.gui.tabs.tab_bar import SESSION_TABS, TabBar
from decodescope_app.gui.tabs.timing import TimingTab
from decodescope_app.gui.tabs.tools.experiment import ExperimentTab
from decodescope_app.gui.tabs.tools.grammar_bench import GrammarBenchTab
from decodescope_app.gui.tabs.tools.launch import LaunchTab
from decodescope_app.gui.tabs.tools.load_sweep import LoadSweepTab
from decodescope_app.gui.tabs.tools.model_info import ModelInfoTab
from decodescope_app.gui.tabs.tools.sampler_check import SamplerCheckTab
from decodescope_app.gui.tabs.tools.tool_tab import ToolTab
from decodescope_app.gui.widgets.basic import (
    DropDown,
    column,
    copy_inputs,
    link_button,
    row_of,
    scrolled,
    with_tooltip,
)
from decodescope_app.gui.widgets.maximiser import Maximiser
from decodescope_app.gui.widgets.splitters import splitters
from decodescope_app.gui.widgets.theme import Theme
from decodescope_app.gui.workbench import Workbench

_TOOL_TABS: list[type[ToolTab]] = [
    LoadSweepTab,
    LaunchTab,
    ExperimentTab,
    GrammarBenchTab,
    SamplerCheckTab,
    ModelInfoTab,
]
T = TypeVar("T", bound=ToolTab)
# Following a grammar through more tokens takes seconds, so it waits for the Grammar tab.
_TINTED_AT_ONCE = 2000
_STAGE_OF_FINDING = {"slow_sampler": "sampling", "slow_grammar": "grammar", "slow_masks": "grammar"}


class View(Protocol):
    def show_frame(self, frame: Frame | None) -> None: ...


class Dashboard(QWidget):
    def __init__(self, theme: Theme, workbench: Workbench) -> None:
        super().__init__()
        self._workbench = workbench
        self._playhead = playhead = workbench.playhead
        self.summary = SummaryStrip()
        self.timing = TimingTab(theme, playhead.timeline)
        self.grammar = GrammarTab()
        self.requests = RequestsTab(theme)
        self.speculation = SpeculationTab(theme)
        self.output = OutputView(theme)
        self.inspector = Inspector(theme)
        self.findings = FindingsView()
        self.rule_tints = RuleTints(workbench.form.grammar.text, self)
        self.tools = {tab.title: tab(theme) for tab in _TOOL_TABS}
        self.no_run = NoRunView(workbench)
        self.tabs = TabBar({tab.title: tab.purpose for tab in _TOOL_TABS})
        self.tool_menu = QMenu(self)
        for tab in _TOOL_TABS:
            action = self.tool_menu.addAction(f"{tab.title}: {tab.purpose}")
            action.triggered.connect(lambda _=False, own=tab: self._open_tool(own))
        self.span = with_tooltip(
            link_button(""), "Every statistic covers only this range. Click to clear it."
        )
        self.axis = DropDown({"tokens": "By token", "time": "By time"})
        self.axis.choose(playhead.timeline.axis)
        self._lay_out()
        self.maximiser = Maximiser(self._pages, theme)
        self._pacer = Pacer(self, catch_up=self._draw_what_is_new)
        self._untinted: Session | None = None
        self._last_pass: object = None
        # While a session has chosen the axis.
        self._users_axis: str | None = None
        self._paced: list[Callable[[], None]] = []
        self._connect()

    @property
    def tab(self) -> str:
        return self.tabs.title

    @property
    def page(self) -> QWidget:
        if self.maximiser.card:
            return self.maximiser.card
        if self.tab in self.tools:
            return self.tools[self.tab]
        return self._run_page if self._playhead.frame() else self.no_run

    @property
    def exportable(self) -> object | None:
        """The session, or the saved kind of result that the tab is showing."""
        if self.tab in SESSION_TABS:
            return self._playhead.session
        return None if self.tab == ModelInfoTab.title else self._workbench.results.get(self.tab)

    def tool(self, kind: type[T]) -> T:
        return cast(T, self.tools[kind.title])

    def show_result(self, result: object) -> None:
        tab = next(tab for tab in self.tools.values() if tab.result_type is type(result))
        if not self._workbench.live.busy:
            self.maximiser.restore()
        self.show_tab(tab.title)
        self._show_page()
        tab.take_result(result)

    def compare_with(self, path: Path) -> None:
        """With the session or the load sweep that is showing."""
        if self.tab == LoadSweepTab.title:
            self.tool(LoadSweepTab).lay_over(path)
        else:
            self.tool(ExperimentTab).compare_with(path)

    def _open_tool(self, tool: type[ToolTab]) -> None:
        self.show_tab(tool.title)
        if tool.reads_settings:
            self._workbench.settings_wanted.emit()

    def preview_prompt(self) -> None:
        self.tool(ModelInfoTab).inspect(with_prompts=True)

    def take_inputs_of(self, other: "Dashboard") -> None:
        for title, tool in self.tools.items():
            copy_inputs(other.tools[title], tool)
        copy_inputs(other.requests.limits, self.requests.limits)

    def remember(self, preferences: Preferences) -> None:
        self.maximiser.restore()
        self._run_page.show_tab("Timing")
        preferences.setValue("axis", self._users_axis or self.axis.value)
        preferences.setValue("heat map", self.timing.shows_heat.isChecked())
        for name, splitter in splitters(self).items():
            preferences.setValue(name, splitter.saveState())

    def restore(self, preferences: Preferences) -> None:
        self.axis.choose("time" if preferences.value("axis") == "time" else "tokens")
        self.timing.shows_heat.setChecked(bool(preferences.value("heat map", False, bool)))
        for name, splitter in splitters(self).items():
            splitter.restoreState(preferences.bytes_of(name))

    def show_tab(self, title: str) -> None:
        self.tabs.choose(title)

    def show_the_session(self) -> None:
        if self.tab not in SESSION_TABS:
            self.show_tab("Timing")

    def begin_session(self, session: Session) -> None:
        self.maximiser.restore()
        if session.info.recorded_at or len(session.requests) > 1:
            # The lanes need a clock.
            self._users_axis = self._users_axis or self.axis.value
            self.axis.choose("time")
        elif self._users_axis:
            self.axis.choose(self._users_axis)
            self._users_axis = None
        if session.outcome.status == "running":
            # It is of an earlier session, and would be taken for this one's.
            self.tabs.withdraw(ExperimentTab.title)
        self.inspector.begin_session(session)
        self.requests.begin_session(session)
        self.rule_tints.show_costs("", [])
        self.output.choose_tint_for(session)
        choose_subjects(self.timing.latency, self.timing.probability, session)

    def show_conclusions(self, session: Session) -> None:
        """What is worked out once, when a run has ended."""
        self._show_findings(session)
        self._untinted = session
        if session.outcome.status != "running" and len(session.tokens) <= _TINTED_AT_ONCE:
            self._tint_the_rules()

    def _show_findings(self, session: Session) -> None:
        is_ready = is_ready_for_findings(session) or session.info.recorded_at
        found = findings(session) if is_ready else []
        if found != self.findings.findings:
            self.findings.show_findings(found)
        self._run_page.fit_findings()

    def _show_findings_so_far(self, progress: Progress) -> None:
        """As each further pass begins, with what the earlier ones have added."""
        session = self._workbench.playhead.session
        if not session or session.outcome.status != "running" or not is_ready_for_findings(session):
            return
        if session.info.recorded_at:
            return
        if (this_pass := (session.info.started, progress.text)) != self._last_pass:
            self._last_pass = this_pass
            with self._workbench.banner.catching():
                self._show_findings(session)
                # The views that take turns may still show an earlier part of the run.
                self._pacer.reset()
                self._draw_what_is_new()

    def _tint_the_rules(self) -> None:
        if (session := self._untinted) and (grammar := session.info.spec.grammar):
            self.rule_tints.show_costs(grammar.text, by_rule(session))
        self._untinted = None

    def draw(self) -> None:
        self.tabs.offer_what_applies(self._playhead.session)
        tab, frame = self.tab, self._playhead.frame()
        if not frame and tab in SESSION_TABS:
            self.maximiser.restore()
        self._show_page()
        self._pacer.reset()
        self._paced = [self._playhead.progressed.emit, self._offer_tabs]
        is_timing = bool(frame) and tab == "Timing"
        self.axis.setVisible(is_timing)
        self.timing.shows_heat.setVisible(is_timing and self.timing.heat_map.applies_to(frame))
        self.span.setVisible(bool(frame and frame.span) and tab in SESSION_TABS)
        if not frame or tab not in SESSION_TABS:
            return
        if frame.span:
            first, end = (
                rows_before(frame.whole.tokens, step) for step in (frame.span[0], frame.span[1] + 1)
            )
            self.span.setText(f"Tokens {first:,} to {max(first, end - 1):,} ✕")
        self._run_page.show_tab(tab)
        if tab == "Grammar":
            self._tint_the_rules()
        views: list[View] = [self.summary, *self._views_in(tab)]
        for view in (*views, self.output, self.output.pages):
            view.show_frame(frame)
        self._paced += [partial(self._draw_view, view) for view in (*views, self.output.pages)]
        if frame.whole.info.recorded_at:
            self._paced.append(self._show_a_recordings_findings)

    def _offer_tabs(self) -> None:
        self.tabs.offer_what_applies(self._playhead.session)

    def _show_a_recordings_findings(self) -> None:
        """It may last for hours, so they do not wait for its end."""
        if (session := self._playhead.session) and session.outcome.status == "running":
            self._show_findings(session)

    def _views_in(self, tab: str) -> tuple[View, ...]:
        views: dict[str, tuple[View, ...]] = {
            "Timing": (self.timing, self.timing.histograms, self.inspector),
            "Grammar": (self.grammar, self.inspector),
            "Requests": (self.requests,),
            "Speculation": (self.speculation, self.inspector),
        }
        return views[tab]

    def _draw_the_timeline(self) -> None:
        if self.tab == "Timing" and (frame := self._playhead.frame()):
            if self.maximiser.card is self.timing.lanes and not self.timing.lanes.applies_to(frame):
                self._bring_the_panels_back()
            self.timing.show_frame(frame)

    def _draw_what_is_new(self) -> None:
        """A frame of a live run or a replay: new bars and text, and other views in their turn."""
        share = self._workbench.live.shares.statistics
        if self.tab not in SESSION_TABS or not (frame := self._playhead.frame()):
            self._pacer.draw_what_is_due(self._paced, share)
            return
        with self._workbench.banner.catching():
            if self.tab == "Timing":
                self.timing.show_new_steps(frame)
            self.output.show_frame(frame)
            self._pacer.draw_what_is_due(self._paced, share)

    def _draw_view(self, view: View) -> None:
        view.show_frame(self._playhead.frame())

    def _show_page(self) -> None:
        self._pages.setCurrentWidget(self._scrolled.get(self.page, self.page))

    def _redraw(self) -> None:
        with self._workbench.banner.catching():
            self.draw()

    def _bring_the_panels_back(self) -> None:
        self.maximiser.restore()
        self._redraw()

    def list_tokens(self, tokens: ArrayLike, which: str, stage: str) -> None:
        assert self._playhead.session
        if self.maximiser.card:
            self._bring_the_panels_back()
        self.inspector.show_list(self._playhead.session, tokens, which, stage)

    def _show_finding(self, finding: Finding) -> None:
        self.maximiser.restore()
        if not finding.tokens:
            self.requests.show_only(finding.requests, "From the finding")
            self._playhead.select_request(finding.requests[0])
            if finding.kind == "prefix_changed":
                self.output.pages.choose("Changes")
                self._run_page.make_room_below()
            elif len(finding.requests) > 1 and not finding.cost_ms:
                self.show_tab("Requests")
            return
        stage = _STAGE_OF_FINDING.get(finding.kind, "total")
        self.show_tab("Grammar" if finding.kind in ("slow_masks", "overridden") else "Timing")
        self._playhead.select(finding.tokens[0])
        self.list_tokens(finding.tokens, "from this finding", stage)

    def _show_rule(self, rule: RuleCost) -> None:
        if self._playhead.session and rule.tokens:
            self.show_the_session()
            self._playhead.select(rule.tokens[0])
            self.list_tokens(rule.tokens, f"in {rule.name}", "grammar")

    def _connect(self) -> None:
        playhead = self._playhead
        for plot in self.timing.along_the_run:
            plot.step_clicked.connect(playhead.select_step)
            plot.span_selected.connect(playhead.select_span)
        for histogram in (self.timing.latency, self.timing.probability):
            histogram.tokens_selected.connect(self.list_tokens)
        for clicked in (
            self.grammar.token_clicked,
            self.output.token_clicked,
            self.inspector.token_clicked,
        ):
            clicked.connect(playhead.select)
        for view in (self.requests, self.timing.lanes):
            view.request_clicked.connect(playhead.select_request)
        self.output.request.valueChanged.connect(playhead.select_request)
        self.output.request_found.connect(playhead.select_request)
        self.output.pages.profile_wanted.connect(self._workbench.request_wanted)
        self.output.pages.tabs.tabBarClicked.connect(self._run_page.make_room_below)
        self.output.pages.said.connect(self._workbench.status.show_text)
        self._workbench.live.progressed.connect(self._show_findings_so_far)
        self.findings.shown.connect(self._show_finding)
        self.findings.tried.connect(self.tool(ExperimentTab).try_finding)
        self.findings.fixed.connect(self.tool(ExperimentTab).fix_grammar)
        self.findings.optimised.connect(self.tool(GrammarBenchTab).optimise_the_sessions)
        self.grammar.rule_clicked.connect(self.rule_tints.go_to)
        self.grammar.rule_clicked.connect(self._workbench.settings_wanted)
        for chosen in (self.grammar.rule_clicked, self.rule_tints.rule_chosen):
            chosen.connect(self._show_rule)
        self.speculation.check.clicked.connect(self.tool(ExperimentTab).check_draft_lengths)
        self.grammar.measure.clicked.connect(self.tool(ExperimentTab).measure_grammar_overhead)
        for title, tab in self.tools.items():
            tab.attach(self._workbench)
            tab.show_result(self._workbench.results.get(title))
        self.span.clicked.connect(lambda: playhead.select_span(None))
        self.axis.changed.connect(
            lambda: playhead.timeline.set_axis(playhead.session, self.axis.value)
        )
        self.timing.shows_heat.toggled.connect(self._bring_the_panels_back)
        self.tabs.currentChanged.connect(self.maximiser.restore)
        self.maximiser.changed.connect(self._redraw)
        QShortcut(QKeySequence("M"), self).activated.connect(self.maximiser.toggle_under_pointer)
        playhead.advanced.connect(self._draw_what_is_new)
        playhead.timeline.changed.connect(self._draw_the_timeline)

    def _lay_out(self) -> None:
        views = (self.timing, self.grammar, self.requests, self.speculation)
        tabs: dict[str, QWidget] = dict(zip(SESSION_TABS, views, strict=True))
        self._run_page = RunPage(self.summary, tabs, self.output, self.findings, self.inspector)
        self._scrolled = {page: scrolled(page) for page in (self._run_page, *self.tools.values())}
        self._pages = QStackedWidget()
        for page in (self.no_run, *self._scrolled.values()):
            # A page that is out of sight must not set the window's least size.
            page.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
            self._pages.addWidget(page)
        tools = link_button("Tools ▾", self.tool_menu)
        top = row_of(self.tabs, tools, None, self.span, self.axis, self.timing.shows_heat)
        column(self, top, self._pages)
