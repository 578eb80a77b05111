"""The Python API."""

import subprocess
import sys

import numpy as np
import pytest

import decodescope
from paper import paper_session, save


def test_the_python_api(engine, tiny_model, tmp_path):
    settings = {"model": tiny_model, "prompts": ["a", "b"], "max_tokens": 5, "device": "cpu"}
    ran = decodescope.run(decodescope.RunSpec(**settings), str(tmp_path / "a.h5"), engine=engine)
    loaded = decodescope.load(tmp_path / "a.h5")
    assert decodescope.report(loaded) == decodescope.report(ran)
    for name, length in {
        "tokens": 10,
        "steps": 10,
        "requests": 2,
        "places": 0,
        "rounds": 0,
    }.items():
        assert {column.shape for column in decodescope.table(loaded, name).values()} == {(length,)}
    requests = decodescope.table(loaded, "requests")
    assert requests["ttft_ms"].dtype == float and np.isnan(requests["compile_ms"]).all()
    assert decodescope.compare(ran, loaded).variants[0].stages["total"].ratio == 1


def test_it_takes_paths_as_well_as_sessions(tmp_path):
    first, second = (
        paper_session([b"a"] * 3, [100, 100 + step, 100 + 2 * step]) for step in (10, 20)
    )
    paths = str(save(first, tmp_path / "a.h5")), save(second, tmp_path / "b.h5")
    assert [decodescope.report(path)["summary"]["tpot_ms"] for path in paths] == [10, 20]
    assert decodescope.table(paths[0], "tokens")["time_ms"].tolist() == [100, 110, 120]
    result = decodescope.compare(first, paths[1])
    assert result.variants[0].stages == decodescope.compare(*paths).variants[0].stages
    assert decodescope.report(result)["stages"]["total"]["ratio"] == 2
    with pytest.raises(decodescope.DecodescopeError, match="Cannot read"):
        decodescope.report(tmp_path / "none.h5")


def test_its_names_show_in_dir_and_to_a_type_checker(tmp_path):
    assert {"run", "load", "table", "report", "compare", "Engine", "RunSpec"} <= set(
        dir(decodescope)
    )
    (path := tmp_path / "user.py").write_text(
        "import decodescope\nreveal_type(decodescope.load('a.h5'))\ndecodescope.lode('a.h5')\n"
    )
    command = [sys.executable, "-m", "mypy", "--config-file=", "--cache-dir", tmp_path, path]
    printed = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stdout
    assert 'session.Session"' in printed and 'has no attribute "lode"' in printed
