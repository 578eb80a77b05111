import tiny


def test_the_funnel_shows_what_dry_and_xtc_did(window, run, tmp_path):
    a, b = tiny.make_tokenizer().convert_tokens_to_ids(["a", "b"])
    sampling = {"logit_bias": [f"{a}=30", f"{b}=27"], "min_p": 0.001, "order": "llama.cpp"}
    sampling |= {"dry_multiplier": 0.01, "xtc_probability": 1, "xtc_threshold": 0.001}
    session = run(sampling=sampling, max_tokens=5)
    assert set(session.tokens["id"]) == {b}
    window.open(tmp_path / "0.h5")
    view = window.dashboard.inspector.funnel
    window.dashboard.inspector.tabs.setCurrentWidget(window.dashboard.inspector.funnel_page)
    window.playhead.select(4)
    stages = {name: cells for name, *cells in view.stages.cells()[1]}
    assert [stages[name][0] for name in ("DRY", "min-p", "XTC")] == ["1 changed", "2", "1"]
    assert stages["DRY"][2].endswith("s")
    fates = {token: cells[1:] for token, *cells in view.fates.cells()[1]}
    assert fates["a"] == ["XTC", "+30"] and fates["b"][0] == "100%"
