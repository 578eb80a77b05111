"""Whole runs on a GPU, simulated or real, give what they give on the CPU, with no fallback."""

import numpy as np
import pytest
import torch

import tiny
from decodescope.worker.measure import gpu_check
from families import FAMILIES, make_family
from gpu_runs import GRAPHS, SETUPS, assert_same, drafting_setups, on_both
from in_process import run_here
from simulated.mps import SimulatedMps
from simulated.running import installed

# Their layers keep a state of another kind, or their angles change with the text's length.
WITHOUT_GRAPHS = {
    "llama4_text",
    "qwen3_next",
    "phi3 longrope",
    "lfm2",
    "granitemoehybrid",
    "qwen3_5",
}


@pytest.fixture(scope="module")
def drafting(tmp_path_factory):
    return drafting_setups(tmp_path_factory.mktemp("drafting"))


@pytest.mark.parametrize("name", SETUPS)
def test_every_strategy_and_stage(cuda, tiny_spec, name):
    on_gpu, on_cpu = on_both(tiny_spec, "cuda", SETUPS[name])
    assert_same(on_gpu, on_cpu)
    assert (on_gpu.info.runtime, on_gpu.info.notes) == (GRAPHS, on_cpu.info.notes)
    assert on_gpu.info.clock == "CUDA events"


@pytest.mark.parametrize("name", ["ngram", "model", "sampled model", "staged model", "mtp"])
def test_every_drafter(cuda, tiny_spec, drafting, name):
    on_gpu, on_cpu = on_both(tiny_spec, "cuda", drafting[name])
    assert_same(on_gpu, on_cpu)
    assert on_gpu.tables["rounds"]["drafted"].sum() > 0
    assert (on_gpu.info.runtime, on_gpu.info.notes) == (GRAPHS, ())


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_with_a_pad_token(cuda, tiny_spec, tmp_path, family):
    if family == "gemma3n_text":
        pytest.importorskip("transformers", "5.27", reason="5.17's copies from the host in a step")
    model = make_family(family)
    model.config.get_text_config().pad_token_id = 0
    # As in a model that has not been trained. A step on this token gives logits that are all 0.
    model.get_input_embeddings().weight.data[0] = 0
    settings = {"model": tiny.save(tmp_path / "model", model), "prompt": "The tide is low"}
    settings |= {"raw": True, "max_tokens": 4, "detail": "timing", "sampling": {"temperature": 0}}
    session = run_here(tiny_spec(device="cuda", **settings))
    ids = session.prompt_ids(0).tolist()
    assert session.output_ids(0).tolist() == tiny.greedy(model, ids, 4)
    if family in WITHOUT_GRAPHS:
        assert session.info.runtime == "eager" and len(session.info.notes) == 1
    else:
        assert (session.info.runtime, session.info.notes) == (GRAPHS, ())


@pytest.mark.parametrize("stages", [{}, {"presence_penalty": 1}])
def test_another_sampler(cuda, tiny_spec, stages):
    settings = SETUPS["mask-first"] | {"sampling": {"sampler": "transformers", "top_k": 1} | stages}
    assert_same(*on_both(tiny_spec, "cuda", settings))


@pytest.fixture
def first_use():
    gpu_check._gpu_problem.cache_clear()
    yield
    gpu_check._gpu_problem.cache_clear()


def _miscount(rows):
    rows["probes"]["rank"] += 1
    return rows


def _refuse(*_, **__):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(
    ("kernel", "spoil", "cause"),
    [
        ("sampler.sample", lambda tokens: tokens // 2, "drew other tokens"),
        ("probe.rows_from", _miscount, "their rank differed"),
        ("sampler.apply_masks", lambda result: (~result[0], result[1]), "differed"),
        ("probe.launch", _refuse, "Failed to find C compiler."),
    ],
)
def test_kernels_that_fail_their_first_check_give_way_to_the_hosts(
    cuda, tiny_spec, monkeypatch, first_use, kernel, spoil, cause
):
    module, name = kernel.split(".")
    module = pytest.importorskip(f"decodescope.worker.gpu_kernels.{module}")
    sound = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: spoil(sound(*args)))
    on_gpu, on_cpu = on_both(tiny_spec, "cuda", SETUPS["mask-first"])
    assert_same(on_gpu, on_cpu)
    (note,) = on_gpu.info.notes
    assert "copied to the host" in note and cause in note and on_gpu.info.runtime == GRAPHS


def test_graphs_outlast_a_failure_of_the_fused_kernels(cuda, tiny_spec, monkeypatch):
    monkeypatch.setattr("decodescope.worker.gpu_kernels.attention.attend", _refuse)
    on_gpu, on_cpu = on_both(tiny_spec, "cuda", SETUPS["greedy"])
    assert_same(on_gpu, on_cpu)
    assert on_gpu.info.runtime == GRAPHS
    assert on_gpu.info.notes == ("The model ran without fused kernels: Failed to find C compiler.",)


@pytest.mark.parametrize(("waits_from", "runtime"), [(1, "static cache"), (2, GRAPHS)])
def test_only_the_shapes_that_wait_lose_their_graphs(
    cuda, tiny_spec, monkeypatch, waits_from, runtime
):
    linear = torch.nn.Linear.forward

    def waiting(layer, states):
        return linear(layer, states) + (len(states) >= waits_from and states.sum().item() * 0)

    monkeypatch.setattr(torch.nn.Linear, "forward", waiting)
    two_at_once = {"prompts": ["a", "cat"], "batch_size": 2, "max_tokens": 3, "detail": "timing"}
    on_gpu, on_cpu = on_both(tiny_spec, "cuda", SETUPS["greedy"] | two_at_once)
    assert_same(on_gpu, on_cpu)
    (note,) = on_gpu.info.notes
    assert on_gpu.info.runtime == runtime and "without CUDA graphs" in note
    assert ("1 of the 2 shapes" in note) == (waits_from == 2)


@pytest.mark.simulated_mps
@pytest.mark.parametrize("name", [*SETUPS, "sampled model", "mtp", "transformers"])
def test_on_apples_gpu(tiny_spec, drafting, name):
    other = {"transformers": {"sampling": {"sampler": "transformers", "top_k": 1}}}
    with installed(SimulatedMps()):
        on_gpu, on_cpu = on_both(tiny_spec, "mps", (SETUPS | drafting | other)[name])
    assert_same(on_gpu, on_cpu)
    assert (on_gpu.info.runtime, on_gpu.info.notes) == (on_cpu.info.runtime, on_cpu.info.notes)
    assert "synchronised" in on_gpu.info.clock and np.isfinite(on_gpu.steps["forward_ms"]).all()
