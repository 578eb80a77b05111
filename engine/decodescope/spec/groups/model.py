"""The settings of the model."""

import re
from typing import Annotated, Final, Literal

from pydantic import AfterValidator, Field

from decodescope.spec.declaration import LOCAL_ONLY, Setting, Settings

LLAMA_CPP: Final = "llama.cpp"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
MODEL_NAMES = (
    "A Hugging Face model id, a folder, a GGUF file, owner/repo:Q4_K_M, or a model that Ollama has "
    "pulled."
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
        Setting(
            "Model",
            f"{MODEL_NAMES} With a server, it is the model name that the server lists.",
            chooses="model",
        ),
    ] = DEFAULT_MODEL
    device: Annotated[
        Device,
        Setting(
            "Device",
            "Where the model runs: cpu, mps, cuda or cuda:N. auto tries CUDA, then MPS, then the "
            "CPU.",
            "model",
            suggestions=("auto", "cuda", "mps", "cpu"),
            backends=LOCAL_ONLY,
        ),
    ] = "auto"
    dtype: Annotated[
        Dtype,
        Setting(
            "Dtype",
            "The type of the weights. auto keeps the checkpoint's own, unless the GPU lacks it.",
            "model",
            backends=LOCAL_ONLY,
        ),
    ] = "auto"
    revision: Annotated[
        str | None,
        Setting(
            "Revision",
            "The model's branch, tag or commit on the Hugging Face hub.",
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
            "Trust remote code",
            "Lets a model that you name run the Python code that ships with it, with your "
            "permissions.",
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
            "Builds the model from its config with random weights, to time it without downloading "
            "them.",
            "model",
            width=2,
            options=("--random-weights/--real-weights",),
            backends=LOCAL_ONLY,
        ),
    ] = False
