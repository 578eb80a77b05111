"""Sessions and results that between them fill every tab of the window."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from decodescope.session.info import Observed, ServerInfo
from decodescope.session.records import partial_rows
from decodescope.spec.groups.slo import SLO
from decodescope.studies.experiment.ratios import compare_sessions
from decodescope.studies.load_sweep.result import LoadPoint, LoadResult
from decodescope_app.gui.tabs.tab_bar import SESSION_TABS
from own_files import unpacked
from paper import paper_session, paper_set, paper_speculation, save

_STARTED = datetime(2030, 1, 2, tzinfo=UTC)


def load_sweep():
    """Three rates. The last is over the limit at its p99, but not at its p50."""
    points = [
        LoadPoint(
            **dict.fromkeys(("concurrency", "first_error", "ttft_mean_ms", "tpot_mean_ms")),
            **dict.fromkeys(("offered_rate", "requests_per_second", "goodput"), rate),
            **dict.fromkeys(("mean_prompt_tokens", "mean_output_tokens", "requests"), 200),
            **dict.fromkeys(("errors", "unfinished"), 0),
            started=_STARTED,
            output_tokens_per_second=200 * rate,
            ttft_p50_ms=100 * rate,
            ttft_p99_ms=400 * rate,
            tpot_p50_ms=10 * rate,
            tpot_p99_ms=12 * rate,
            total_p50_ms=2000 * rate,
            intervals={},
            within_limits=rate < 4,
            overloaded=False,
            client_behind=False,
            is_steady=True,
        )
        for rate in (1, 2, 4)
    ]
    return LoadResult(
        started=_STARTED,
        name="llama-server at http://localhost:8080",
        setup={},
        limits=SLO(ttft_ms=1000),
        is_finished=True,
        points=points,
        capacity_rps=4,
        capacity_reached=True,
        max_rate_within_limits=2,
        knee=1,
        notes=[],
    )


def _with_a_grammar(word, slowness):
    """It is cut off, and has a slow grammar: two findings."""
    noise = np.random.default_rng(0).uniform(1, 1.5, 200) * slowness
    times = {"forward_ms": 3 * noise, "sampling_ms": noise / 10, "grammar_mask_ms": 2 * noise}
    session = paper_session([word] * 200, finish="length", grammar=True, **times)
    session.tokens["mask_ms"] = 2 * noise
    return session


def _served():
    session = paper_set([[100 + 30 * request + 10 * n for n in range(20)] for request in range(30)])
    server = ServerInfo(kind="vllm", title="vLLM", url="http://localhost:8000", speculates=False)
    unseen = Observed(stage_times=False, token_ids=False, whole_distributions=False)
    session.tables["server_metrics"] = partial_rows(
        "server_metrics", 3, time_ms=[100, 600, 1100], running=[1, 8, 2], waiting=2, kv_usage=0.7
    )
    spec = session.info.spec.model_copy(update={"requests": 30})
    changes = {"server": server, "observed": unseen, "hardware": None, "spec": spec}
    return replace(session, info=session.info.model_copy(update=changes))


def walk_the_tabs(window, folder):
    """Shows one tab after another, with something in it, and yields its name."""
    dashboard, slow = window.dashboard, _with_a_grammar(b" word", 1.2)
    sessions = {
        "grammar": slow,
        "speculation": paper_speculation(plain_ms=[9, 10, 11]),
        "server": _served(),
    }
    paths = {name: save(session, folder / f"{name}.h5") for name, session in sessions.items()}
    for name, path in (paths | {"released": unpacked("format-1.h5", folder)}).items():
        window.open(path)
        assert window.workbench.path == path, window.banner.text()
        dashboard.timing.shows_heat.setChecked(name == "released")
        for index in range(dashboard.tabs.count()):
            if dashboard.tabs.isTabVisible(index) and dashboard.tabs.tabText(index) in SESSION_TABS:
                dashboard.tabs.setCurrentIndex(index)
                yield f"{dashboard.tab} of {name}"
    dashboard.show_tab("Timing")
    dashboard.list_tokens([1, 2], "for a test", "total")
    for index in range(dashboard.inspector.tabs.count()):
        dashboard.inspector.tabs.setCurrentIndex(index)
        yield dashboard.inspector.tabs.tabText(index)
    for tab in dashboard.tools:
        dashboard.show_tab(tab)
        yield f"{tab}, empty"
    for kind in ("experiment", "grammar_bench", "sampler_check"):
        window.open(unpacked(f"format-1-{kind}.h5", folder))
        yield kind
    dashboard.show_result(load_sweep())
    yield "load sweep"
    names = "A (2030-01-02_10-20-30.456.h5)", "B (2030-01-02_10-25-35.789.h5)"
    dashboard.show_result(compare_sessions(slow, _with_a_grammar(b" other", 0.5), names))
    for page in ("Speed", "Answers"):
        dashboard.tools["Compare"].show_page(page)
        yield f"two sessions' {page}"
