"""A row's own settings, under the names that servers and load generators give them."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from decodescope.grammar.sources.wrappers import (
    GRAMMAR_KEYS,
    SCHEMA_KEYS,
    Unwrapped,
    chosen_tool,
    grammar_under,
    only_grammar,
)
from decodescope.grammar.tools import AUTO, REQUIRED
from decodescope.spec.declaration import Changes
from decodescope.spec.own_settings import checked_own
from decodescope.spec.prompt_sets.request_fields import (
    NUMBERS,
    UNSUPPORTED_SAMPLING,
    is_off,
    stage_off,
)
from decodescope.spec.prompt_sets.row import Row, RowError, flag, unpacked
from decodescope.spec.run_spec import MAX_TOKENS
from decodescope.spec.settings import SETTINGS, flattened

# A load generator's length is one to reach, and not only a limit.
_EXACT_LENGTHS = (
    "output_length",
    "output_len",
    "output_tokens",
    "generatedtokens",
    "response_tokens",
)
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
_IN_OLLAMAS_REQUESTS = {"model", "url", "stream", "keep_alive", "num_predict"}
# What a negative number stands for, where it is not just the default.
_FOR_A_NEGATIVE = {
    "sampling.top_k": 0,
    "sampling.top_n_sigma": 0,
    "sampling.repeat_last_n": 2**31 - 1,
}
# A window of no tokens turns its stage off.
_WINDOWS = {"sampling.repeat_last_n": "penalties", "sampling.dry_penalty_last_n": "dry"}


def take_settings(row: Row) -> Changes:
    # In a data set, "format": "json" only says what kind of answer a row has.
    is_data = row.cells.get("format") == "json" and _IN_OLLAMAS_REQUESTS.isdisjoint(row.cells)
    return checked_own(settings_in(row, ignored=["format"] if is_data else []))


def settings_in(row: Row, ignored: Collection[str] = ()) -> Changes:
    """Their ranges are not checked yet. The `ignored` columns give no grammar."""
    for name, off in UNSUPPORTED_SAMPLING.items():
        if not is_off(row.take(name), off):
            raise RowError(f"sets {name}, which is unsupported. Take it out to run without it.")
    return _numbers(row) | _lists(row) | _grammar(row, ignored) | _for_the_template(row)


def plain_count(cell: Any) -> Any:
    """A spreadsheet may set the thousands apart."""
    if not isinstance(cell, str):
        return cell
    if re.fullmatch(r"[1-9]\d{0,2}\.000", cell := cell.strip()):
        raise RowError(
            f"has {cell}, in which the point may set thousands apart. Leave the point out."
        )
    return re.sub(r"\D", "", cell) if re.fullmatch(r"[1-9]\d{0,2}([,.'\s]\d{3})+", cell) else cell


def _plain_fraction(cell: Any) -> Any:
    return cell.strip().replace(",", ".") if isinstance(cell, str) else cell


def _numbers(row: Row) -> Changes:
    settings: Changes = {}
    for key, names in NUMBERS.items():
        # A data set's seed can be the text that a row was made from.
        is_text = key == "sampling.seed" and re.search(r"[^\W\d]", str(row.cells.get("seed", "")))
        if not is_text and (value := row.take(*names)) is not None:
            is_count = SETTINGS[key].value_type is not float
            value = plain_count(value) if is_count else _plain_fraction(value)
            # To a server, a negative count is no limit, or any seed.
            may_be_negative = is_count or key in _FOR_A_NEGATIVE
            if not (may_be_negative and re.fullmatch(r"-[12](\.0+)?", str(value))):
                settings[key] = value
            elif key in _FOR_A_NEGATIVE:
                settings[key] = _FOR_A_NEGATIVE[key]
    for key, stage in _WINDOWS.items():
        if key in settings and is_off(settings[key], 0):
            del settings[key]
            settings |= stage_off(stage)
    if "max_tokens" not in settings and not is_off(length := row.take(*_EXACT_LENGTHS), 0):
        settings["max_tokens"] = settings["min_tokens"] = plain_count(length)
    if flag(row, "ignore_eos"):
        settings["min_tokens"] = MAX_TOKENS
    if flag(row, "do_sample") is False:
        settings["sampling.temperature"] = 0
    return settings


def _lists(row: Row) -> Changes:
    settings: Changes = {}
    if (biases := row.take("logit_bias")) is not None and (biases := _logit_biases(biases)):
        settings["sampling.logit_bias"] = biases
    # An empty list is a value too: no breakers.
    if (breakers := row.cells.get("dry_sequence_breakers", "")) != "":
        row.used.add("dry_sequence_breakers")
        breakers = unpacked(breakers)
        settings["sampling.dry_sequence_breakers"] = (
            tuple(breakers) if isinstance(breakers, list) else (breakers,)
        )
    return settings


def _logit_biases(cell: Any) -> list[str]:
    """OpenAI's object, or llama-server's list of pairs, in which false bans the token."""
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    pairs = [list(pair) for pair in cell.items()] if isinstance(cell, dict) else cell or []
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in pairs
    ):
        raise RowError('should have a logit_bias such as {"15043": 1.5}.')
    if not all(str(token).isdecimal() for token, _ in pairs):
        raise RowError("has a logit_bias for a text, which is unsupported. Give the token's id.")
    return [f"{token}={'-inf' if bias is False else bias}" for token, bias in pairs]


def _grammar(row: Row, ignored: Collection[str]) -> Changes:
    is_request = not _ONLY_IN_A_REQUEST.isdisjoint(row.cells)
    grammars: dict[str, Unwrapped | None] = {}
    for name in (*SCHEMA_KEYS, *GRAMMAR_KEYS, *(("regex",) if is_request else ())):
        if name in row.used or name in ignored or not row.has(name):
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
