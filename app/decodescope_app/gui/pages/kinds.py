"""Each kind of result's page."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

from decodescope.formatting import visible
from decodescope.presentation.blocks import FactList, Grid
from decodescope.presentation.decision import Decision
from decodescope.presentation.setup import format_versions
from decodescope.results.kinds import kind_of
from decodescope.studies.best_configuration.result import BestConfiguration
from decodescope.studies.best_configuration.wording import decide_best
from decodescope.studies.experiment.decision import decide
from decodescope.studies.experiment.result import ExperimentResult
from decodescope.studies.experiment.wording import shown_agreement
from decodescope.studies.grammar_bench.contract import GrammarBenchResult
from decodescope.studies.load_sweep.decision import decide_between
from decodescope.studies.load_sweep.result import LoadResult
from decodescope.studies.sampler_check.contract import SamplerCheckResult
from decodescope.studies.sampler_check.wording import sampler_name
from decodescope_app.gui.pages.page import Page
from decodescope_app.gui.pages.session import session_page
from decodescope_app.gui.panels.studies.agreement import AgreementView
from decodescope_app.gui.panels.studies.decision import SideBars
from decodescope_app.gui.panels.studies.grammar_bench_plots import MaskTimePlot, ScalingPlot
from decodescope_app.gui.panels.studies.load_plots import load_plots
from decodescope_app.gui.panels.studies.sampler_check_plots import Shown, sampler_check_plots
from decodescope_app.gui.widgets.theme import LIGHT

_MAX_AGREEMENT_PLOTS = 4


@contextmanager
def _page(title: str, result: object) -> Iterator[Page]:
    """The report's conclusions, then the plots that the caller adds, and then its tables."""
    kind = kind_of(result)
    page, blocks = Page(title, kind.headline(result)), list(kind.blocks(result))
    conclusions = list(takewhile(lambda block: not isinstance(block, Grid), blocks))
    page.add_blocks(conclusions)
    yield page
    page.add_blocks(blocks[len(conclusions) :])


@contextmanager
def _decision_page(title: str, result: object, decision: Decision) -> Iterator[Page]:
    """The sentence, the table and its plot. The caller's plots follow what to keep."""
    kind = kind_of(result)
    page, blocks = Page(title, kind.headline(result)), list(kind.blocks(result))
    opening, table_end = len(list(decision.blocks())), 2 if decision.figures else 1
    page.add_blocks(blocks[:table_end])
    if (bars := SideBars(LIGHT, decision)).figures:
        page.body.addWidget(bars)
    page.add_blocks(blocks[table_end:opening])
    yield page
    page.add_blocks(blocks[opening:])


def load_sweep_page(result: LoadResult) -> Page:
    opened = _page(result.name, result)
    if result.other:
        decision = decide_between(result, result.other)
        opened = _decision_page(" and ".join(decision.names), result, decision)
    with opened as page:
        page.add_plots(load_plots(LIGHT), result, 320)
    return page


def best_configuration_page(result: BestConfiguration) -> Page:
    with _decision_page("The best configuration", result, decide_best(result)) as page:
        return page


def experiment_page(result: ExperimentResult) -> Page:
    title = f"{', '.join(variant.name for variant in result.variants)} against {result.base.name}"
    with _decision_page(title, result, decide(result)) as page:
        for variant in result.variants[:_MAX_AGREEMENT_PLOTS]:
            if agreement := shown_agreement(variant):
                (view := AgreementView(LIGHT)).text.hide()
                page.add_plots([view], agreement, 240)
                view.title.setText(visible(f"{variant.name}: {view.title.text()}"))
    return page


def grammar_bench_page(result: GrammarBenchResult) -> Page:
    with _page("Optimised grammar" if result.optimised else "Grammar engines", result) as page:
        if not result.optimised:
            page.add_plots([MaskTimePlot(LIGHT), ScalingPlot(LIGHT)], result, 280)
    return page


def sampler_check_page(result: SamplerCheckResult) -> Page:
    with _page(sampler_name(result), result) as page:
        if result.worst_row is not None:
            shown = Shown(result, result.rows[result.worst_row])
            frequencies, *others = sampler_check_plots(LIGHT)
            page.add_plots([frequencies], shown, 260)
            page.add_plots(others, shown, 260)
    if result.versions:
        page.add_blocks([FactList({"Versions": format_versions(result.versions)})])
    return page


PAGES: dict[str, Callable[[Any], Page]] = {
    "session": session_page,
    "load_sweep": load_sweep_page,
    "best_configuration": best_configuration_page,
    "experiment": experiment_page,
    "grammar_bench": grammar_bench_page,
    "sampler_check": sampler_check_page,
}


def report_page(result: object) -> Page:
    return PAGES[kind_of(result).name](result)
