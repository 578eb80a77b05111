import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PySide6.QtGui import QImage

from decodescope.session.reader import read_session
from decodescope.spec.settings import SETTINGS
from decodescope_app.gui.widgets.theme import STAGE_COLOURS
from own_files import FAULTY_SAMPLERS
from paper import EOS, paper_session, save

COMMAND = Path(sys.executable).with_name("decodescope")


def test_run_report_and_run_again(cli, tiny_model, tmp_path):
    (tmp_path / "a.regex").write_text("[a-z]{8}\n")
    ran = cli("run", "-o", "a.h5", "--model", tiny_model, "--prompt", "Hi", "--grammar", "a.regex",
              "--seed", 3, "--top-k", 5, "--json")  # fmt: skip
    assert ran.returncode == 0, ran.stderr
    data = json.loads(cli("report", "a.h5", "--json").stdout)
    assert data == json.loads(ran.stdout)
    assert (data["status"], data["speculation"], data["findings"]) == ("finished", None, [])
    assert re.fullmatch("[a-z]{8}", text := data["requests"][0]["text"])
    assert {"mean_ms", "p50_ms", "p99_ms", "max_ms"} <= set(data["stages"]["sampling"])

    (tmp_path / "a.regex").unlink()
    again = cli("run", "-o", "b.h5", "--config", "a.h5", "--max-tokens", 99)
    assert f"\n{text}\n" in again.stdout and "Grammar mask" in again.stdout
    order = [again.stdout.index(word) for word in ("indings", "TPOT", "Output", "Versions")]
    assert order == sorted(order)
    assert read_session(tmp_path / "b.h5").info.spec.max_tokens == 99


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run -o a.h5", "No prompt"),
        ("run -o a.h5 --prompt Hi --top-p 2", "top_p"),
        ("run -o a.h5 --prompt Hi --top-k many", "--top-k"),
        ("run -o a.h5 --prompt Hi --grammar none.json", "Cannot read none.json"),
        ("run -o none/a.h5 --prompt Hi", "does not exist"),
        ("report none.h5 --json", "Cannot read none.h5"),
        ("export saved.h5 -o a.pdf", ".png, .md, .csv, .json or .h5"),
        ("", "no display"),
    ],
)
def test_bad_input_exits_2_with_one_line(cli, tmp_path, words, message):
    save(paper_session([EOS]), tmp_path / "saved.h5")
    result = cli(*words.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr and len(result.stderr.splitlines()) == 1


def test_model_text_does_nothing_to_the_terminal(cli, tmp_path):
    save(paper_session([b"[red]:smile:\x1b[2J\x07", EOS]), tmp_path / "a.h5")
    assert r"[red]:smile:\x1b[2J\x07" in cli("report", "a.h5").stdout


def test_png_needs_no_display_and_shows_the_stages(cli, tmp_path):
    times = {"forward_ms": 5, "sampling_ms": 2, "grammar_mask_ms": 2}
    save(paper_session([b"a"] * 30, grammar=True, **times), tmp_path / "a.h5")
    assert cli("export", "a.h5", "-o", "a.png").returncode == 0
    image = QImage(str(tmp_path / "a.png"))
    column = {image.pixelColor(image.width() // 3, y).name() for y in range(image.height())}
    assert {STAGE_COLOURS[stage] for stage in ("forward", "sampling", "grammar_mask")} <= column
    assert cli("export", "a.h5", "-o", "a.png").returncode == 2


def test_ctrl_c_saves_the_run(tiny_model, tmp_path):
    (tmp_path / "a.regex").write_text("[a-z]{8000}")
    words = f"run -o a.h5 --model {tiny_model} --prompt Hi --grammar a.regex --max-tokens 8000"
    with subprocess.Popen([COMMAND, *words.split()], cwd=tmp_path) as process:
        while not (tmp_path / "a.h5").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    assert (process.returncode, read_session(tmp_path / "a.h5").outcome.status) == (130, "stopped")


def test_doctor(cli):
    result = cli("doctor")
    assert result.returncode == 0
    assert all(word in result.stdout for word in ("torch", "xgrammar", "Device cpu", "no display"))


def test_the_help_of_run_groups_every_option(cli):
    sections = dict(part.split(":\n", 1) for part in cli("run", "-h").stdout.split("\n\n")[3:])
    assert "--top-k N" in sections["Sampling and length"] and "--json" in sections["Options"]
    assert "--grammar FILE" in sections["Grammar"]
    assert all(declared.option in "".join(sections.values()) for declared in SETTINGS.values())


def test_grammar_prints_json_whether_or_not_an_engine_accepts(cli, tiny_model, tmp_path):
    (tmp_path / "good.txt").write_bytes(b"a\r\n")
    (tmp_path / "bad.txt").write_bytes(b"a\n")
    words = "grammar a.gbnf --text good.txt --text bad.txt --engine llguidance --json --tokenizer"
    for rule, status, accepted in ((r'"a\r\n"', 0, [True, False]), ('"a', 2, [None, None])):
        (tmp_path / "a.gbnf").write_text(f"root ::= {rule}")
        result = cli(*words.split(), tiny_model)
        (figures,) = json.loads(result.stdout)["engines"].values()
        assert (result.returncode, figures["accepted"]) == (status, accepted)
    assert figures["status"] == "refused" and "line 1" in figures["message"]


def test_verify_exits_by_its_verdict_and_its_file_reports_the_same(cli, tmp_path):
    np.save(tmp_path / "p.npy", [[0.5, 0.3, 0.15, 0.05]] * 2)
    words = (
        "verify --probs p.npy --top-p 0.6,0.9 --draws 20000 --json --overwrite -o v.h5 --sampler"
    )
    for function, status, verdict in (("right", 0, "pass"), ("one_more_by_p", 1, "fail")):
        result = cli(*words.split(), f"{FAULTY_SAMPLERS}:{function}")
        data = json.loads(result.stdout)
        assert (result.returncode, data["verdict"]) == (status, verdict)
        assert [row["valid_tokens"] for row in data["rows"]] == [2, 3]
    assert json.loads(cli("report", "v.h5", "--json").stdout) == data


def test_a_run_file_cannot_run_a_sampler_file(cli, tmp_path):
    (tmp_path / "s.py").write_text("open('ran', 'w')")
    (tmp_path / "run.yaml").write_text("prompt: Hi\nsampling: {sampler: 's.py:f'}")
    result = cli("run", "-o", "a.h5", "--config", "run.yaml")
    assert result.returncode == 2 and "--sampler" in result.stderr
    assert not (tmp_path / "ran").exists()


def test_a_pipe_with_a_windows_code_page_gets_the_report(tmp_path):
    save(paper_session([EOS]), tmp_path / "a.h5")
    command = [COMMAND, "report", tmp_path / "a.h5"]
    ran = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True
    )
    assert (ran.returncode, ran.stderr) == (0, b"") and b"TTFT" in ran.stdout
