"""Every kind of result, and the one that an object or a file is of."""

from pathlib import Path
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.results.best_configuration import BestConfigurationKind
from decodescope.results.experiment import ExperimentKind
from decodescope.results.grammar_bench import GrammarBenchKind
from decodescope.results.kind import ResultKind
from decodescope.results.load_sweep import LoadSweepKind
from decodescope.results.sampler_check import SamplerCheckKind
from decodescope.results.session import SessionKind
from decodescope.session.hdf5 import format_name, open_file

SESSION = SessionKind()
KINDS: tuple[ResultKind[Any], ...] = (
    SESSION,
    LoadSweepKind(),
    BestConfigurationKind(),
    ExperimentKind(),
    GrammarBenchKind(),
    SamplerCheckKind(),
)


def kind_of(result: object) -> ResultKind[Any]:
    kinds = {kind.result_type: kind for kind in KINDS}
    if type(result) not in kinds:
        raise TypeError(f"Expected a session or a result, not {type(result).__name__}.")
    return kinds[type(result)]


def read_result(path: Path) -> Any:
    """Whichever the file holds."""
    with open_file(path) as file:
        name = format_name(file)
    kinds = {kind.format_name: kind for kind in KINDS}
    if name not in kinds:
        raise DecodescopeError(
            f"{path} holds a {name:.60}, which this decodescope does not know. Upgrade decodescope."
        )
    return kinds[name].read(path)


def write_result(result: object, path: Path, overwrite: bool = False) -> None:
    kind_of(result).write(result, path, overwrite)


def side_names(first: Path, second: Path, given: tuple[str, str] = ("", "")) -> tuple[str, str]:
    """For a comparison: the names that the user gave two results, or else those of their files."""
    names = given[0] or first.stem, given[1] or second.stem
    return (f"{names[0]} (A)", f"{names[1]} (B)") if names[0] == names[1] else names
