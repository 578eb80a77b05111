"""A copy of the source with a few lines changed, as a later build would have them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import decodescope


class LaterBuild:
    def __init__(self, folder):
        self.root = folder / "later"
        source = Path(decodescope.__file__).parent
        shutil.copytree(source, self.root / "decodescope", ignore=shutil.ignore_patterns("*.pyc"))

    def insert(self, file, before, text):
        source = (path := self.root / "decodescope" / file).read_text(encoding="utf-8")
        assert source.count(before) == 1
        path.write_text(source.replace(before, text + before), encoding="utf-8")

    def python(self, *words):
        # The rest of the path may be what finds the app.
        env = os.environ | {"PYTHONPATH": os.pathsep.join([str(self.root), *sys.path])}
        command = [sys.executable, *map(str, words)]
        return subprocess.run(
            command, env=env, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def cli(self, *words):
        return self.python("-m", "decodescope_app", *words)
