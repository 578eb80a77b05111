"""A real sshd on loopback."""

import getpass
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

SSHD = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin")


@contextmanager
def running_sshd(folder):
    """Gives what follows `ssh`, and the process. It reads none of the user's keys or settings."""
    if not SSHD:
        pytest.skip("needs sshd")
    for key in ("host", "user"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True
        )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "sshd").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\n"
        f"AuthorizedKeysFile {folder}/user.pub\n"
        "PidFile none\nStrictModes no\nUsePAM no\n"
        "PasswordAuthentication no\nKbdInteractiveAuthentication no\n"
    )
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "ssh").write_text(
        f"HostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nIdentityFile {folder}/user\n"
        "IdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {folder}/known\nBatchMode yes\n"
    )
    if os.geteuid() == 0:
        # sshd needs it when it runs as root.
        Path("/run/sshd").mkdir(exist_ok=True)
    with subprocess.Popen([SSHD, "-D", "-E", folder / "log", "-f", folder / "sshd"]) as server:
        wait_until(
            lambda: (folder / "log").exists() and "listening" in (folder / "log").read_text()
        )
        yield f"-F {folder}/ssh gpu", psutil.Process(server.pid)
        server.terminate()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
