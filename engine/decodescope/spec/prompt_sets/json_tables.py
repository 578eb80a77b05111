"""The rows of one JSON document, however it lays its table out."""

from collections.abc import Iterator
from typing import Any

from decodescope.spec.prompt_sets.row import ENVELOPES, plain_name
from decodescope.spec.prompt_sets.shapes import shape_of

_LISTS_OF_ROWS = ("prompts", "data", "rows", "requests")


def json_rows(whole: Any, column: str | None) -> list[Any]:
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else [whole]
    # pandas' orient="split".
    if isinstance(names := whole.get("columns"), list) and _all(whole.get("data"), list):
        return [dict(zip(map(str, names), cells, strict=False)) for cells in whole["data"]]
    if _all(list(whole.values()), dict) and not whole.keys() & ENVELOPES:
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
            shared = {key: value for key, value in whole.items() if key != name}
            rows = [row if isinstance(row, dict) else {"prompt": row} for row in rows]
            return [shared | question for row in rows for question in _questions(row)]
    return [whole]


def _all(values: Any, kind: type) -> bool:
    return (
        isinstance(values, list) and bool(values) and all(isinstance(one, kind) for one in values)
    )


def _from_columns(columns: dict[str, Any], count: int) -> list[Any]:
    """A list of another length, such as of stop strings, holds for every row."""
    return [
        {
            name: cells[row]
            if isinstance(cells, list) and len(cells) == count and name not in ("stop", "tools")
            else cells
            for name, cells in columns.items()
        }
        for row in range(count)
    ]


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
