"""Code runs only from a model that the user has named."""

import pytest

import tiny
from decodescope.errors import DecodescopeError
from decodescope.spec.trust import Trust
from decodescope.studies.experiment import plans
from decodescope_app.cli.run import spec_from


@pytest.fixture
def own_code(tmp_path):
    """A model that leaves a mark when its code runs."""
    return tiny.save_with_code(tmp_path / "own", mark := tmp_path / "ran"), mark


@pytest.mark.parametrize(
    ("text", "named"),
    [("speculation: {{draft: {own}}}", "speculation.draft"), ("model: {own}", "model")],
)
def test_a_run_file_cannot_widen_trust(engine, tiny_model, own_code, tmp_path, text, named):
    own, mark = own_code
    (path := tmp_path / "a.yaml").write_text("prompt: Hi\nmax_tokens: 3\n" + text.format(own=own))
    options = {"trust_remote_code": True} | ({} if named == "model" else {"model": tiny_model})
    with pytest.raises(DecodescopeError, match="name it on the command line"):
        engine.run(spec_from(path, options), tmp_path / "a.h5")
    assert not mark.exists()
    engine.run(spec_from(path, options | {named: own}), tmp_path / "a.h5")
    assert mark.exists()


def test_nor_by_a_revision_or_by_a_key_of_its_own(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "prompt: Hi\nrevision: refs/pr/7\nspeculation: {draft: c/d, trust_remote_code: true}"
    )
    options = {"model": "a/b", "trust_remote_code": True}
    spec = spec_from(path, options)
    assert spec.trust_remote_code is spec.speculation.trust_remote_code is False
    assert spec_from(path, options | {"revision": "refs/pr/7"}).trust_remote_code


def test_a_sweep_runs_the_code_of_a_sessions_draft_only_if_it_is_named(tiny_model, run):
    session = run(speculation={"draft": tiny_model, "baseline": False}, trust_remote_code=True)
    assert session.spec_to_repeat().trust_remote_code is False
    for models in ((), (tiny_model,)):
        spec = plans.vary(session, {}, trust=Trust(models=models)).specs["the session"]
        assert spec.speculation.trust_remote_code is bool(models)


def test_in_the_window_another_model_or_any_file_clears_the_tick(window, tiny_spec, tmp_path):
    (path := tmp_path / "a.yaml").write_text("speculation: {draft: a/b}")
    for change in (
        lambda: window.take_files([path]),
        lambda: window.form.speculation.set_value("speculation.draft", "c/d"),
        lambda: window.form.model.setText("e/f"),
    ):
        window.form.fill(tiny_spec(trust_remote_code=True))
        assert window.form.spec().trust_remote_code
        change()
        assert not window.form.spec().trust_remote_code


def test_the_window_refuses_a_run_file_that_names_a_sampler_file(window, tmp_path):
    (path := tmp_path / "a.yaml").write_text("prompt: Mine\nsampling: {sampler: 's.py:f'}")
    window.take_files([path])
    assert "which is code" in window.banner.text() and window.form.spec().prompt != "Mine"
