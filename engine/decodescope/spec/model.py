"""The settings of the model."""

import re
from typing import Annotated, Final, Literal

from pydantic import AfterValidator, Field

from decodescope.spec.declaration import LOCAL_ONLY, Setting, Settings

LLAMA_CPP: Final = "llama.cpp"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
MODEL_NAMES = (
    "A hub id, a folder, a GGUF file, owner/repo:Q4_K_M, or a model that Ollama has pulled."
)


def is_url(name: str) -> bool:
    """With a scheme, or as a host and a port that no model of Ollama's could be called."""
    return bool(re.match(r"(?i)\s*(https?://|(localhost|\d+(\.\d+){3}):\d+(/|\s*$))", name))


def _known_device(device: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", device):
        raise ValueError("should be auto, cpu, mps, cuda or cuda:N")
    return device


Device = Annotated[str, AfterValidator(_known_device)]


class ModelSettings(Settings):
    model: Annotated[
        str,
        Field(min_length=1),
        Setting("Model", f"{MODEL_NAMES} With a server, the name that it lists.", chooses="model"),
    ] = DEFAULT_MODEL
    device: Annotated[
        Device,
        Setting(
            "Device",
            "cpu, mps, cuda or cuda:N. auto is CUDA, else MPS, else the CPU.",
            "model",
            suggestions=("auto", "cuda", "mps", "cpu"),
            backends=LOCAL_ONLY,
        ),
    ] = "auto"
    dtype: Annotated[
        Dtype, Setting("Dtype", "auto is the checkpoint's.", "model", backends=LOCAL_ONLY)
    ] = "auto"
    revision: Annotated[
        str | None,
        Setting(
            "Revision",
            "A hub model's branch, tag or commit.",
            "model",
            width=2,
            unset="latest",
            belongs_to="model",
            chooses="model",
            backends=LOCAL_ONLY,
        ),
    ] = None
    trust_remote_code: Annotated[
        bool,
        Setting(
            "Run its own code",
            "Runs the Python code that ships with a model that you name, with your rights.",
            "model",
            width=2,
            options=("--trust-remote-code",),
            backends=LOCAL_ONLY,
        ),
    ] = False
    random_weights: Annotated[
        bool,
        Setting(
            "Random weights",
            "Times the model's shape from its config, with no download of weights.",
            "model",
            width=2,
            options=("--random-weights/--real-weights",),
            backends=LOCAL_ONLY,
        ),
    ] = False
