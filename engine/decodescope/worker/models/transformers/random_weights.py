"""A model with the shape of a config and random weights, for timing what is not downloaded."""

from itertools import count, islice, product
from string import ascii_lowercase
from typing import Any

import tokenizers
import torch
import transformers

from decodescope.worker.models.transformers.model import auto_class

NOTE = "The weights are random: the times are those of this shape, and the text means nothing."
STAND_IN_NOTE = (
    "The config came with no tokenizer, so a stand-in of the same size was used. It reads a prompt "
    "byte by byte, and grammar times with it are not those of the real one."
)


def random_model(config: Any, dtype: str, device: torch.device, trust_remote_code: bool) -> Any:
    chosen = (config.dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype)
    torch.manual_seed(0)
    with device:
        model = auto_class(config).from_config(
            config, dtype=chosen, trust_remote_code=trust_remote_code
        )
    return model.eval()


def stand_in_tokenizer(size: int) -> Any:
    """EOS, the 256 bytes, and then made-up words."""
    words = (
        "".join(letters)
        for length in count(2)
        for letters in product(ascii_lowercase, repeat=length)
    )
    pieces = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    pieces += islice(words, max(0, size - len(pieces)))
    if size < len(pieces):
        raise ValueError(f"a vocabulary of {size} is too small for a stand-in tokenizer")
    core = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(pieces, count())), merges=[]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
