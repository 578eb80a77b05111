"""Each kind of result's page."""

from collections.abc import Callable
from typing import Any

from decodescope.results.kinds import kind_of
from decodescope_app.gui.pages import studies
from decodescope_app.gui.pages.page import Page
from decodescope_app.gui.pages.session import session_page

PAGES: dict[str, Callable[[Any], Page]] = {
    "session": session_page,
    "load_sweep": studies.load_sweep_page,
    "experiment": studies.experiment_page,
    "grammar_bench": studies.grammar_bench_page,
    "sampler_check": studies.sampler_check_page,
}


def report_page(result: object) -> Page:
    return PAGES[kind_of(result).name](result)
