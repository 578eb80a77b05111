"""The install without torch on Windows' own Python, which has no uvloop."""

import pytest

import decodescope
import wine
from stand_in import says

pytestmark = [
    pytest.mark.servers,
    pytest.mark.skipif(not (wine.PREFIX / "installed").exists(), reason="needs Wine and MinGW"),
]

APPLICATION = (
    "import os; from applications import post, user;"
    "print(post(os.environ['OLLAMA_HOST'], '/v1/chat/completions', user('Hi'))[0])"
)
# Wine drops Qt's variables, so they are set from within.
EXPORT = (
    "import os, sys; os.environ['QT_QPA_PLATFORM'] = 'offscreen';"
    "os.environ['QT_QPA_FONTDIR'] = 'Z:/usr/share/fonts/truetype/dejavu';"
    "sys.argv[1:] = 'export a.h5 -o a.png'.split(); import decodescope_app.__main__"
)


def test_recording_sending_again_and_exporting(stand_in, tmp_path):
    server = stand_in(lambda body: says("Grü", "ße"))
    command = ("-m", "decodescope_app")
    served = ("--server", server.url)
    for words in (
        (*command, "record", "-o", "a.h5", *served, "--", "python", "-c", APPLICATION),
        (*command, "run", "--config", "a.h5", "-o", "b.h5", *served),
        ("-c", EXPORT),
    ):
        done = wine.python(*words, cwd=tmp_path, errors="replace")
        assert not done.returncode, done.stderr
    for name in ("a.h5", "b.h5"):
        assert decodescope.report(tmp_path / name)["requests"][0]["text"] == "Grüße"
    assert server.bodies[0] == server.bodies[1] and (tmp_path / "a.png").stat().st_size
