"""The formats that a grammar is written in, and its files."""

from pathlib import Path
from typing import Literal

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH, read_text

GrammarFormat = Literal["json", "gbnf", "lark", "regex"]
GRAMMAR_FORMATS: dict[GrammarFormat, str] = {
    "json": "JSON Schema",
    "gbnf": "GBNF",
    "lark": "Lark",
    "regex": "Regex",
}


def read_grammar(path: Path, grammar_format: str | None = None) -> dict[str, str]:
    """The `format` and `text` settings of a file. By default its name tells the format."""
    grammar_format = grammar_format or path.suffix.lower().removeprefix(".")
    if grammar_format not in list(GRAMMAR_FORMATS):
        raise DecodescopeError(
            f"Cannot tell what kind of grammar {path} is. Name it .json, .gbnf, .lark or .regex."
        )
    text = read_text(path, MAX_TEXT_LENGTH)
    if grammar_format == "regex":
        text = text.removesuffix("\n")
    return {"format": grammar_format, "text": text}
