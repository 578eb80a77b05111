"""The sampler's further stages are sent to the servers that have them, and refused by the rest."""

import pytest

from decodescope.errors import DecodescopeError
from stand_in import says

SHARED = {"presence_penalty": 0.5, "frequency_penalty": 0.25}
BIASES = {"logit_bias": ["5=1", "5=0.5", "7=-inf"]}


def hello(body):
    return says("a")


@pytest.mark.parametrize("owner", ["vllm", "sglang", "tensorrt_llm", "someone"])
def test_openais_own_are_sent_under_its_names(stand_in, run_on, owner):
    server = stand_in(hello, owner)
    run_on(server.url, sampling=SHARED | BIASES)
    assert (SHARED | {"logit_bias": {"5": 1.5, "7": -100}}).items() <= server.bodies[0].items()
    with pytest.raises(DecodescopeError, match="no field for DRY"):
        run_on(server.url, sampling={"dry_multiplier": 0.8})


def test_llama_server_gets_them_all(stand_in, run_on):
    server = stand_in(hello, "llamacpp")
    own = SHARED | {"typical_p": 0.9, "top_n_sigma": 2, "xtc_probability": 0.5}
    own |= {"xtc_threshold": 0.2, "dry_multiplier": 0.8, "dry_base": 2, "dry_penalty_last_n": 99}
    run_on(server.url, sampling=own | BIASES)
    expected = own | {"logit_bias": [[5, 1.5], [7, False]]}
    assert expected.items() <= server.bodies[0].items()
    with pytest.raises(DecodescopeError, match="With Mirostat, llama-server ignores top-k"):
        run_on(server.url, sampling={"mirostat": 2, "top_k": 3})
