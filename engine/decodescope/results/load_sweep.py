"""A load sweep, as a kind of result."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.export.columns import Columns, columns_of_records
from decodescope.presentation.blocks import Block, FactList, Grid, Passage
from decodescope.results.kind import Headline, JsonKind
from decodescope.session.target import check_session_target
from decodescope.studies.load_sweep.result import LoadResult, points_folder
from decodescope.studies.load_sweep.wording import (
    POINT_COLUMNS,
    describe_sweep,
    format_point,
    in_order,
    sweep_notes,
)


class LoadSweepKind(JsonKind[LoadResult]):
    name = "load_sweep"
    format_name = "decodescope load sweep"
    result_type = LoadResult

    def headline(self, result: LoadResult) -> Headline:
        return Headline(
            result.started, "load sweep", [result.name, describe_sweep(result)["Capacity"]]
        )

    def blocks(self, result: LoadResult) -> Iterator[Block]:
        for sweep in filter(None, (result, result.other)):
            if result.other:
                yield Passage(title=sweep.name)
            yield FactList(describe_sweep(sweep))
            yield Grid(
                list(POINT_COLUMNS), [format_point(sweep, index) for index in in_order(sweep)]
            )
            if notes := sweep_notes(sweep):
                yield Passage(notes, is_warning=True)
            yield FactList(sweep.setup)

    def as_json(self, result: LoadResult) -> dict[str, Any]:
        return super().as_json(result) | {"notes": sweep_notes(result)}

    def tables(self) -> Mapping[str, Callable[[LoadResult], Columns]]:
        return {"points": _points}


def _points(result: LoadResult) -> Columns:
    return columns_of_records(
        [
            {"sweep": sweep.name} | point.model_dump(exclude={"started"})
            for sweep in filter(None, (result, result.other))
            for point in sweep.points
        ]
    )


def overlaid(sweeps: Mapping[str, LoadResult]) -> LoadResult:
    """Two, by the names that tell them apart."""
    first, second = (
        sweep.model_copy(update={"name": f"{name}: {sweep.name}", "other": None})
        for name, sweep in sweeps.items()
    )
    return first.model_copy(update={"other": second})


@contextmanager
def sessions_folder_for(path: Path | None, overwrite: bool) -> Iterator[Path]:
    """Where a sweep saves its sessions. An earlier one's stay until it has its own."""
    target = path and points_folder(path)
    if path and target:
        check_session_target(path, overwrite)
        if target == path or (target.exists() and not (overwrite and target.is_dir())):
            raise DecodescopeError(
                f"{target} is in the way of the sweep's sessions. Choose another name."
            )
    with tempfile.TemporaryDirectory(prefix=".", dir=path and path.parent) as scratch:
        yield Path(scratch)
        if target and (sessions := list(Path(scratch).glob("point-*.h5"))):
            target.mkdir(exist_ok=True)
            for earlier in target.glob("point-*.h5"):
                earlier.unlink()
            for session in sessions:
                shutil.move(session, target)
