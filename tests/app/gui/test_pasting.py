import json

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QApplication

from decodescope.spec.pasted.reading import read_pasted
from decodescope_app.gui.importing.dropping import use_of
from decodescope_app.gui.importing.pasting import PasteDialog

COMMAND = (
    "llama-cli -m m.gguf -p Hi --min-p 0.1 --dry-multiplier 0.8 --dry-sequence-breaker none \\\n"
    "  --xtc-probability 0.5 -l 5-inf --samplers 'dry;temperature;min_p;xtc' --color"
)


def paste(qtbot, window, widget, text):
    QApplication.clipboard().setText(text)
    window.activateWindow()
    qtbot.waitUntil(window.isActiveWindow)
    widget.setFocus()
    qtbot.keyClick(widget, Qt.Key.Key_V, Qt.KeyboardModifier.ControlModifier)


def test_the_form_holds_all_that_a_pasted_command_says(qtbot, window):
    for widget in (window, window.form.model):
        window.form.model.setText("other")
        paste(qtbot, window, widget, COMMAND)
        assert window.form.spec() == read_pasted(COMMAND).resolve()[0]
    assert window.form.spec().sampling.dry_sequence_breakers == ()
    assert "--color" in window.banner.text()


def test_in_the_prompt_a_command_is_text(qtbot, window):
    paste(qtbot, window, window.form.prompt.text, COMMAND)
    spec = window.form.spec()
    assert COMMAND in spec.prompt and not spec.like


def test_a_refused_text_changes_nothing_until_it_is_mended(qtbot, window):
    before = window.form.spec()
    paste(qtbot, window, window, "llama-server --top-k 3 --lora a.gguf")
    dialog = window.findChild(PasteDialog)
    assert "--lora is unsupported" in dialog.refusal.text() and window.form.spec() == before
    dialog.text.set_value("llama-server --top-k 3")
    dialog.accept()
    spec = window.form.spec()
    assert (spec.model, spec.prompt, spec.grammar) == (before.model, before.prompt, before.grammar)
    assert spec.sampling.top_k == 3 and "sampling.temperature" in spec.left_to_stack


def test_a_url_in_a_request_never_reaches_the_form(window):
    window.pasting.take("""curl http://x.test/completion -d '{"prompt": "Hi", "top_k": 3}'""")
    assert window.form.spec().sampling.top_k == 3 and not window.form.server.is_in_use


def test_dropped_files(window, tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    files = {
        "Modelfile": "FROM a:1b\nPARAMETER top_k 1",
        "run.txt": "llama-cli -m a:1b --top-k 2",
        "body.json": json.dumps({"model": "a:1b", "messages": messages, "top_k": 3}),
    }
    for top_k, (name, text) in enumerate(files.items(), 1):
        (tmp_path / name).write_text(text)
        window.take_files([tmp_path / name])
        assert (window.form.spec().model, window.form.spec().sampling.top_k) == ("a:1b", top_k)
    (tmp_path / "row.json").write_text(json.dumps({"messages": messages}))
    assert use_of(tmp_path / "row.json") == "prompts"
