"""The first minute: the start view, the fields that apply, and the wait for a run."""

import psutil
import pytest
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QInputDialog, QLabel, QMessageBox

from decodescope.backends.local.engine import Engine
from decodescope.backends.local.location import Location
from decodescope.errors import DecodescopeError
from decodescope.spec.groups.model import DEFAULT_MODEL
from decodescope_app.gui.start import preloading, start_view
from stand_in import paced

PATIENCE_MS = 120_000


@pytest.fixture
def preloads(monkeypatch):
    """Counts them, and starts no process."""
    calls = []
    monkeypatch.setattr(Engine, "preload", lambda engine: calls.append(engine))
    return calls


@pytest.fixture
def greeted(new_window, preloads):
    def make():
        (window := new_window()).greet()
        return window

    return make


def choose(window, target, name, button=None):
    window.start.names[target].setText(name)
    (button or window.start.go_on[target]).click()


def shown(form):
    for section in form.sections.values():
        section.unfold()
    return {
        key for each in form.sections for key, field in each.inputs.items() if field.isVisible()
    }


def test_it_asks_until_the_user_has_chosen(greeted):
    for _ in range(2):
        window = greeted()
        assert window.start.isVisible() and not window.form.isVisible()
        window.close()
    choose(window := greeted(), "model", "a/b")
    window.close()
    later = greeted()
    assert not later.start.isVisible() and later.form.spec().model == "a/b"
    later.toolbar.new.trigger()
    assert later.start.isVisible()


def test_the_example_runs_with_one_click(greeted, monkeypatch):
    asked = []
    monkeypatch.setattr(Engine, "run", lambda _, spec, *args, **options: asked.append(spec))
    (window := greeted()).start.example.click()
    window.close()
    assert asked[0].model == DEFAULT_MODEL and asked[0].grammar.format == "json"


def test_without_torch_it_suggests_a_server(greeted, monkeypatch):
    monkeypatch.setattr(start_view, "find_spec", lambda name: None)
    start = greeted().start
    assert start.suggested is start.recording.record
    assert any("torch is not installed" in each.text() for each in start.findChildren(QLabel))


def test_each_choice_shows_only_its_own_fields_and_no_grammar(greeted):
    window, own = greeted(), {"dtype", "gpu_layers", "timeout"}
    for target, name, key in (
        ("model", "a/b", "dtype"),
        ("gguf", "llama3", "gpu_layers"),
        ("server", "127.0.0.1:1", "timeout"),
    ):
        choose(window, target, name)
        assert shown(window.form) & own == {key} and window.form.spec().grammar is None


def test_a_setting_that_does_not_apply_shows_while_it_is_set(window, tiny_spec):
    window.form.fill(spec := tiny_spec(gpu_layers=3))
    assert "gpu_layers" in shown(window.form) and window.form.spec() == spec


def test_the_switch_follows_the_name_and_remembers_each_kinds(window):
    picker = window.form.picker
    picker.name.setText("a.gguf")
    assert picker.target == "gguf"
    picker.buttons["server"].click()
    with pytest.raises(DecodescopeError, match="Enter the server's URL"):
        window.workbench.backend()
    picker.name.setText("127.0.0.1:1")
    picker.server.key.setText("sk-1")
    picker.buttons["gguf"].click()
    assert window.form.spec().model == "a.gguf" and window.workbench.backend() is window.live.engine
    picker.buttons["server"].click()
    assert (picker.server.url, picker.server.key.text()) == ("http://127.0.0.1:1", "sk-1")


def test_switching_away_and_back_does_not_agree_to_a_sessions_server(window, tiny_spec):
    window.form.fill_for_server(tiny_spec(), "http://127.0.0.1:1", "m", is_confirmed=False)
    for target in ("model", "server"):
        window.form.picker.buttons[target].click()
    assert window.form.server.is_unconfirmed


def test_like_reads_none_and_sets_nothing_else(window, tiny_spec):
    form = window.form
    assert form.loading.inputs["like"].currentText() == "none" and form.spec().like is None
    form.fill(tiny_spec(like="vllm"))
    penalties = form.sections[form.stages]
    assert not form.stages.isVisible() and penalties.count.text() == ""
    form.stages.set_value("sampling.typical_p", 0.5)
    assert penalties.count.text() == "1 set"


