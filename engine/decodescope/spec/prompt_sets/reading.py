"""From a file to its prompts."""

import shlex
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from decodescope.errors import DecodescopeError, UnclearColumnError, first_line
from decodescope.files import MAX_FILE_LENGTH, OnShareRead, over_the_limit, text_blocks
from decodescope.formatting import counted, plain_name
from decodescope.spec.groups.prompts import MAX_PROMPTS, Prompt
from decodescope.spec.prompt_sets.columns import Seen, make_prompts, shows_a_prompt
from decodescope.spec.prompt_sets.json_files import filled_lines, json_file_rows
from decodescope.spec.prompt_sets.row import NoUserTextError, Row, RowError, numbered
from decodescope.spec.prompt_sets.spreadsheet import is_header, spreadsheet_rows
from decodescope.spec.prompt_sets.workbook import workbook_rows
from decodescope.spec.timestamps import MILLISECONDS, SECONDS, TIMESTAMP_COLUMNS, read_timestamps

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".txt", ".gz")
_LISTED_ROWS = 5
_ROWS_A_BATCH = 1024
# They show a JSON trace to be Mooncake's or AIPerf's, whose timestamps are milliseconds.
_OF_MOONCAKE = frozenset(("input_length", "hash_ids", "text_input", "text"))
_CONVERSION = (
    "import sys, pandas; pandas.read_pickle(sys.argv[1])"
    ".to_json(sys.argv[2], orient='records', lines=True)"
)


def read_prompts(
    path: Path,
    column: str | None = None,
    report: OnShareRead = lambda share: None,
    keep: int = MAX_PROMPTS,
) -> list[Prompt]:
    """`column` names the one that holds the prompts, where the file leaves that unclear.

    Every row is checked, one at a time, and only the first `keep` rows are kept.
    """
    prompts: list[Prompt] = []
    problems, left_out, seen = {}, {}, Seen()
    # Of every row, since all of them tell how the column is to be read.
    time_cells = []
    first_row, is_column_clear, kept = None, False, 0
    for number, (place, row) in enumerate(_rows(path, column, report)):
        if number == MAX_PROMPTS:
            raise over_the_limit(path, MAX_PROMPTS, "prompts")
        first_row = row if number == 0 else first_row
        is_column_clear = (
            is_column_clear or not isinstance(row, dict) or shows_a_prompt(row, column)
        )
        try:
            turns = make_prompts(row, place, column, seen)
        except NoUserTextError as error:
            left_out[place] = str(error)
        except RowError as error:
            problems[place] = str(error)
        else:
            time_cells += [_time_cells(row)] * len(turns)
            if len(time_cells) > MAX_PROMPTS:
                raise over_the_limit(path, MAX_PROMPTS, "prompts")
            if kept < keep:
                prompts += turns
                kept += 1
    if not (prompts or problems or left_out):
        raise DecodescopeError(f"{path} holds no prompts.")
    if not is_column_clear:
        raise UnclearColumnError(str(path), list(first_row or ()), column)
    if problems := (problems | seen.incomplete_rows()) or ({} if prompts else left_out):
        first, *others = problems
        listed = ", ".join(others[:_LISTED_ROWS]) + (", …" if len(others) > _LISTED_ROWS else "")
        more = f" {len(others):,} more cannot be read ({listed})." if others else ""
        raise DecodescopeError(f"{first.capitalize()} of {path} {problems[first]}{more}")
    if left_out:
        note = f"{counted(len(left_out), 'conversation')} with no user text"
        prompts[0] = prompts[0].model_copy(update={"unused": (note, *prompts[0].unused)})
    return _timed(prompts, time_cells, _whole_number_unit(path, first_row))


def _time_cells(row: Any) -> dict[str, Any]:
    cells = Row(row).cells if isinstance(row, dict) else {}
    return {name: cells[name] for name in TIMESTAMP_COLUMNS if name in cells}


def _whole_number_unit(path: Path, first_row: Any) -> float | None:
    """Of the column `timestamp`, in a trace whose format defines it."""
    names = Row(first_row).cells if isinstance(first_row, dict) else {}
    # BurstGPT's.
    if "request_tokens" in names:
        return SECONDS
    is_mooncake = "json" in _format_of(path) and not _OF_MOONCAKE.isdisjoint(names)
    return MILLISECONDS if is_mooncake else None


def _timed(
    prompts: list[Prompt], time_cells: list[dict[str, Any]], whole_number_unit: float | None
) -> list[Prompt]:
    """They stay among the unused columns until a run replays them."""
    columns = {plain_name(name) for prompt in prompts for name in prompt.unused}
    if not (name := next((name for name in TIMESTAMP_COLUMNS if name in columns), None)):
        return prompts
    cells = [row.get(name) for row in time_cells]
    times, problem = read_timestamps(name, cells, whole_number_unit)
    return [
        prompt.model_copy(update={"timestamp_ms": time, "timestamp_problem": problem})
        for prompt, time in zip(prompts, times, strict=False)
    ]


def _rows(path: Path, column: str | None, report: OnShareRead) -> Iterable[tuple[str, Any]]:
    """Each row with its place. One that cannot be parsed is its RowError."""
    suffix = _format_of(path)
    if suffix == ".parquet":
        return numbered("row", _parquet_rows(path, report))
    if suffix == ".xlsx":
        return workbook_rows(path, column, report)
    if all(map(str.isspace, text_blocks(path))):
        return ()
    if suffix in (".csv", ".tsv"):
        return spreadsheet_rows(path, column, report)
    if suffix != ".txt":
        return json_file_rows(path, suffix == ".json", column, report)
    header = next(filled_lines(path))[1].strip()
    lines = filled_lines(path, report)
    if shows_a_prompt({header: ""}, column):
        return ((place, {header: line}) for place, line in islice(lines, 1, None))
    return spreadsheet_rows(path, column, report) if column or is_header(header) else lines


def _format_of(path: Path) -> str:
    """Its suffix, without any .gz."""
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
    return suffix


def _parquet_rows(path: Path, report: OnShareRead) -> Iterator[dict[str, Any]]:
    # Slow to import, and only this format needs it.
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as raw:
            file = pyarrow.parquet.ParquetFile(raw)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if sum(group.total_byte_size for group in groups) > MAX_FILE_LENGTH:
                raise over_the_limit(path, MAX_FILE_LENGTH, "bytes")
            # Python's dates have no nanoseconds.
            schema = pyarrow.schema(
                field.with_type(pyarrow.timestamp("us", field.type.tz))
                if pyarrow.types.is_timestamp(field.type)
                else field
                for field in file.schema_arrow
            )
            for done, batch in enumerate(file.iter_batches(_ROWS_A_BATCH)):
                report(done * _ROWS_A_BATCH / file.metadata.num_rows)
                yield from map(_without_padding, batch.cast(schema, safe=False).to_pylist())
    except (OSError, ValueError, OverflowError, pyarrow.ArrowException) as error:
        raise DecodescopeError(f"Cannot read {path} as Parquet: {first_line(error)}") from error


def _without_padding(value: Any) -> Any:
    """In a column of objects, Parquet gives each the keys of all the others too, as nulls."""
    if isinstance(value, dict):
        return {key: _without_padding(inner) for key, inner in value.items() if inner is not None}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict)
    return list(map(_without_padding, value)) if is_nested else value
