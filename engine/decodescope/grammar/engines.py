"""What is known of each grammar engine without importing it."""

from importlib.util import find_spec
from typing import Literal, NamedTuple

from decodescope.grammar.formats import GRAMMAR_FORMATS, GrammarFormat
from decodescope.llama_cpp_build import why_llama_cpp_missing


class EngineFacts(NamedTuple):
    module: str
    package: str
    formats: tuple[GrammarFormat, ...]


GRAMMAR_ENGINES = {
    "llguidance": EngineFacts("llguidance", "llguidance", tuple(GRAMMAR_FORMATS)),
    "xgrammar": EngineFacts("xgrammar", "xgrammar", tuple(GRAMMAR_FORMATS)),
    "outlines": EngineFacts("outlines_core", "outlines-core", ("json", "regex")),
    "llama.cpp": EngineFacts("llama_cpp", "llama-cpp-python", ("json", "gbnf")),
}


def why_engine_missing(name: str) -> str | None:
    facts = GRAMMAR_ENGINES[name]
    if find_spec(facts.module):
        return None
    if name == "llama.cpp":
        return why_llama_cpp_missing()
    return f"{name} is not installed. Install it with: pip install {facts.package}"


def why_unusable(name: str, grammar_format: GrammarFormat) -> str | None:
    formats = GRAMMAR_ENGINES[name].formats
    if grammar_format not in formats:
        takes = " and ".join(GRAMMAR_FORMATS[name] for name in formats)
        return f"{name} takes only {takes}, not {GRAMMAR_FORMATS[grammar_format]}."
    return why_engine_missing(name)


EngineName = Literal["llguidance", "xgrammar", "outlines", "llama.cpp"]