def test_a_python_files_classes_are_offered_without_running_it(window, tmp_path, monkeypatch):
    def refuse(parent, title, question, names, *_):
        offered.extend(names)
        return "", False

    offered = []
    monkeypatch.setattr(QInputDialog, "getItem", refuse)
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Address: ...\nclass Person: ..."
    (tmp_path / "a.py").write_text(code)
    window.take_files([tmp_path / "a.py"])
    assert offered == ["Person", "Address"] and not (tmp_path / "ran").exists()


def test_capacity_opens_the_load_tab_and_asks_for_prompts(greeted):
    window = greeted()
    choose(window, "server", "http://127.0.0.1:1", window.start.capacity)
    assert window.dashboard.tab == "Load" and window.form.prompt.choose_file.isVisible()
    assert window.form.requests.inputs["limits.ttft_ms"].isVisible()


def test_a_new_choice_asks_before_it_replaces_edits(greeted):
    window = greeted()
    window.form.prompt.text.set_value("Mine")
    choose(window, "model", "a/b")
    assert window.form.spec().prompt == "Mine"
    window.findChild(QMessageBox).button(QMessageBox.StandardButton.Yes).click()
    assert window.form.spec().model == "a/b" and window.form.spec().prompt != "Mine"


def test_the_engine_starts_early_only_for_a_run_here(greeted, preloads, monkeypatch):
    window = greeted()
    assert len(preloads) == 1
    choose(window, "server", "http://127.0.0.1:1")
    window.close()
    window = greeted()
    assert len(preloads) == 1
    window.form.set_location(Location(python="another"))
    window.form.picker.buttons["model"].click()
    assert len(preloads) == 1
    window.form.set_location(Location())
    window.form.picker.buttons["gguf"].click()
    assert len(preloads) == 2
    monkeypatch.setattr(preloading, "find_spec", lambda name: None)
    window.form.picker.buttons["model"].click()
    assert len(preloads) == 2


def test_an_early_engine_imports_torch_answers_and_ends_for_a_server(qtbot, window):
    def has_torch():
        return any("libtorch" in part.path for part in psutil.Process(pid).memory_maps())

    window.greet()
    pid = window.live.engine.pid
    qtbot.waitUntil(has_torch, timeout=PATIENCE_MS)
    with pytest.raises(DecodescopeError, match="does not exist"):
        window.live.engine.ask("model_info", [{"model": "absent.gguf"}, False])
    assert window.live.engine.pid == pid
    choose(window, "server", "http://127.0.0.1:1")
    assert window.live.engine.pid is None


def test_loading_shows_in_place_of_the_plots_and_can_be_cancelled(qtbot, window, home, tiny_spec):
    window.form.fill(spec := tiny_spec())
    window.run()
    qtbot.waitUntil((view := window.dashboard.no_run).isVisible)
    assert view.text.text() == spec.model and view.cancel.isVisible()
    qtbot.mouseClick(view.cancel, Qt.MouseButton.LeftButton)
    qtbot.waitUntil(lambda: not window.live.busy, timeout=PATIENCE_MS)
    assert "cancelled" in view.title.text() and not list(home.glob("sessions/*.h5"))


def test_list_models_fills_the_list_and_saves_nothing(qtbot, window, stand_in, home):
    window.form.model.setText(stand_in(paced(0, 0.001), "vllm").url)
    with qtbot.waitSignal(window.live.ended, timeout=PATIENCE_MS):
        window.form.server.list_models.click()
    assert window.form.server.model.itemText(0) == "m" and "vLLM" in window.status.text.text()
    assert not list(home.glob("sessions/*.h5"))


def test_the_window_and_its_form_fit_a_laptops_screen(qtbot, window):
    window.draw()
    least = window.minimumSizeHint()
    assert least.width() <= 1366 and least.height() <= 690
    window.resize(1366, 728)
    qtbot.waitUntil(lambda: window.form.visibleRegion().boundingRect() == window.form.rect())
