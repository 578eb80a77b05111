"""The rows of one JSON document, however it lays its table out."""

from collections.abc import Iterator
from typing import Any

from decodescope.formatting import plain_name
from decodescope.spec.prompt_sets.row import ENVELOPES, RowError
from decodescope.spec.prompt_sets.shapes import STOP_COLUMNS, shape_of

_LISTS_OF_ROWS = ("prompts", "data", "rows", "requests")
# Each is one value, though it is a list.
_LIST_SETTINGS = (*STOP_COLUMNS, "tools", "functions", "guided_choice")


def json_rows(whole: Any, column: str | None) -> list[Any]:
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else [whole]
    # pandas' orient="split".
    if isinstance(names := whole.get("columns"), list) and _all(whole.get("data"), list):
        return [dict(zip(map(str, names), cells, strict=False)) for cells in whole["data"]]
    if _all(list(whole.values()), dict) and (not whole.keys() & ENVELOPES or _has_labels(whole)):
        return _from_pandas(whole, column)
    shape = shape_of(frozenset(map(plain_name, whole)), column)
    cells = {plain_name(name): value for name, value in whole.items()}
    if (
        shape
        and shape.form != "turns"
        and (_all(own := cells[shape.column], str) or _all(own, list))
    ):
        return _from_columns(whole, len(own))
    for name, rows in whole.items():
        if name.lower() in _LISTS_OF_ROWS and isinstance(rows, list):
            # What stands beside the list holds for every row.
            shared = {
                f"the file's own {key}"
                if shape_of(frozenset([plain_name(key)]), column)
                else key: value
                for key, value in whole.items()
                if key != name
            }
            rows = [row if isinstance(row, dict) else {"prompt": row} for row in rows]
            return [shared | question for row in rows for question in _questions(row)]
    return [whole]


def _all(values: Any, kind: type) -> bool:
    return (
        isinstance(values, list)
        and bool(values)
        and all(isinstance(value, kind) for value in values)
    )


def _from_columns(table: dict[str, Any], count: int) -> list[Any]:
    columns = {
        name: cells
        for name, cells in table.items()
        if isinstance(cells, list) and plain_name(name) not in _LIST_SETTINGS
    }
    if ragged := [name for name, cells in columns.items() if len(cells) != count]:
        return [RowError(f"has {count:,} prompts, and not as many values of {ragged[0]}.")]
    return [table | {name: cells[row] for name, cells in columns.items()} for row in range(count)]


def _has_labels(table: dict[str, dict[str, Any]]) -> bool:
    return all(label.isdigit() for cells in table.values() for label in cells)


def _from_pandas(table: dict[str, dict[str, Any]], column: str | None) -> list[Any]:
    """By default it writes each column by the rows' labels; with orient="index", each row."""
    labels = list(dict.fromkeys(label for cells in table.values() for label in cells))
    if shape_of(frozenset(map(plain_name, table)), column) or all(map(str.isdigit, labels)):
        return [{name: cells.get(label) for name, cells in table.items()} for label in labels]
    return list(table.values())


def _questions(article: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """SQuAD has articles of paragraphs, each with its questions."""
    for nested in ("paragraphs", "qas"):
        if _all(parts := article.get(nested), dict):
            shared = {name: value for name, value in article.items() if name != nested}
            for part in parts or ():
                yield from _questions(shared | part)
            return
    yield article
