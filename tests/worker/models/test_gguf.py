"""GGUF files, against the gguf package."""

import gguf
import pytest

import tiny
from decodescope.errors import DecodescopeError
from decodescope.worker.models.gguf_header import read_gguf_header
from ggufs import save_gguf


def test_the_metadata_reader_agrees_with_the_gguf_package(tmp_path):
    save_gguf(path := tmp_path / "a.gguf", tiny.make_model())
    fields, metadata = (
        (reader := gguf.GGUFReader(path)).fields,
        (header := read_gguf_header(path)).metadata,
    )
    expected = {
        key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")
    }
    assert {
        key: list(value) if isinstance(value, tuple) else value for key, value in metadata.items()
    } == expected
    assert header.tensors == [
        (
            tensor.name,
            tensor.n_elements,
            tensor.tensor_type,
            tensor.data_offset - reader.data_offset,
        )
        for tensor in reader.tensors
    ]
    assert header.weight_bytes == path.stat().st_size - reader.data_offset
    for length in (0, 30, 1500):
        (cut := tmp_path / "cut.gguf").write_bytes(path.read_bytes()[:length])
        with pytest.raises(DecodescopeError, match="not a whole"):
            read_gguf_header(cut)


def test_a_gguf_cut_short_in_its_weights_is_refused(run, tmp_path):
    save_gguf(path := tmp_path / "a.gguf", tiny.make_model())
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DecodescopeError, match="not a whole GGUF"):
        run(model=str(path), runtime="transformers")
    with pytest.raises(DecodescopeError, match="not within the file bounds"):
        run(model=str(path))
