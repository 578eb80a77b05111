"""From a file to its prompts."""

import json
import shlex
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from decodescope.errors import DecodescopeError, UnclearColumnError, first_line
from decodescope.files import MAX_FILE_LENGTH, over_the_limit, read_text
from decodescope.formatting import counted
from decodescope.grammar.sources.documents import without_repeats
from decodescope.spec.groups.prompts import MAX_PROMPTS, Prompt, with_timestamps
from decodescope.spec.prompt_sets.columns import Seen, make_prompt, shows_a_prompt
from decodescope.spec.prompt_sets.json_tables import json_rows
from decodescope.spec.prompt_sets.row import NoUserTextError, Row, RowError, plain_name
from decodescope.spec.prompt_sets.spreadsheet import (
    begins_with_a_header,
    spreadsheet_rows,
    workbook_rows,
)
from decodescope.spec.timestamps import TIMESTAMP_COLUMNS, read_timestamps

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".txt", ".gz")
_LISTED_ROWS = 5
_ROWS_A_REPORT = 200
_CONVERSION = (
    "import sys, pandas; pandas.read_pickle(sys.argv[1])"
    ".to_json(sys.argv[2], orient='records', lines=True)"
)


def read_prompts(
    path: Path, column: str | None = None, report: Callable[[float], None] = lambda share: None
) -> list[Prompt]:
    """`column` names the one that holds the prompts, where the file leaves that unclear.

    `report` gets the share of the rows that have been read.
    """
    rows = list(islice(_rows(path, column), MAX_PROMPTS + 1))
    if len(rows) > MAX_PROMPTS:
        raise over_the_limit(path, MAX_PROMPTS, "prompts")
    if not rows:
        raise DecodescopeError(f"{path} holds no prompts.")
    if all(isinstance(row, dict) and not shows_a_prompt(row, column) for _, row in rows):
        raise UnclearColumnError(str(path), list(rows[0][1]), column)
    prompts, used_rows, problems, left_out = [], [], {}, {}
    seen = Seen()
    for number, (place, row) in enumerate(rows):
        if not number % _ROWS_A_REPORT:
            report(number / len(rows))
        try:
            prompts.append(make_prompt(row, place, column, seen))
            used_rows.append(row)
        except NoUserTextError as error:
            left_out[place] = str(error)
        except RowError as error:
            problems[place] = str(error)
    if problems := (problems | seen.incomplete_rows()) or ({} if prompts else left_out):
        first, *others = problems
        listed = ", ".join(others[:_LISTED_ROWS]) + (", …" if len(others) > _LISTED_ROWS else "")
        more = f" {len(others):,} more cannot be read ({listed})." if others else ""
        raise DecodescopeError(f"{first.capitalize()} of {path} {problems[first]}{more}")
    if left_out:
        note = f"{counted(len(left_out), 'conversation')} with no user text"
        prompts[0] = prompts[0].model_copy(update={"unused": (note, *prompts[0].unused)})
    return _timed(prompts, used_rows)


def _timed(prompts: list[Prompt], rows: list[Any]) -> list[Prompt]:
    """They stay among the unused columns until a run replays them."""
    columns = {plain_name(name) for prompt in prompts for name in prompt.unused}
    if not (name := next((name for name in TIMESTAMP_COLUMNS if name in columns), None)):
        return prompts
    cells = [Row(row).cells if isinstance(row, dict) else {} for row in rows]
    # BurstGPT's are whole seconds.
    are_seconds = "request_tokens" in cells[0]
    times = read_timestamps(name, [own.get(name) for own in cells], are_seconds)
    return with_timestamps(prompts, times)


def _rows(path: Path, column: str | None) -> Iterable[tuple[str, Any]]:
    """Each row with its place. One that cannot be parsed is its RowError."""
    suffixes = [suffix.lower() for suffix in path.suffixes]
    if {".pkl", ".pickle"} & set(suffixes):
        names = shlex.join([str(path), f"{path.name.partition('.')[0]}.jsonl"])
        raise DecodescopeError(
            f"{path} is a pickle, and loading one runs code. If you trust it, convert it: "
            f'python -c "{_CONVERSION}" {names}'
        )
    *_, inner, suffix = ["", "", *suffixes]
    if suffix == ".gz" and inner not in (".xlsx", ".parquet"):
        suffix = inner
    if suffix not in SUFFIXES or suffix == ".gz":
        raise DecodescopeError(
            f"Cannot tell the format of {path}. Save it as one of {', '.join(SUFFIXES[:-1])}. "
            "A text file can have .gz after that."
        )
    if suffix == ".parquet":
        return _numbered("row", _parquet_rows(path))
    if suffix == ".xlsx":
        return workbook_rows(path, column)
    text = read_text(path, MAX_FILE_LENGTH)
    if suffix in (".csv", ".tsv"):
        return spreadsheet_rows(text, path, column)
    lines = [(place, line) for place, line in _numbered("line", text.split("\n")) if line.strip()]
    if suffix == ".txt":
        header = lines[0][1].strip() if lines else ""
        if shows_a_prompt({header: ""}, column):
            return ((place, {header: line}) for place, line in lines[1:])
        return (
            spreadsheet_rows(text, path, column) if column or begins_with_a_header(text) else lines
        )
    # Each of JSON and JSON Lines is often given the other's name.
    whole = _parse(text)
    as_lines = suffix != ".json" or not lines or isinstance(_parse(lines[0][1]), dict)
    is_one_row = suffix != ".json" and len(lines) == 1 and not _is_a_table(whole, column)
    if as_lines and (isinstance(whole, RowError) or is_one_row):
        return ((place, _parse(line)) for place, line in lines)
    if isinstance(whole, RowError):
        raise DecodescopeError(f"{path} {whole}")
    return _numbered("item", json_rows(whole, column))


def _is_a_table(whole: Any, column: str | None) -> bool:
    return isinstance(whole, dict) and json_rows(whole, column) != [whole]


def _numbered(noun: str, rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{noun} {number}", row) for number, row in enumerate(rows, 1))


def _parse(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        return RowError(f"is not JSON: {error.msg}, at {line}column {error.colno}.")
    except (ValueError, RecursionError) as error:
        return RowError(f"is not JSON: {str(error).rstrip('.')}.")


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    # Slow to import, and only this format needs it.
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as raw:
            file = pyarrow.parquet.ParquetFile(raw)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if sum(group.total_byte_size for group in groups) > MAX_FILE_LENGTH:
                raise over_the_limit(path, MAX_FILE_LENGTH, "bytes")
            for batch in file.iter_batches(1024):
                yield from map(_without_padding, batch.to_pylist())
    except (OSError, pyarrow.ArrowException) as error:
        raise DecodescopeError(f"Cannot read {path} as Parquet: {first_line(error)}") from error


def _without_padding(value: Any) -> Any:
    """In a column of objects, Parquet gives each the keys of all the others too, as nulls."""
    if isinstance(value, dict):
        return {key: _without_padding(inner) for key, inner in value.items() if inner is not None}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict)
    return list(map(_without_padding, value)) if is_nested else value
