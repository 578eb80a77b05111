"""Which back end a command's options ask for."""

import os

from decodescope.backends.backend import Backend
from decodescope.backends.launch.launcher import Launcher
from decodescope.backends.local.engine import Engine
from decodescope.backends.server.link.address import key_in
from decodescope.backends.server.server import Server
from decodescope.errors import DecodescopeError
from decodescope.session.session import Session


def choose_backend(
    url: str | None, key_variable: str | None, ssh: str | None, python: str | None
) -> Backend:
    if url is None:
        if key_variable is not None:
            raise DecodescopeError("--api-key-env has no effect without --server. Leave it out.")
        return Engine(ssh, python)
    _refuse_beside("--server", ssh=ssh, python=python)
    return Server(url, None if key_variable is None else key_in(key_variable))


def choose_launcher(
    url: str | None, key_variable: str | None, ssh: str | None, python: str | None
) -> Launcher:
    _refuse_beside("--launch", server=url, python=python)
    return Launcher(ssh, None if key_variable is None else key_in(key_variable))


def _refuse_beside(option: str, **given: str | None) -> None:
    for name, value in given.items():
        # Its variable may be set for other runs.
        if value and value != os.environ.get(f"DECODESCOPE_{name.upper()}"):
            raise DecodescopeError(f"--{name} has no effect with {option}. Leave it out.")


def check_server_named(session: Session, url: str | None) -> None:
    """Sessions get passed around, so the URL in one is never contacted."""
    if session.info.server and url is None:
        where = f", at {session.info.server.url:.200}" if session.info.server.url else ""
        raise DecodescopeError(
            f"The session ran on a server{where}. To send requests there, or to another, name it "
            "with --server."
        )
