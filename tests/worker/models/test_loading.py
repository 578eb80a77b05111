"""Loading a model on a GPU: its dtype, its memory, and the kernels that it would fetch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file
from transformers.core_model_loading import MergeModulelist
from transformers.utils import import_utils

import tiny
from decodescope.errors import DecodescopeError
from decodescope.worker.__main__ import explain
from decodescope.worker.models.transformers import loading
from decodescope.worker.models.transformers.hub_kernels import fp8_options
from families import make_family
from gpu_mocks import H100, T4, fake_torch
from in_process import run_here, uncached_logits

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
FP8_BLOCK = 32


@pytest.fixture(autouse=True)
def hub_kernels_are_not_allowed(monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")


def load(spec, device=CPU):
    return loading.load_model(spec, device, lambda *progress: None)


def change_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def on_a_t4(monkeypatch):
    """The dtype is chosen for a T4, and the weights go to the CPU."""
    for module in (loading, sys.modules[loading.plan_dequantising.__module__]):
        monkeypatch.setattr(module, "emulates_bfloat16", lambda device: True)
    monkeypatch.setattr(
        "decodescope.worker.models.transformers.dtypes.accelerator_name", lambda device: T4[0]
    )


def test_which_devices_emulate_bfloat16(monkeypatch):
    for gpu, emulates in ((T4, True), (("NVIDIA A100", (8, 0)), False), (H100, False)):
        fake_torch(monkeypatch, "13.0", gpu)
        assert loading.emulates_bfloat16(GPU) == emulates
    assert not loading.emulates_bfloat16(CPU)


@pytest.mark.parametrize(
    ("family", "stored", "config", "settings", "dtype", "note"),
    [
        ("mistral", "bfloat16", {}, {}, "float16", "T4 has no hardware for bfloat16, so"),
        ("mistral", "bfloat16", {"dtype": None}, {}, "float16", "ran in float16"),
        ("mistral", "bfloat16", {}, {"random_weights": True}, "float16", "ran in float16"),
        ("gemma3_text", "bfloat16", {}, {}, "float32", "overflows float16"),
        ("mistral", "bfloat16", {}, {"dtype": "bfloat16"}, "bfloat16", "emulates it"),
        ("mistral", "float32", {}, {}, "float32", None),
    ],
)
def test_the_dtype_on_a_t4(
    on_a_t4, tiny_spec, tmp_path, family, stored, config, settings, dtype, note
):
    folder = tiny.save(tmp_path, make_family(family).to(getattr(torch, stored)))
    change_config(folder, **config)
    model = load(tiny_spec(model=folder, **settings))
    assert model.info.dtype == dtype
    assert note in model.notes[-1] if note else not model.notes


def test_a_gguf_on_a_t4(on_a_t4, tiny_spec, tmp_path):
    # It needs llama.cpp, which the tests for a GPU must do without.
    from ggufs import save_gguf

    model = load(
        tiny_spec(model=save_gguf(tmp_path / "a.gguf", tiny.make_model()), runtime="transformers")
    )
    assert model.info.dtype == "float16"


@pytest.fixture
def failing_fusion(monkeypatch, tiny_spec, tmp_path):
    """A MoE whose experts cannot be fused in the first load, and where each load would put it."""

    def arrange(error, gpu_count):
        spec = tiny_spec(model=tiny.save(tmp_path, make_family("mixtral")), device="auto")
        placements, convert = [], MergeModulelist.convert
        from_pretrained = transformers.AutoModelForCausalLM.from_pretrained

        def fuse(*arguments, **options):
            if len(placements) == 1:
                raise error
            return convert(*arguments, **options)

        def load_on_the_cpu(device_map, **options):
            placements.append(device_map)
            return from_pretrained(**options)

        monkeypatch.setattr(MergeModulelist, "convert", fuse)
        monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", load_on_the_cpu)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
        monkeypatch.setattr(loading, "unused_gpu_notes", lambda device: ())
        return spec, placements

    return arrange


def test_a_moe_that_runs_out_of_memory_in_fusing_is_spread(failing_fusion):
    spec, placements = failing_fusion(torch.OutOfMemoryError("CUDA out of memory."), gpu_count=2)
    module = load(spec).module
    assert placements == [CPU, "balanced"]
    expected = uncached_logits(make_family("mixtral"), [5, 6])
    torch.testing.assert_close(uncached_logits(module, [5, 6]), expected)


@pytest.mark.parametrize(
    ("error", "gpu_count", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), 1, "Out of memory"),
        (RuntimeError("stack expects each tensor to be equal size"), 2, "conversion"),
    ],
)
def test_on_one_gpu_or_for_another_cause_it_fails(failing_fusion, error, gpu_count, message):
    spec, placements = failing_fusion(error, gpu_count)
    with pytest.raises(RuntimeError) as failure:
        load(spec)
    assert (message in explain(failure.value), placements) == (True, [CPU])


@pytest.fixture
def fp8_model(tmp_path):
    """Its folder, and a plain model with the same rounded weights."""
    plain = tiny.make_model(num_key_value_heads=4).bfloat16()
    folder = tiny.save(tmp_path / "fp8", plain)
    weights = load_file(f"{folder}/model.safetensors")
    for name, weight in plain.named_parameters():
        if name.endswith("_proj.weight"):
            weights[name] = (weight.data * 4).to(torch.float8_e4m3fn)
            blocks = [size // FP8_BLOCK for size in weight.shape]
            weights[f"{name}_scale_inv"] = torch.full(blocks, 1 / 4)
            weight.data = weights[name].bfloat16() / 4
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    method = {"quant_method": "fp8", "weight_block_size": [FP8_BLOCK] * 2}
    change_config(folder, quantization_config=method)
    return folder, plain


def test_fp8_is_refused_only_where_it_needs_a_kernel_that_is_not_allowed(fp8_model, monkeypatch):
    config = transformers.AutoConfig.from_pretrained(fp8_model[0])
    fake_torch(monkeypatch, "13.0", ("NVIDIA A100", (8, 0)))
    assert fp8_options("a/b", config, GPU) == {}
    fake_torch(monkeypatch, "13.0", H100)
    with pytest.raises(
        DecodescopeError, match=r"FP8 model a/b needs a kernel.*USE_HUB_KERNELS=YES"
    ):
        fp8_options("a/b", config, GPU)
    monkeypatch.setenv("USE_HUB_KERNELS", "yes")
    assert fp8_options("a/b", config, GPU) == {}


def test_fp8_on_the_cpu_is_dequantised_even_beside_an_h100(fp8_model, tiny_spec, monkeypatch):
    folder, plain = fp8_model
    fake_torch(monkeypatch, "13.0", H100)
    model = load(tiny_spec(model=folder))
    assert "FP8 weights were dequantised" in model.notes[0]
    torch.testing.assert_close(model.module.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
def test_fp8_on_a_real_gpu(fp8_model, tiny_spec):
    spec = tiny_spec(model=fp8_model[0], device="cuda", max_tokens=2)
    if torch.cuda.get_device_capability() < (8, 9):
        assert "dequantised" in run_here(spec).info.notes[0]
    else:
        with pytest.raises(DecodescopeError, match="USE_HUB_KERNELS=YES"):
            run_here(spec)


@pytest.fixture
def mxfp4_model(tmp_path):
    folder = tiny.save(tmp_path / "mxfp4", make_family("gpt_oss").bfloat16())
    weights = load_file(f"{folder}/model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        # 32 values of 4 bits share a scale.
        groups = (experts, outputs, inputs // 32)
        weights[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full(groups, 122, dtype=torch.uint8)
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    change_config(folder, quantization_config={"quant_method": "mxfp4"})
    return folder


def test_mxfp4_is_dequantised_with_a_note(mxfp4_model, tiny_spec, device):
    session = run_here(tiny_spec(model=mxfp4_model, device=device, max_tokens=2))
    assert session.outcome.status == "finished"
    assert "MXFP4 weights were dequantised" in session.info.notes[0]
    assert "USE_HUB_KERNELS=YES" in session.info.notes[0]


def test_a_config_that_names_a_kernel_is_refused(tiny_spec, tmp_path):
    folder = tiny.save(tmp_path)
    change_config(folder, attn_implementation="someone/attention")
    with pytest.raises(DecodescopeError, match=r"needs a kernel from.*USE_HUB_KERNELS=YES"):
        load(tiny_spec(model=folder))


# The guard lasts as long as its process. Here each fetch is counted, and none reaches the hub.
_FETCHES = """
import contextlib, os, kernels

