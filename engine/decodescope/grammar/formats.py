"""The formats that a grammar is written in."""

from typing import Literal

GrammarFormat = Literal["json", "gbnf", "lark", "regex"]
GRAMMAR_FORMATS: dict[GrammarFormat, str] = {
    "json": "JSON Schema",
    "gbnf": "GBNF",
    "lark": "Lark",
    "regex": "Regex",
}


GRAMMAR_FILES = (
    "A JSON Schema (.json or .yaml), bare or in a request or a tool; a pydantic class as "
    "FILE.py:CLASS; or a .gbnf, .lark or .regex file."
)
