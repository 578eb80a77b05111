"""A server that we started, seen through its keeper."""

import base64
import codecs
import inspect
import json
import queue
import re
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

from decodescope.backends.launch import keeper
from decodescope.backends.launch.command import without_assignments, without_secrets
from decodescope.backends.local.location import ssh_command
from decodescope.backends.server.link.helper import helper_command
from decodescope.errors import DecodescopeError, LinkLostError

_PING_SECONDS = 2
_KEPT_LINES, _LINE_LENGTH = 200, 1000
# A keeper gives its server ten seconds to end, and then kills it.
_ENDING_SECONDS = 20
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_OVER_SSH = "python3 -I -c 'import json,sys;exec(json.loads(sys.stdin.readline()))'"


class Ports(NamedTuple):
    # Where we reach the server, and where it listens. They differ over ssh.
    ours: int
    its: int


class Report(NamedTuple):
    """More of one of the plug-in's logs, or word that each has had its turn, or all is sent."""

    kind: str
    name: str = ""
    data: bytes = b""


class ServerProcess:
    """Close it, or use `with`. With no command, it only reads the logs in `folder`."""

    def __init__(
        self,
        command: Sequence[str],
        ssh: str | None = None,
        *,
        ports: Ports | None = None,
        environment: Mapping[str, str] | None = None,
        files: Mapping[str, str] | None = None,
        folder: str | None = None,
        on_output: Callable[[str], None] = lambda line: None,
    ) -> None:
        """`files` are written to a temporary folder on the command's Python path."""
        words, assigned = without_assignments(command)
        self._command, self._ssh, self._on_output = command, ssh, on_output
        self._what = f"start {words[0]}" if words else "read the plug-in's folder"
        self.lines: deque[str] = deque(maxlen=_KEPT_LINES)
        # The server's exit status, once it has ended.
        self.status: int | None = None
        self._problem: DecodescopeError | None = None
        self._wants_reports = bool(files or folder)
        self._reports: queue.Queue[Report] = queue.Queue(64)
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        program = helper_command(keeper.__name__)
        if ssh:
            self._outbox.put(_keepers_source())
            program = ssh_command(ssh, _OVER_SSH, _forwarding(ports))
        order = {"command": words, "environment": assigned | dict(environment or {})}
        self._outbox.put(
            order
            | {"files": dict(files or {}), "folder": folder}
            | {"port": ports and ports.its, "is_remote": bool(ssh)}
        )
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the reader)
        pipe = subprocess.PIPE
        try:
            # Ctrl+C is for the client, which then stops the server in good order.
            self._keeper = subprocess.Popen(
                program, stdin=pipe, stdout=pipe, stderr=self._errors, start_new_session=True
            )
        except OSError as error:
            self._errors.close()
            raise DecodescopeError(f"Cannot start {program[0]}: {error.strerror}.") from error
        for work in (self._read, self._write):
            threading.Thread(target=work, name="server link", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Returns once the server has gone."""
        self._wants_reports = False
        self._outbox.put(None)
        try:
            self._keeper.wait(_ENDING_SECONDS)
        except subprocess.TimeoutExpired:
            self._keeper.kill()

    @property
    def is_running(self) -> bool:
        return self.status is None and not self._problem

    def check(self) -> None:
        """Raises if the command could not be run, or if the link has dropped."""
        if self._problem:
            raise self._problem

    def drain(self) -> None:
        """Asks for the rest of the logs, which ends with the report "drained"."""
        self._outbox.put("drain")

    def forget_the_logs(self) -> None:
        self._wants_reports = False
        self._outbox.put("forget")

    def report(self, timeout: float) -> Report | None:
        try:
            return self._reports.get(timeout=timeout)
        except queue.Empty:
            self.check()
            return None

    def end_of_output(self, count: int = 12) -> str:
        """It is saved with a result, and a server may have echoed its key."""
        return without_secrets("\n".join(list(self.lines)[-count:]), self._command)

    def _write(self) -> None:
        assert self._keeper.stdin
        with suppress(OSError), self._keeper.stdin as stream:
            while True:
                try:
                    message = self._outbox.get(timeout=_PING_SECONDS if self._ssh else None)
                except queue.Empty:
                    message = "ping"
                if message is None:
                    return
                stream.write(json.dumps(message).encode() + b"\n")
                stream.flush()

    def _read(self) -> None:
        assert self._keeper.stdout
        decoder, unfinished = codecs.getincrementaldecoder("utf-8")("replace"), ""
        mark, has_started = keeper.MARK.encode(), False
        with self._keeper.stdout as stream:
            # A login script on another host may print lines of its own.
            for line in (line for line in stream if line.startswith(mark) and line[-1:] == b"\n"):
                match json.loads(line[len(mark) :]):
                    case ["started"]:
                        has_started = True
                    case ["problem", text]:
                        self._problem = DecodescopeError(f"Cannot {self._what}: {text}.")
                    case ["output", _, data]:
                        text = unfinished + decoder.decode(base64.b64decode(data))
                        *lines, unfinished = re.split(r"[\r\n]", text)
                        self._take_output(lines)
                    case ["ended", status]:
                        self._take_output([unfinished])
                        self.status = status
                    case ["log", name, data]:
                        self._pass_on(Report("log", name, base64.b64decode(data)))
                    case [kind]:
                        self._pass_on(Report(kind))
        self._keeper.wait()
        with self._errors:
            self._problem = self._problem or self._explain_the_silence(has_started)
        self._outbox.put(None)

    def _take_output(self, lines: list[str]) -> None:
        for line in filter(str.strip, lines):
            self.lines.append((line := _COLOUR.sub("", line))[:_LINE_LENGTH])
            self._on_output(line)

    def _pass_on(self, report: Report) -> None:
        while self._wants_reports:
            with suppress(queue.Full):
                return self._reports.put(report, timeout=0.1)

    def _explain_the_silence(self, has_started: bool) -> DecodescopeError:
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        last_words = f" Its last output was: {lines[-1]}" if lines else ""
        if not self._ssh:
            return DecodescopeError(f"The process that looks after the server died.{last_words}")
        if has_started:
            return LinkLostError(f"The link to {self._ssh} dropped.{last_words}")
        return DecodescopeError(
            f"Cannot reach {self._ssh}. Check that `ssh {self._ssh}` needs no password, and that "
            f"python3 is there.{last_words}"
        )


def _forwarding(ports: Ports | None) -> list[str]:
    if not ports:
        return []
    tunnel = f"127.0.0.1:{ports.ours}:127.0.0.1:{ports.its}"
    return ["-o", "ExitOnForwardFailure=yes", "-L", tunnel]


def _keepers_source() -> str:
    if getattr(sys, "frozen", False):
        raise DecodescopeError(
            "This stand-alone viewer cannot start a server over ssh. Install decodescope with pip."
        )
    return inspect.getsource(keeper)