def fetch(*arguments, **options):
    fetched.append(arguments)
    raise FileNotFoundError

fetched = []
kernels.get_kernel = kernels.LayerRepository.load = fetch
from transformers.integrations import hub_kernels
from decodescope.worker.models.transformers.hub_kernels import guard_hub_kernels

def count_fetches():
    from transformers.integrations.gguf import kernels as gguf
    fetched.clear()
    gguf._gguf_kernel = None
    gguf.get_gguf_kernel()
    with contextlib.suppress(ImportError, FileNotFoundError):
        hub_kernels.get_kernel("kernels-community/gpt-oss-triton-kernels", version=1)
    with contextlib.suppress(AttributeError):
        gguf.kernelize_ggml_layers(None)
    print(len(fetched))

os.environ["USE_HUB_KERNELS"] = "YES"
guard_hub_kernels()
count_fetches()
del os.environ["USE_HUB_KERNELS"]
guard_hub_kernels()
count_fetches()
"""


def test_no_kernel_is_fetched_unless_allowed():
    usable = (import_utils.KERNELS_MIN_VERSION, import_utils.KERNELS_MAX_VERSION)
    installed = Version(pytest.importorskip("kernels").__version__)
    if not Version(usable[0]) <= installed < Version(usable[1]):
        pytest.skip("transformers cannot use this version of kernels, so it fetches none")
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        [sys.executable, "-c", _FETCHES], env=environment, stdout=subprocess.PIPE, check=True
    )
    when_allowed, by_default = map(int, result.stdout.split())
    assert (when_allowed >= 2, by_default) == (True, 0)
