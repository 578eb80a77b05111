"""A pasted request's settings in its own words, so that a server gets what it would have got."""

from typing import Any

from decodescope.spec.declaration import Settings

GRAMMAR_KEY = "grammar.text"
# Of a field that only the server has a use for.
NO_KEY = ""


class WrittenField(Settings):
    # Where it stands in the body. A field inside another has a dot.
    path: str
    value: Any
    # The setting that it gives, and the value that this got from it.
    key: str
    meaning: Any = None
