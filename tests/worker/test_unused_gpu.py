"""A GPU that a library cannot use is named, with the cause and the cure."""

import os
import sys

import pytest
import torch

from decodescope.errors import DecodescopeError
from decodescope.worker import environment, unused_gpu
from decodescope.worker.decode.runner import Runner
from decodescope.worker.studies.doctor import describe_installation
from decodescope.worker.unused_gpu import why_torch_leaves_a_gpu_unused
from gpu_mocks import (
    H100,
    K80,
    RTX_5090,
    T4,
    V100,
    fake_nvidia_smi,
    fake_program,
    fake_torch,
    isolate,
)
from in_process import run_here


def install(tag):
    return (
        f"{sys.executable} -m pip install torch==2.13.0+{tag} "
        f"--index-url https://download.pytorch.org/whl/{tag}"
    )


@pytest.fixture
def tools(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    isolate(monkeypatch, folder)
    return folder


@pytest.mark.parametrize(
    ("gpu", "driver", "cuda", "starts", "cause", "ending"),
    [
        (H100, 580, None, False, "built without CUDA", install("cu130")),
        (H100, 550, None, False, "built without CUDA", install("cu126")),
        (
            H100,
            550,
            "13.0",
            False,
            "driver 580 or later, and this machine has 550",
            install("cu126"),
        ),
        (RTX_5090, 570, "13.0", False, "has 570", "Update the NVIDIA driver to 580 or later."),
        (RTX_5090, 570, None, False, "driver to 580 or later, and then", install("cu130")),
        (T4, 470, "13.0", False, "has an older one", "Update the NVIDIA driver to 580 or later."),
        (V100, 580, "13.0", True, "no kernels for compute capability 7.0", install("cu126")),
        (RTX_5090, 580, "12.6", True, "no kernels for compute capability 12.0", install("cu130")),
        (K80, 580, "12.6", True, "has no build for it", "llama.cpp."),
        (H100, 580, "13.0", False, "CUDA did not start", "own error."),
    ],
)
def test_torch(tools, monkeypatch, gpu, driver, cuda, starts, cause, ending):
    fake_nvidia_smi(tools, driver, gpu)
    fake_torch(monkeypatch, cuda, *[gpu] * starts)
    assert environment.choose_device("auto") == torch.device("cpu")
    (note,) = environment.unused_gpu_notes("auto")
    assert gpu[0] in note
    assert cause in note
    assert note.endswith(ending)
    with pytest.raises(DecodescopeError) as refusal:
        environment.choose_device("cuda")
    assert note in str(refusal.value)
    assert environment.unused_gpu_notes("cpu") == ()


@pytest.mark.parametrize("gpu", [T4, ("NVIDIA L4", (8, 9)), H100, ("A later one", (13, 0))])
def test_a_gpu_that_works_needs_no_word(tools, monkeypatch, gpu):
    fake_nvidia_smi(tools, 580, gpu)
    fake_torch(monkeypatch, "13.0", gpu)
    assert (environment.devices()[0], why_torch_leaves_a_gpu_unused()) == ("cuda:0", None)


def test_a_newer_gpu_is_taken_and_not_lost_to_the_cure_for_an_old_one(tools, monkeypatch):
    for newer, is_curable in ((H100, True), (RTX_5090, False)):
        fake_nvidia_smi(tools, 580, V100, newer)
        fake_torch(monkeypatch, "13.0", V100, newer)
        assert {str(environment.choose_device(name)) for name in ("auto", "cuda")} == {"cuda:1"}
        (note,) = environment.unused_gpu_notes("auto")
        assert "V100" in note
        assert (install("cu126") in note) == is_curable


def test_the_driver_is_missing_or_stale(tools):
    assert why_torch_leaves_a_gpu_unused() is None
    # Cloud images have the tool on machines without a GPU.
    fake_program(tools, "nvidia-smi", "echo 'NVIDIA-SMI has failed'; exit 9")
    (device := tools / "pci" / "0000:01:00.0").mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x068000\n")
    assert why_torch_leaves_a_gpu_unused() is None
    (device / "class").write_text("0x030200\n")
    assert "Install NVIDIA's driver" in why_torch_leaves_a_gpu_unused()
    fake_program(tools, "nvidia-smi", "echo 'NVML: Driver/library version mismatch'; exit 18")
    assert "Restart" in why_torch_leaves_a_gpu_unused()


def test_hiding_the_gpus_asks_for_the_cpu_but_a_wrong_index_does_not(tools, monkeypatch):
    fake_nvidia_smi(tools, 580, H100)
    fake_torch(monkeypatch, "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert environment.unused_gpu_notes("auto") == ()
    assert "CUDA_VISIBLE_DEVICES hides" in why_torch_leaves_a_gpu_unused()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert "CUDA_VISIBLE_DEVICES is 3" in environment.unused_gpu_notes("auto")[0]


def test_an_amd_gpu(tools, monkeypatch):
    monkeypatch.setattr(unused_gpu, "AMD_DRIVER", tools)
    assert why_torch_leaves_a_gpu_unused() is None
    fake_program(tools, "rocminfo", "")
    assert "without ROCm" in why_torch_leaves_a_gpu_unused()


def test_a_run_has_the_note_unless_it_asked_for_the_cpu(tools, tiny_spec):
    fake_nvidia_smi(tools, 550, H100)
    (note,) = run_here(tiny_spec(device="auto", max_tokens=2), runner := Runner()).info.notes
    assert note.endswith(install("cu126"))
    assert run_here(tiny_spec(device="cpu", max_tokens=2), runner).info.notes == ()


@pytest.mark.skipif(bool(torch.version.cuda), reason="needs a build of torch for the CPU")
def test_doctor_prints_each_command_on_one_line(cli, tmp_path, monkeypatch):
    fake_nvidia_smi(tmp_path, 550, H100)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    result = cli("doctor")
    warnings = [line for line in result.stdout.splitlines() if line.startswith("Warning: ")]
    assert result.returncode == 0
    assert warnings[0].endswith(install("cu126").removeprefix(sys.executable))
    assert "llama.cpp cannot use the NVIDIA H100, because it was built without CUDA" in warnings[1]


def test_doctor_finds_a_broken_library_and_flashinfers_missing_compiler(tools, monkeypatch):
    def of_flashinfer():
        return [text for text in describe_installation()["warnings"] if "FlashInfer" in text]

    monkeypatch.setattr(
        "decodescope.worker.studies.doctor.find_spec", lambda name: name == "flashinfer"
    )
    assert "nvcc was not found" in of_flashinfer()[0]
    fake_program(tools, "nvcc", "")
    assert of_flashinfer() == []
    (tools / "gguf.py").write_text("raise ImportError('needs an older NumPy\\nSee our site.')")
    monkeypatch.setenv("PYTHONPATH", str(tools))
    with pytest.raises(DecodescopeError, match=r"imported: ImportError: needs an older NumPy$"):
        describe_installation()


@pytest.mark.gpu
def test_the_real_gpu_is_seen_alike_by_nvidia_smi_and_torch():
    from decodescope.gpu_setup.nvidia import nvidia_gpus
    from decodescope.gpu_setup.torch_builds import fitting_build

    listed = nvidia_gpus()
    assert torch.cuda.get_device_capability(0) in [gpu.capability for gpu in listed]
    assert fitting_build(listed)
    assert (environment.devices()[0], why_torch_leaves_a_gpu_unused()) == ("cuda:0", None)
    assert environment.has_bfloat16(torch.device("cuda:0")) == torch.cuda.is_bf16_supported(False)
