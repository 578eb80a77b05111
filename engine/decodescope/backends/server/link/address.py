"""A server's URL as users paste it, and the secrets that go with it."""

import base64
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from decodescope import __version__
from decodescope.backends.server.link.messages import Endpoint
from decodescope.backends.server.link.redaction import Redactor
from decodescope.errors import DecodescopeError
from decodescope.protocols.known import protocol_at

_OPENAI_ROUTE = re.compile(r"/(chat/completions|completions|responses|messages|models)$")
_OWN_ROUTE = re.compile(r"^/api$|/(completion|infill|api/(chat|generate|tags))$")
_SAFE = "/%:@!$&'()*+,;=?"
# Every other value in a query may be a key.
_PUBLIC_IN_A_QUERY = ("api-version", "model")
_NAME_OF_A_KEY = re.compile(
    r"(?i)secret|passw|passphrase|credential|signature|apikey|auth(?!ors?(?![a-z]))"
    # These may end a longer word, as in accesstoken.
    r"|(key|token|cred)(s|id|value)?(?![a-z])"
    # These are in too many other words, such as opencode, design and bypass.
    r"|(?<![a-z])(api|app|access|pass)?(sig|sign|pass|code)(?![a-z])"
)
_NO_KEY = re.compile(r"encoding|idempotency|claude-code")
_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z]).{12,}|[A-Za-z]{20,}")
_WORDS = re.compile(r"[A-Za-z]+|[a-z]{1,12}([-_][a-z]{1,12})+")


class Secrets(NamedTuple):
    # What may be secret, and what surely is.
    values: tuple[str, ...]
    keys: tuple[str, ...]
    # The one that opens the server's API.
    api_key: str


