"""A run's set-up in words."""

from decodescope.presentation.setup import describe_setup
from paper import EOS, paper_session


def test_a_local_models_path_is_not_shown():
    assert "private" not in str(describe_setup(paper_session([EOS])))
