"""Stays with a server: starts it, passes on its output and the plug-in's logs, and ends it.

It is a process of its own, so that the server ends even if its client is killed. Over ssh, this
file's text is sent to the other host's python3, so it uses only the standard library.

Each line of its input is JSON: first the order, and then "ping", "drain" or "forget". Each line of
its output is `MARK` and a JSON list, which begins with the kind of message.
"""

from __future__ import annotations

import base64
import ctypes
import json
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

MARK = "@decodescope "
LOG_SUFFIX = ".steps"
# In a value of the order's environment, it stands for the keeper's temporary folder.
HOME = "<home>"
_POLL_SECONDS, _READ_BYTES = 0.05, 2**19
# The plug-in writes ten times a second.
_DRAIN_SECONDS = 0.2
_GRACE_SECONDS = 10
# A remote client pings every few seconds, since sshd may never notice that a link has dropped.
_SILENCE_SECONDS = 20
_PR_SET_CHILD_SUBREAPER = 36


def say(*message: object) -> None:
    sys.stdout.write(f"\n{MARK}{json.dumps(message)}\n")
    sys.stdout.flush()


class Keeper:
    def __init__(self, order: dict[str, Any]) -> None:
        self._order = order
        self._home = Path(tempfile.mkdtemp(prefix="decodescope-"))
        self._logs = Path(order["folder"] or self._home / "logs").expanduser()
        self._positions: dict[Path, int] = {}
        self._server: subprocess.Popen[bytes] | None = None
        self._requests: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._status: int | None = None
        self._all_have_ended, self._is_ending = threading.Event(), threading.Event()
        self._heard = time.monotonic()

    def keep(self) -> None:
        for name in ("SIGTERM", "SIGHUP"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda *_: self._is_ending.set())
        # On Windows it shares the client's console.
        signal.signal(signal.SIGINT, lambda *_: None)
        try:
            self._start()
            # A write to a link that has stalled never returns, so this thread does not write.
            for work in (self._listen, self._report):
                threading.Thread(target=work, daemon=True).start()
            while not self._is_ending.wait(1):
                if self._order["is_remote"] and time.monotonic() - self._heard > _SILENCE_SECONDS:
                    break
        except OSError as error:
            say("problem", str(error.strerror))
        finally:
            self._end_the_server()
            shutil.rmtree(self._home, ignore_errors=True)
            os._exit(0)

    def _start(self) -> None:
        order = self._order
        (self._home / "logs").mkdir()
        if not self._logs.is_dir():
            raise OSError(0, f"there is no folder {self._logs}")
        for name, text in order["files"].items():
            (self._home / name).parent.mkdir(parents=True, exist_ok=True)
            (self._home / name).write_text(text, encoding="utf-8")
        if order["port"]:
            # Otherwise another program's server would be taken for ours.
            socket.create_server(("127.0.0.1", order["port"])).close()
        if not order["command"]:
            return
        if sys.platform == "linux":
            # A process that leaves its parent, as a daemon does, then becomes our child.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        with (self._home / "output").open("wb") as output:
            self._server = subprocess.Popen(
                [_with_home_folder(word) for word in order["command"]],
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        threading.Thread(target=self._wait, args=[self._server], daemon=True).start()

    def _environment(self) -> dict[str, str]:
        values = dict(os.environ, PYTHONUNBUFFERED="1")
        if getattr(sys, "frozen", False):
            values["LD_LIBRARY_PATH"] = values.get("LD_LIBRARY_PATH_ORIG", "")
        for name, value in self._order["environment"].items():
            values[name] = _with_home_folder(value).replace(HOME, str(self._home))
        if self._order["files"]:
            paths = (values.get("PYTHONPATH"), str(self._home))
            values["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
            # Where it is set, vLLM loads only the plug-ins that it lists.
            if "VLLM_PLUGINS" in values:
                values["VLLM_PLUGINS"] += ",decodescope"
        return values

    def _wait(self, server: subprocess.Popen[bytes]) -> None:
        """A script that ends well may have left its server running."""
        if status := server.wait():
            self._status = status
        with suppress(ChildProcessError):
            while sys.platform == "linux":
                os.wait()
        self._status = status
        self._all_have_ended.set()

    def _listen(self) -> None:
        with suppress(OSError, ValueError):
            for line in sys.stdin:
                self._heard = time.monotonic()
                self._requests.put(json.loads(line))
        self._is_ending.set()

    def _report(self) -> None:
        has_told_of_the_end = False
        try:
            say("started")
            while True:
                status, request = self._status, None
                with suppress(queue.Empty):
                    request = self._requests.get(timeout=_POLL_SECONDS)
                if request == "drain":
                    time.sleep(_DRAIN_SECONDS)
                elif request == "forget":
                    # A plug-in whose log has been deleted turns itself off.
                    shutil.rmtree(self._home / "logs", ignore_errors=True)
                self._send_what_is_new()
                say("drained" if request == "drain" else "caught_up")
                if status is not None and not has_told_of_the_end:
                    has_told_of_the_end = True
                    say("ended", status)
        except OSError as error:
            with suppress(OSError):
                say("problem", f"{error.filename}: {error.strerror}")
            self._is_ending.set()

    def _send_what_is_new(self) -> None:
        # A log's files are named LOG.NUMBER.steps, and only its last one grows.
        logs: dict[str, list[Path]] = {}
        for path in [*self._home.glob("output"), *sorted(self._logs.glob(f"*{LOG_SUFFIX}"))]:
            logs.setdefault(path.name.rsplit(".", 2)[0], []).append(path)
        sizes = {path: path.stat().st_size for paths in logs.values() for path in paths}
        # In turns, since the logs of one engine are read side by side.
        while any(self._positions.get(path, 0) < size for path, size in sizes.items()):
            for name, paths in logs.items():
                behind = [path for path in paths if self._positions.get(path, 0) < sizes[path]]
                if behind:
                    self._send_a_part(name, behind[0], sizes[behind[0]])
            say("turn")
        for paths in () if self._order["folder"] else logs.values():
            for path in paths[:-1]:
                path.unlink()

    def _send_a_part(self, name: str, path: Path, size: int) -> None:
        with path.open("rb") as file:
            file.seek(self._positions.get(path, 0))
            data = file.read(_READ_BYTES)
            self._positions[path] = file.tell() if data else size
        say("log" if path.suffix == LOG_SUFFIX else "output", name, base64.b64encode(data).decode())

    def _end_the_server(self) -> None:
        if not self._server:
            return
        if sys.platform == "win32":
            kill = ["taskkill", "/T", "/F", "/PID", str(self._server.pid)]
            subprocess.run(kill, capture_output=True, check=False)
            return
        self._signal(self._server.pid, signal.SIGTERM)
        self._all_have_ended.wait(_GRACE_SECONDS)
        # Each round makes the children of those that it kills our own.
        for _ in range(50):
            self._signal(self._server.pid, signal.SIGKILL)
            if self._all_have_ended.wait(0.1):
                return

    def _signal(self, group: int, number: int) -> None:
        with suppress(OSError):
            os.killpg(group, number)
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError, IndexError):
                parent, own_group = map(int, stat.read_bytes().rpartition(b")")[2].split()[1:3])
                if parent == os.getpid() and own_group != group:
                    os.kill(int(stat.parent.name), number)


def _with_home_folder(word: str) -> str:
    return str(Path(word).expanduser()) if word.startswith("~/") else word


def main() -> None:
    Keeper(json.loads(sys.stdin.readline())).keep()


if __name__ == "__main__":
    main()