class Address:
    """Only the user gives one, and never a session or a run file."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            is_tls, host = parts.scheme == "https", (parts.hostname or "").encode("idna").decode()
            port = parts.port or (443 if is_tls else 80)
            # A password with a slash in it would pass for a host and a path.
            is_whole = "@" not in parts.path + parts.query + parts.fragment
            if parts.scheme not in ("http", "https") or not is_whole or not _is_one_word(host):
                raise ValueError
        except ValueError:
            # Without the URL itself, which may hold a password.
            raise DecodescopeError(
                "The server's URL cannot be read. It should look like http://localhost:8080, with "
                "any /, ?, # or @ in a password percent-encoded."
            ) from None
        self.endpoint = Endpoint(host, port, is_tls)
        self.host = f"[{host}]" if ":" in host else host
        self.host += f":{port}" if parts.port else ""
        path = quote(parts.path.rstrip("/"), _SAFE)
        # A server's own routes are at the root, and OpenAI's are under `api`.
        self.api = _api_in(path)
        self.root = self.api.removesuffix("/v1")
        # The protocol whose route the URL ends in.
        self.protocol = protocol_at(path)
        self.query = quote(parts.query, _SAFE)
        # Fit to save and to show. It leads to the same routes again.
        is_usual = _api_in(self.root) == self.api
        shown = self.root if is_usual else f"{self.api}/chat/completions"
        self.url = f"{parts.scheme}://{self.host}{shown}"
        self._authorization = self._key = ""
        # What the URL itself gives, which an application that used it would send.
        self.basic_authorization = ""
        self._values, self._secrets = _secrets_in(parts.query)
        if api_key:
            self._use_key(api_key.strip(), has_password=parts.username is not None)
        elif parts.username is not None:
            user, password = unquote(parts.username), unquote(parts.password or "")
            token = base64.b64encode(f"{user}:{password}".encode()).decode()
            self._authorization = self.basic_authorization = f"Basic {token}"
            self._secrets += [token, password or user]
        self.redactor = Redactor(self._values, self._secrets)

    def path_of(self, route: str) -> str:
        """Where a route lies that an application would ask of a server with no folders."""
        return self.api + route[3:] if route.startswith("/v1/") else self.root + route

    def secrets_of(
        self,
        query: str,
        headers: list[tuple[bytes, bytes]],
        in_body: Iterable[tuple[str, str]] = (),
    ) -> "Secrets":
        """Those of someone else's request to this address. Its body's are for other servers."""
        values, keys = _secrets_in(query)
        for name, value in in_body:
            secret = value.rpartition(" ")[2]
            if _NAME_OF_A_KEY.search(name) or _LIKE_A_KEY.fullmatch(secret):
                keys.append(secret)
        key = ""
        for name, value in ((n.decode("latin-1").lower(), v.decode("latin-1")) for n, v in headers):
            if name == "cookie":
                unsure, sure = _secrets_in(value.replace(" ", ""))
                values, keys = values + unsure, keys + sure
            elif _NAME_OF_A_KEY.search(name) and not _NO_KEY.search(name):
                scheme, _, secret = value.rpartition(" ")
                keys.append(secret)
                if scheme.lower() == "basic":
                    with suppress(ValueError):
                        keys.append(base64.b64decode(secret).decode().partition(":")[2])
                elif name in ("authorization", "x-api-key") and _is_one_word(secret):
                    key = secret
        # SDKs insist on a key, so users give a word, which may be in any prompt too.
        words = [one for one in keys if _WORDS.fullmatch(one) and not _LIKE_A_KEY.fullmatch(one)]
        sure = [one for one in keys if one not in words]
        return Secrets((*self._values, *values, *words), (*self._secrets, *sure), key)

    def request(self, path: str, body: bytes | None = None) -> bytes:
        """A POST if it has a body, and else a GET."""
        protocol = protocol_at(path)
        if self.query:
            path += ("&" if "?" in path else "?") + self.query
        lines = [
            f"{'GET' if body is None else 'POST'} {path} HTTP/1.1",
            f"Host: {self.host}",
            f"User-Agent: decodescope/{__version__}",
            "Accept: */*",
            # A compressor would hold tokens back.
            "Accept-Encoding: identity",
            "Connection: close",
        ]
        if self._authorization:
            lines.append(f"Authorization: {self._authorization}")
        if protocol:
            lines += (f"{name}: {value}" for name, value in protocol.headers.items())
            if protocol.key_header and self._key:
                lines.append(f"{protocol.key_header}: {self._key}")
        if body is not None:
            lines += ["Content-Type: application/json", f"Content-Length: {len(body)}"]
        return "\r\n".join([*lines, "", ""]).encode() + (body or b"")

    def _use_key(self, key: str, has_password: bool) -> None:
        if has_password:
            raise DecodescopeError(
                "Both an API key and a password in the URL were given. Keep one."
            )
        if not _is_one_word(key := key.removeprefix("Bearer ")):
            raise DecodescopeError(
                "The API key holds a space, or a character that is not ASCII. Copy it again."
            )
        self._authorization, self._key = f"Bearer {key}", key
        self._secrets.append(key)


def _secrets_in(query: str) -> tuple[list[str], list[str]]:
    """The values that may be secret, and those that surely are."""
    values, keys = [], []
    for item in re.split("[&;]", query):
        name, _, value = map(unquote, item.partition("="))
        # A bare key may end in the padding of base64.
        value = (value if value.strip("=") else name).removeprefix("Bearer ")
        if name in _PUBLIC_IN_A_QUERY:
            continue
        if _NAME_OF_A_KEY.search(name) or _LIKE_A_KEY.fullmatch(value):
            keys.append(value)
        elif len(value) > 2:
            values.append(value)
    return values, keys


def _api_in(path: str) -> str:
    """The folder of OpenAI's routes. /v1 is added only to a URL that does not show that."""
    if route := _OPENAI_ROUTE.search(path):
        return path[: route.start()]
    path = _OWN_ROUTE.sub("", path)
    return path if re.search(r"/v\d|/deployments/", path) else f"{path}/v1"


def key_in(variable: str) -> str:
    if not (key := os.environ.get(variable, "").strip()):
        # Without the name, since users give the key itself by mistake.
        raise DecodescopeError(
            "The variable that --api-key-env names is empty or not set. Give it the name of an "
            "exported variable, and not the key itself."
        )
    return key


def _is_one_word(text: str) -> bool:
    return bool(re.fullmatch(r"[!-~]+", text))
