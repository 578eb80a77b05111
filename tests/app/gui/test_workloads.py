import pytest
from PySide6.QtCore import Qt

import tiny
from decodescope_app.gui.panels.speculation_plots import RoundPlot
from paper import paper_set, save

PATIENCE_MS = 120_000


def cells(table, column):
    return [table.rows.index(row, column).data() for row in range(table.rows.rowCount())]


def test_the_requests_view_sorts_filters_and_opens_a_request(qtbot, window, tmp_path):
    window.open(save(paper_set([[10, 20, 30], [40], [50, 90]]), tmp_path / "a.h5"))
    window.dashboard.show_tab("Requests")
    view, table = window.dashboard.requests, window.dashboard.requests.table
    tpot = [column.title for column in table.rows.columns].index("TPOT")
    table.sortByColumn(tpot, Qt.SortOrder.DescendingOrder)
    assert cells(table, tpot) == ["40.0 ms", "10.0 ms", "–"]
    first_row = table.visualRect(table.rows.index(0, 0)).center()
    qtbot.mouseClick(table.viewport(), Qt.MouseButton.LeftButton, pos=first_row)
    frame = window.dashboard.output.area.frame
    assert (frame.request, frame.selected) == (2, 5) and cells(table, 0) == ["2", "0", "1"]
    assert not any(widget.isVisible() for widget in (*view.plots, view.limits))
    view.filter.choose("no_tpot")
    assert cells(table, 0) == ["1"] and "TPOT leaves out 1" in view.facts.text()
    view.check_limits.click()
    qtbot.keyClicks(view.limits.inputs["limits.ttft_ms"], "45")
    assert "1 of 3 requests were over" in view.facts.text() and "Verdict: fail" in view.facts.text()


def test_the_form_gives_back_what_it_was_filled_with(window, tiny_spec):
    fim = {"order": "SP", "prefix_token": "<a>", "end_tokens": ["7"]}
    for settings in (
        {"prompt": "", "prefix": "a\r\n", "suffix": "", "fim": fim, "min_tokens": 2},
        {"prompts": [{"ids": [1]}, "b"], "concurrency": 4, "limits": "mixtral-8x7b"},
        {
            "prompts": ["b", "c"],
            "rate": 0.5,
            "batch_size": 3,
            "stop": ["\n"],
            "keep_logits": [1, 2],
        },
        {"speculation": {"draft": "a/b", "max_draft_len": 0, "relaxed": True, "thinking_end": 5}},
        {"speculative_config": {"num_nextn_predict_layers": 3, "sa_config": {"threshold": 2}}},
        {},
    ):
        window.form.fill(spec := tiny_spec(**settings))
        assert window.form.spec() == spec


def test_preview_shows_the_exact_infill_prompt(qtbot, live_window, tiny_spec, tmp_path):
    window, marks = live_window, ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
    tiny.make_tokenizer(marks).save_pretrained(tmp_path / "model")
    window.form.fill(tiny_spec(model=str(tmp_path / "model"), prompt="", prefix="a ", suffix="b"))
    window.form.prompt.preview.click()
    qtbot.waitUntil(lambda: not window.live.busy, timeout=PATIENCE_MS)
    assert window.dashboard.tab == "Model"
    assert window.dashboard.tools["Model"].prompt.toPlainText() == "<s>{}a·{}b{}".format(*marks)


def test_a_rounds_time_is_the_mean_over_rounds_and_not_steps(window, run, tmp_path):
    grammar = {"format": "regex", "text": "[de]{20}"}
    session = run(
        prompts=["a", "b", "c"], batch_size=2, grammar=grammar, speculation={"draft": "ngram"}
    )
    window.open(save(session, tmp_path / "drafts.h5"))
    window.dashboard.show_tab("Speculation")
    window.draw()
    steps = session.steps[session.tables["rounds"]["step"]]
    assert set(steps["batch"]) == {1, 2}
    parts = window.findChild(RoundPlot).bars.opts["x1"]
    assert parts[0] == pytest.approx(steps["draft_ms"].mean())
    assert sum(parts) == pytest.approx(steps["total_ms"].mean())
