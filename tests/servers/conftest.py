import pytest

from ggufs import quantised, save_smollm


@pytest.fixture(scope="session")
def gguf(tmp_path_factory):
    return quantised(save_smollm(tmp_path_factory.mktemp("served")), "Q8_0")
