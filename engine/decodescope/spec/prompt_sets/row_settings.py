"""A row's own settings, under the names that servers and load generators give them."""

import re
from typing import Any

from decodescope.grammar.tools import AUTO, REQUIRED
from decodescope.grammar.wrappers import (
    GRAMMAR_KEYS,
    SCHEMA_KEYS,
    Unwrapped,
    chosen_tool,
    grammar_under,
    only_grammar,
)
from decodescope.spec.declaration import Changes
from decodescope.spec.own_settings import checked_own
from decodescope.spec.prompt_sets.row import Row, RowError, flag, is_blank, unpacked
from decodescope.spec.run_spec import MAX_TOKENS
from decodescope.spec.settings import SETTINGS, flattened

_NUMBERS = {
    "max_tokens": (
        *("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens"),
        *("n_predict", "num_predict"),
    ),
    "min_tokens": ("min_tokens", "min_new_tokens"),
    "sampling.temperature": ("temperature",),
    "sampling.top_k": ("top_k",),
    "sampling.top_p": ("top_p",),
    "sampling.min_p": ("min_p",),
    "sampling.repetition_penalty": ("repetition_penalty", "repeat_penalty"),
    "sampling.seed": ("seed",),
}
# A load generator's length is one to reach, and not only a limit.
_EXACT_LENGTHS = (
    "output_length",
    "output_len",
    "output_tokens",
    "generatedtokens",
    "response_tokens",
)
# Sampler settings that there is no stage for, each with the value that turns it off.
_UNSUPPORTED = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "logit_bias", "mirostat"), 0),
    **dict.fromkeys(("dry_multiplier", "xtc_probability"), 0),
    "typical_p": 1,
}
# A data set has no other use for these names, so what they hold must be a grammar.
_ALWAYS_A_GRAMMAR = (
    "response_format",
    "json_schema",
    "guided_json",
    "guided_grammar",
    "structured_outputs",
    "structural_tag",
)
_ONLY_IN_A_REQUEST = {"model", "url", "max_tokens", "max_new_tokens"}


def take_settings(row: Row) -> Changes:
    _refuse_unsupported(row)
    return checked_own(_numbers(row) | _grammar(row) | _for_the_template(row))


def spelled_count(cell: Any) -> Any:
    """A spreadsheet may set the thousands apart."""
    if not isinstance(cell, str):
        return cell
    if re.fullmatch(r"[1-9]\d{0,2}\.000", cell := cell.strip()):
        raise RowError(
            f"has {cell}, in which the point may set thousands apart. Leave the point out."
        )
    return re.sub(r"\D", "", cell) if re.fullmatch(r"[1-9]\d{0,2}([,.'\s]\d{3})+", cell) else cell


def _spelled_fraction(cell: Any) -> Any:
    return cell.strip().replace(",", ".") if isinstance(cell, str) else cell


def _numbers(row: Row) -> Changes:
    settings: Changes = {}
    for key, names in _NUMBERS.items():
        # A data set's seed can be the text that a row was made from.
        is_text = key == "sampling.seed" and re.search(r"[^\W\d]", str(row.cells.get("seed", "")))
        if not is_text and (value := row.take(*names)) is not None:
            is_count = SETTINGS[key].value_type is int
            value = spelled_count(value) if is_count else _spelled_fraction(value)
            # To a server, a negative count is no limit, or any seed.
            if not (is_count and re.fullmatch(r"-[12](\.0)?", str(value))):
                settings[key] = value
            elif key == "sampling.top_k":
                settings[key] = 0
    if "max_tokens" not in settings and not _is(length := row.take(*_EXACT_LENGTHS), 0):
        settings["max_tokens"] = settings["min_tokens"] = spelled_count(length)
    if flag(row, "ignore_eos"):
        settings["min_tokens"] = MAX_TOKENS
    if flag(row, "do_sample") is False:
        settings["sampling.temperature"] = 0
    return settings


def _is(cell: Any, number: int) -> bool:
    """An empty cell is too."""
    return is_blank(unpacked(cell)) or _spelled_fraction(cell) in (
        number,
        f"{number}",
        f"{number}.0",
    )


def _refuse_unsupported(row: Row) -> None:
    for name in row.cells.keys() & _UNSUPPORTED.keys():
        if not _is(row.take(name), _UNSUPPORTED[name]):
            raise RowError(
                f"sets {name}, which the sampler here lacks. Take it out to run without it."
            )


def _grammar(row: Row) -> Changes:
    is_request = not _ONLY_IN_A_REQUEST.isdisjoint(row.cells)
    grammars: dict[str, Unwrapped | None] = {}
    for name in (*SCHEMA_KEYS, *GRAMMAR_KEYS, *(("regex",) if is_request else ())):
        if name in row.used or not row.has(name):
            continue
        value = unpacked(row.cells[name])
        if grammar := grammar_under(name, value):
            grammars[name] = grammar
        elif value in ("text", {"type": "text"}):
            row.used.add(name)
        elif name in _ALWAYS_A_GRAMMAR:
            raise RowError(f"has a {name} that holds no schema or grammar that can be read.")
    row.used.update(grammars)
    only = only_grammar(grammars)
    return flattened({"grammar": only.settings}) if only else {}


def _for_the_template(row: Row) -> Changes:
    settings: Changes = {}
    if tools := unpacked(row.take("tools", "functions")):
        settings["tools"] = [tools] if isinstance(tools, dict) else tools
    choice = unpacked(row.cells.get("tool_choice"))
    # Servers take auto when they are told nothing, so it leaves the run's choice in place.
    if choice in (AUTO, {"type": AUTO}):
        row.used.add("tool_choice")
    elif choice in (REQUIRED, {"type": "any"}):
        row.used.add("tool_choice")
        settings["tool_choice"] = REQUIRED
    elif name := chosen_tool(choice):
        row.used.add("tool_choice")
        settings["tool_choice"] = name
    if arguments := unpacked(row.take("chat_template_kwargs")):
        settings["template_args"] = arguments
    if _is_a_completion(row):
        settings["raw"] = True
    if (raw := flag(row, "raw")) is not None:
        settings["raw"] = raw
    return settings


def _is_a_completion(row: Row) -> bool:
    """A server applies no chat template to those."""
    row.take("method")
    endpoint = str(row.cells.get("url", ""))
    if is_known := re.search(r"/(completions?|responses|messages)/?$", endpoint):
        row.used.add("url")
    return bool(is_known) and "prompt" in row.used and not row.has("suffix")
