"""A load sweep, as a kind of result."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import Any

from decodescope.backends.backend import Backend
from decodescope.errors import DecodescopeError
from decodescope.export.columns import Columns, columns_of_records
from decodescope.presentation.blocks import Block, FactList, Grid, Passage
from decodescope.results.kind import Headline, JsonKind
from decodescope.session.info import Progress
from decodescope.session.target import check_session_target
from decodescope.spec.run_spec import RunSpec
from decodescope.studies.load_sweep.decision import decide_between
from decodescope.studies.load_sweep.result import LoadResult, points_folder
from decodescope.studies.load_sweep.spec import LoadSpec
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
            result.started,
            f"{'Failed load' if result.failure else 'Load'} sweep of {result.name}",
            [describe_sweep(result)["Capacity"]],
        )

    def blocks(self, result: LoadResult) -> Iterator[Block]:
        if result.other:
            yield from decide_between(result, result.other).blocks()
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
        decision = decide_between(result, result.other).sentence if result.other else None
        return super().as_json(result) | {"notes": sweep_notes(result), "decision": decision}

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
    """Joins two sweeps, under the names that tell them apart."""
    first, second = (
        sweep.model_copy(update={"name": f"{name}: {sweep.name}", "other": None})
        for name, sweep in sweeps.items()
    )
    return first.model_copy(update={"other": second})


def sweep_and_save(
    backend: Backend,
    spec: RunSpec,
    asked: LoadSpec,
    path: Path | None,
    overwrite: bool = False,
    *,
    stop: Event | None = None,
    on_update: Callable[[Progress | LoadResult], None] = lambda update: None,
) -> LoadResult | None:
    """The result is saved after each load, so that a sweep which is killed keeps those."""
    # scipy is slow to import, and reading a result does not need it.
    from decodescope.studies.load_sweep.running import run_load_sweep

    def save_and_tell(update: Progress | LoadResult) -> None:
        nonlocal overwrite
        if path and isinstance(update, LoadResult):
            LoadSweepKind().write(update, path, overwrite)
            overwrite = True
        on_update(update)

    with _sessions_folder(path, overwrite) as folder:
        result = run_load_sweep(backend, spec, asked, folder, stop=stop, on_update=save_and_tell)
    if result and path:
        LoadSweepKind().write(result, path, overwrite)
    return result


@contextmanager
def _sessions_folder(path: Path | None, overwrite: bool) -> Iterator[Path]:
    if not path:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
        return
    check_session_target(path, overwrite)
    folder = points_folder(path)
    if folder == path or (folder.exists() and not (overwrite and folder.is_dir())):
        raise DecodescopeError(
            f"{folder} is in the way of the sweep's sessions. Choose another name."
        )
    folder.mkdir(exist_ok=True)
    try:
        yield folder
    finally:
        if not any(folder.iterdir()):
            folder.rmdir()
