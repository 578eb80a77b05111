"""Results other than a run, in an HDF5 file: their JSON, with a digest."""

import hashlib
from pathlib import Path
from typing import TypeAlias

import h5py
import numpy as np

from decodescope.files import whole_file
from decodescope.session.hdf5 import format_name, open_file, plain_dataset
from decodescope.session.layout import FORMAT_VERSION
from decodescope.session.reader import read_session
from decodescope.session.session import Session
from decodescope.session.writer import check_session_target
from decodescope.studies.experiment.result import ExperimentResult
from decodescope.studies.grammar_bench.result import GrammarBenchResult
from decodescope.studies.sampler_check.result import SamplerCheckResult

Result: TypeAlias = SamplerCheckResult | GrammarBenchResult | ExperimentResult
Saved: TypeAlias = Session | Result

_KINDS: dict[str, type[Result]] = {
    "decodescope verification": SamplerCheckResult,
    "decodescope comparison of engines": GrammarBenchResult,
    "decodescope comparison of set-ups": ExperimentResult,
}


def write_result(result: Result, path: Path, overwrite: bool = False) -> None:
    check_session_target(path, overwrite)
    name = next(name for name, kind in _KINDS.items() if isinstance(result, kind))
    data = result.model_dump_json().encode()
    with (
        whole_file(path, overwrite) as scratch,
        h5py.File(scratch, "x", libver=("v110", "v110")) as file,
    ):
        file.attrs["format"] = np.bytes_(name)
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["sha256"] = np.bytes_(hashlib.sha256(data).hexdigest())
        file["result"] = np.frombuffer(data, np.uint8)


def read_saved(path: Path) -> Saved:
    """Whichever the file holds."""
    with open_file(path) as file:
        if kind := _KINDS.get(format_name(file)):
            dataset = plain_dataset(file, "result", np.dtype(np.uint8), chunked=False)
            data = dataset[: path.stat().st_size].tobytes()
            if hashlib.sha256(data).hexdigest().encode() != file.attrs["sha256"]:
                raise ValueError("its contents do not match their digest")
            return kind.model_validate_json(data)
    return read_session(path)
