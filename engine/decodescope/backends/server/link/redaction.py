"""Takes the user's secrets out of a server's words. A refusal often repeats the key."""

import html
import re
from collections.abc import Iterable

# A shorter secret is hidden only where it stands alone, since it may be part of any word.
_SHORTEST_DISTINCT = 8


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        longest_first = sorted(filter(None, set(secrets)), key=len, reverse=True)
        distinct = [secret for secret in longest_first if len(secret) >= _SHORTEST_DISTINCT]
        self._any, self._distinct = _compiled(longest_first), _compiled(distinct)

    def in_message(self, text: str) -> str:
        return self._any.sub("[secret]", text) if self._any else text

    def in_output(self, text: str) -> str:
        """Some gateways send a refusal as the answer. Short words in that stay as they are."""
        if self._distinct and len(text) >= _SHORTEST_DISTINCT:
            return self._distinct.sub("[secret]", text)
        return text


def _compiled(secrets: list[str]) -> re.Pattern[str] | None:
    return re.compile("|".join(map(_pattern, secrets)), re.IGNORECASE) if secrets else None


def _pattern(secret: str) -> str:
    pattern = "".join(f"(?:{'|'.join(_spellings(character))})" for character in secret)
    if len(secret) >= _SHORTEST_DISTINCT:
        return pattern
    # An escape such as %3D or \n ends in a letter, and is still no part of the word after it.
    return rf"(?:(?<![^\W_])|(?<=%[0-9a-f]{{2}})|(?<=\\[nrt])|(?<=\\u00..)){pattern}(?![^\W_])"


def _spellings(character: str) -> list[str]:
    """As it is, and as a URL, JSON or HTML escapes it, also when that was done twice."""
    if character.isascii() and character.isalnum():
        return [character, f"%{ord(character):02x}"]
    spellings = []
    # In a query, a plus sign is a space.
    for one in "+ " if character in "+ " else character:
        code, data = ord(one), one.encode(errors="replace")
        spellings += [
            "".join(f"%(?:25)?{byte:02x}" for byte in data),
            rf"\\{{1,4}}u{code:04x}",
            f"&#(?:0*{code}|x0*{code:x});",
            re.escape(html.escape(one)),
            rf"\\{{0,7}}{re.escape(one)}",
        ]
    return spellings
