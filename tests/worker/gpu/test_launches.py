"""What a step launches and where it waits, as the simulated device counts them."""

from collections import Counter

import numpy as np
import pytest
import torch

import tiny
from decodescope.worker.decode import loop
from decodescope.worker.measure.recorder import StepRecorder
from decodescope.worker.models.runtime import CacheShape
from decodescope.worker.models.transformers.model import Model
from decodescope.worker.models.transformers.runtimes import static
from decodescope.worker.models.transformers.runtimes.static import StaticRuntime
from decodescope.worker.sampling import masks, strategies
from decodescope.worker.timing.clock import Clock
from decodescope.worker.tokenization.token_table import TokenTable
from families import make_family
from gpu_runs import GRAPHS, SETUPS, assert_same, drafting_setups, on_both
from in_process import run_here
from simulated.memory import BrokenRuleError
from simulated.mps import SimulatedMps
from simulated.running import installed, move

pytestmark = pytest.mark.simulated_cuda


def second_step(simulated, spec):
    """The first is a prefill, and it and the fifth save their whole logits."""
    run_here(spec)
    return simulated.steps[1]


def work_by_stage(actions):
    return Counter(action.stage for action in actions if action.kind != "wait")


def captured_launches(simulated, monkeypatch):
    """Counts, by name, what goes into graphs from now on."""
    names, launch = Counter(), simulated.launch

    def counting(name, again):
        names[name] += torch.cuda.is_current_stream_capturing()
        launch(name, again)

    monkeypatch.setattr(simulated, "launch", counting)
    return names


def waits(actions):
    """The stage that each is in. None is the loop's own wait."""
    return [action.stage for action in actions if action.kind == "wait"]


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("greedy", {"forward": 2, "sampling": 1, "probe": 1}),
        ("mask-first", {"forward": 2, "mask_apply": 2, "sampling": 2, "probe": 1}),
        ("repetition penalty", {"forward": 2, "sampling": 10, "probe": 1}),
        ("minimum length", {"forward": 2, "sampling": 9, "probe": 12}),
    ],
)
def test_a_step_waits_once_and_launches_little(simulated_cuda, tiny_spec, name, most):
    actions = second_step(simulated_cuda, tiny_spec(device="cuda", max_tokens=4, **SETUPS[name]))
    # The one operation outside the stages is the download of the tokens.
    assert work_by_stage(actions) <= Counter(most | {None: 1})
    assert waits(actions) == [None] and actions[-1].kind == "wait"
    downloads = [action for action in actions if action.kind == "download"]
    assert len(downloads) == (3 if name == "minimum length" else 1)


def test_stages_that_only_the_host_has_take_one_download(simulated_cuda, tiny_spec):
    spec = tiny_spec(device="cuda", max_tokens=4, **SETUPS["further stages"])
    actions = second_step(simulated_cuda, spec)
    assert work_by_stage(actions) == {"forward": 2, "sampling": 1} and waits(actions) == [None] * 2


@pytest.mark.parametrize("strategy", ["sample-first", "truncate-first"])
def test_a_strategy_that_checks_tokens_waits_for_them(simulated_cuda, tiny_spec, strategy):
    spec = tiny_spec(device="cuda", max_tokens=4, detail="timing", **SETUPS[strategy])
    actions = second_step(simulated_cuda, spec)
    assert set(waits(actions)) == {None} and len(waits(actions)) <= 3
    assert work_by_stage(actions)["sampling"] <= 23


@pytest.mark.parametrize("name", ["model", "sampled model", "mtp"])
def test_a_round_waits_once_for_all_its_drafts(simulated_cuda, tiny_spec, tmp_path, name):
    settings = drafting_setups(tmp_path)[name] | {"prompts": ["a"], "batch_size": 1}
    actions = second_step(simulated_cuda, tiny_spec(device="cuda", **settings))
    # On this GPU, transformers may itself wait in the experts of a prediction head.
    actions = [action for action in actions if action.name != "_grouped_mm"]
    assert waits(actions) == ["draft", None, None]
    assert name == "mtp" or work_by_stage(actions)["draft"] <= 22


def test_a_step_is_recorded_while_the_next_one_runs(simulated_cuda, tiny_spec, monkeypatch):
    flush = StepRecorder.flush
    monkeypatch.setattr(
        StepRecorder, "flush", lambda self: (simulated_cuda.note("host", "flush"), flush(self))
    )
    actions = second_step(simulated_cuda, tiny_spec(device="cuda", max_tokens=4))
    order = [action.name for action in actions if action.name in ("graph", "flush", "synchronize")]
    assert order == ["graph", "flush", "synchronize"]


