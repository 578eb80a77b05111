import json

from decodescope_app.gui.panels.studies.solution_dialog import SolutionDialog
from solutions import tensors, write_solution, write_workloads


def test_the_sampler_tab_verifies_a_solution(window, qtbot, tmp_path, monkeypatch):
    def fill_in(dialog):
        dialog.solution.setText(str(write_solution(tmp_path)))
        dialog.workloads.setText(str(write_workloads(tmp_path, [tensors([5, 9], [0.9, 0.8])])))
        dialog.trace.setText(str(tmp_path / "trace.jsonl"))
        return True

    monkeypatch.setattr(SolutionDialog, "exec", fill_in)
    tab = window.dashboard.tools["Sampler"]
    tab.source.setCurrentIndex(tab.source.findData("solution"))
    tab.draws.setText("10000")
    tab.start.click()
    qtbot.waitUntil(lambda: bool(tab.verdict.text()), timeout=60_000)
    assert tab.verdict.text() == "Pass" and "ms for a batch of 2" in tab.facts.text()
    assert json.loads((tmp_path / "trace.jsonl").read_text())["evaluation"]["status"] == "PASSED"
