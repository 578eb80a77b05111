"""Takes the user's secrets out of a server's words. A refusal often repeats the key."""

import html
import json
import re
from collections.abc import Iterable
from urllib.parse import quote, unquote

HIDDEN = "[secret]"
# A shorter secret is hidden only where it stands alone, since it may be part of any word.
_SHORTEST_DISTINCT = 8
# So much of a secret is hidden even without the rest, as in an echo that was cut short.
_PART = 12
# An output that ends in so much of a key's start waits for its next chunk.
_START = 4
_ESCAPE = re.compile(r"\\+(?:u00|x)([0-9a-fA-F]{2})|\\+([nrt]?)")


class Redactor:
    def __init__(self, secrets: Iterable[str], keys: Iterable[str]) -> None:
        """`secrets` may be secret, and `keys` surely are. Only those are hidden in an output."""
        self._keys = [key for key in keys if len(key) >= _SHORTEST_DISTINCT]
        self._in_messages = _parts_of([*secrets, *keys], re.IGNORECASE)
        self._in_outputs = _parts_of(self._keys, re.NOFLAG)

    def in_message(self, text: str) -> str:
        return _without(self._in_messages, text)

    def in_body(self, body: bytes) -> bytes:
        """Only whole keys, so that the rest stays as it was sent."""
        for key in self._keys:
            for spelling in {key, json.dumps(key)[1:-1], key.replace("/", "\\/"), quote(key, "")}:
                body = body.replace(spelling.encode(errors="replace"), HIDDEN.encode())
        return body

    def for_an_output(self) -> "OutputRedactor":
        return OutputRedactor(self._keys, self._in_outputs)


class OutputRedactor:
    """Some gateways send a refusal as the answer, and a key may span its chunks."""

    def __init__(self, keys: list[str], parts: re.Pattern[str] | None) -> None:
        self._keys, self._parts = keys, parts
        self._starts = [key[:_START] for key in keys]
        self._last_shown = self._held = ""
        self.has_hidden = False

    def shown(self, text: str) -> str:
        if not self._keys:
            return text
        before, text, self._held = self._last_shown, self._held + text, ""
        seen = before + text
        if any(start in seen for start in self._starts):
            for key in self._keys:
                if 0 <= (at := seen.find(key)) < len(before):
                    text, self.has_hidden = HIDDEN + seen[at + len(key) :], True
            cut = max(0, len(text) - self._open_length(before + text))
            text, self._held = text[:cut], text[cut:]
        self._last_shown = (before + text)[1 - _START :]
        return self._hide(text)

    def rest(self) -> str:
        return self._hide(self._held)

    def _open_length(self, seen: str) -> int:
        """Of the end of the text that may yet become a key."""
        starts = (key[:length] for key in self._keys for length in range(_START, len(key)))
        return max(map(len, filter(seen.endswith, starts)), default=0)

    def _hide(self, text: str) -> str:
        clean = _without(self._parts, text) if len(text) >= _SHORTEST_DISTINCT else text
        self.has_hidden |= clean != text
        return clean


def _parts_of(secrets: list[str], flags: re.RegexFlag) -> re.Pattern[str] | None:
    """It looks ahead, so that the parts that it finds can overlap."""
    patterns = set()
    for secret in filter(None, {*secrets, *map(_unescaped, secrets)}):
        for start in range(max(1, len(secret) - _PART + 1)):
            # In a query, a plus sign is a space.
            part = "[+ ]".join(map(re.escape, re.split("[+ ]", secret[start : start + _PART])))
            is_distinct = len(secret) >= _SHORTEST_DISTINCT
            patterns.add(part if is_distinct else rf"(?<![^\W_]){part}(?![^\W_])")
    longest_first = sorted(patterns, key=len, reverse=True)
    return re.compile(f"(?=({'|'.join(longest_first)}))", flags) if patterns else None


def _without(parts: re.Pattern[str] | None, text: str) -> str:
    """A text that holds no secret keeps its escapes."""
    if not parts or not parts.search(plain := _unescaped(text)):
        return text
    kept, end = [], -1
    for match in parts.finditer(plain):
        if match.start() > end:
            kept += [plain[max(0, end) : match.start()], HIDDEN]
        end = max(end, match.end(1))
    return "".join([*kept, plain[end:]])


def _unescaped(text: str) -> str:
    """As a URL, JSON or HTML escapes it, also when that was done twice."""
    for _ in range(2):
        text = _ESCAPE.sub(_meaning, html.unescape(unquote(text)))
    return text


def _meaning(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 16)) if escape[1] else " " * len(escape[2])
