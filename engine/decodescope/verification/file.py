"""A verification in an HDF5 file: its result as JSON, with a digest."""

import hashlib
from pathlib import Path

import h5py
import numpy as np

from decodescope.files import whole_file
from decodescope.session.layout import FORMAT_VERSION, VERIFICATION_FORMAT_NAME
from decodescope.session.memory import Session
from decodescope.session.reader import open_file, plain_dataset, read_session
from decodescope.session.writer import check_session_target
from decodescope.verification.results import Verification


def write_verification(verification: Verification, path: Path, overwrite: bool = False) -> None:
    check_session_target(path, overwrite)
    result = verification.model_dump_json().encode()
    with (
        whole_file(path, overwrite) as scratch,
        h5py.File(scratch, "x", libver=("v110", "v110")) as file,
    ):
        file.attrs["format"] = np.bytes_(VERIFICATION_FORMAT_NAME)
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["sha256"] = np.bytes_(hashlib.sha256(result).hexdigest())
        file["result"] = np.frombuffer(result, np.uint8)


def read_saved(path: Path) -> Session | Verification:
    """Whichever the file holds."""
    with open_file(path) as file:
        if file.attrs["format"] == VERIFICATION_FORMAT_NAME.encode():
            dataset = plain_dataset(file, "result", np.dtype(np.uint8))
            result = dataset[: path.stat().st_size].tobytes()
            if hashlib.sha256(result).hexdigest().encode() != file.attrs["sha256"]:
                raise ValueError("its contents do not match their digest")
            return Verification.model_validate_json(result)
    return read_session(path)