def test_the_clock_starts_on_an_idle_device(simulated_cuda, tiny_spec):
    run_here(tiny_spec(device="cuda", max_tokens=2))
    names = [action.name for action in simulated_cuda.before_the_clock]
    assert "zero_" in names and names[-1] == "synchronize"


@pytest.mark.parametrize("own_kernels", [False, True])
@torch.no_grad()
def test_verifying_drafts_does_not_copy_the_cache(simulated_cuda, own_kernels):
    tokenizer, module = tiny.make_tokenizer(), move(tiny.make_model(head_dim=64))
    model = Model(module, tokenizer, TokenTable.of_tokenizer(tokenizer, tiny.EOS), None)
    runtime = StaticRuntime(model, CacheShape(1, 512, (1, 5)), own_kernels)
    runtime.admit([7] * 400)
    simulated_cuda.largest_result = 0
    runtime.forward([[8] * 5])
    one_layers_keys = runtime.cache_bytes()[0] / 4
    assert simulated_cuda.largest_result < one_layers_keys / 10


def test_a_graph_has_the_norms_and_the_rotary_embedding_fused(
    simulated_cuda, tiny_spec, monkeypatch
):
    names = captured_launches(simulated_cuda, monkeypatch)
    run_here(tiny_spec(device="cuda", max_tokens=2))
    assert [names[name] for name in ("_normalise", "_rotate", "attend", "rsqrt")] == [5, 2, 2, 0]


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_a_family_that_sdpa_cannot_run_gets_our_attention(
    simulated_cuda, tiny_spec, tmp_path, monkeypatch, family
):
    captured = captured_launches(simulated_cuda, monkeypatch)
    model = tiny.save(tmp_path / "model", make_family(family))
    run_here(tiny_spec(model=model, device="cuda", max_tokens=1, detail="timing"))
    assert captured["attend"] == 2


def test_another_sampler_is_not_charged_for_our_copy_to_the_host(tiny_spec):
    with installed(SimulatedMps()) as simulated:
        spec = tiny_spec(device="mps", max_tokens=3, sampling={"sampler": "transformers"})
        actions = second_step(simulated, spec)
    copies = {action.stage for action in actions if action.kind in ("upload", "download")}
    assert copies == {"forward", "probe"}


def _no_wait(patch):
    patch.setattr(Clock, "wait", lambda self: None)


def _host_mask(patch):
    def apply(self, logits):
        return masks.masked_by(logits, self._bytes.clone())

    patch.setattr(masks.Masks, "apply", apply)


def _frozen_inputs(patch):
    """A graph goes on reading the tensor that it was captured with."""
    set_inputs = StaticRuntime._set_inputs

    def rebinding(self, *args):
        self._inputs = self._inputs.clone()
        return set_inputs(self, *args)

    patch.setattr(StaticRuntime, "_set_inputs", rebinding)


def _reused_pinned_memory(patch):
    def upload_into(target, values):
        staged = torch.from_numpy(values).pin_memory()
        target.copy_(staged, non_blocking=True)
        staged.zero_()

    patch.setattr(static, "upload_into", upload_into)


def _tokens_left_on_the_device(patch):
    patch.setattr(strategies, "download", lambda tensor: tensor)


def _numpy_on_the_device(patch):
    patch.setattr(loop.DecodeBatch, "bring_to_sampler", lambda self, logits, *_: np.asarray(logits))


@pytest.mark.parametrize(
    "plant",
    [
        _no_wait,
        _host_mask,
        _frozen_inputs,
        _reused_pinned_memory,
        _tokens_left_on_the_device,
        _numpy_on_the_device,
    ],
)
def test_a_planted_fault_is_caught(simulated_cuda, tiny_spec, monkeypatch, plant):
    def check():
        on_gpu, on_cpu = on_both(tiny_spec, "cuda", SETUPS["mask-first"] | {"max_tokens": 2})
        assert_same(on_gpu, on_cpu)
        assert on_gpu.info.runtime == GRAPHS
        assert waits(second_step(simulated_cuda, on_gpu.info.spec)) == [None]

    plant(monkeypatch)
    # A token that is read too early is negative, and the grammar engine refuses it.
    with pytest.raises((AssertionError, BrokenRuleError, OverflowError)):
        check()


def test_float64_is_caught_on_apples_gpu():
    with installed(SimulatedMps()), pytest.raises(BrokenRuleError, match="no float64"):
        torch.ones(3, device="mps").cumsum(0, dtype=torch.float64)
