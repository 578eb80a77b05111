"""The formats that a grammar is written in."""

from typing import Literal

GrammarFormat = Literal["json", "gbnf", "lark", "regex", "structural_tag"]
GRAMMAR_FORMATS: dict[GrammarFormat, str] = {
    "json": "JSON Schema",
    "gbnf": "GBNF",
    "lark": "Lark",
    "regex": "Regex",
    "structural_tag": "Structural tag",
}
# Those that are written in JSON, and hold schemas.
JSON_FORMATS = ("json", "structural_tag")

GRAMMAR_FILES = (
    "A JSON Schema or a structural tag (.json or .yaml), bare or in a request or a tool; a "
    "pydantic class as FILE.py:CLASS; or a .gbnf, .lark or .regex file."
)
