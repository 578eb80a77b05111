"""Refuses a model that transformers has loaded, but not as its files describe it."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.formatting import counted, listed
from decodescope.worker.models.gguf_header import GgufHeader

# The parts for pictures and sound, prediction heads, and buffers that old checkpoints saved.
_APART_FROM_THE_TEXT = re.compile(
    r"vision|visual|audio|image|multi_modal|mm_projector|(^|\.)(mtp|nextn)[._]"
    r"|\.(masked_bias|causal_mask|inv_freq|position_ids|(attn|attention)\.bias)$"
)
_LAYER = re.compile(r"(?:layers|blk)\.(\d+)\.")
HEAD_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
# They say how a model was trained, and change no angle.
_ROPE_REMARKS = ("finetuned", "original_max_position_embeddings", "max_position_embeddings")
_WOULD_BE_WRONG = "so its output would be wrong"


def check_weights(name: str, module: Any, loading: Mapping[str, Any]) -> None:
    """`loading` is what `from_pretrained` tells of the keys."""
    config, kind = module.config.get_text_config(decoder=True), type(module).__name__
    for owner in (module.config, config):
        quantisation = getattr(owner, "quantization_config", None)
        if quantisation and not getattr(module, "hf_quantizer", None):
            method = dict(quantisation).get("quant_method", "a method that it does not name")
            raise DecodescopeError(
                f"{name} is quantised by {method}, which transformers cannot undo, "
                f"{_WOULD_BE_WRONG}. Choose the model that it was made from."
            )
    # transformers fills gaps with random weights.
    if missing := sorted(loading["missing_keys"]):
        raise DecodescopeError(
            f"{name} lacks {counted(len(missing), 'weight')} of a {kind}, such as "
            f"{missing[0]}. Choose a complete causal language model."
        )
    has_heads = any(getattr(config, count, None) for count in HEAD_COUNTS)
    if unused := _of_the_text(
        loading["unexpected_keys"], config.num_hidden_layers if has_heads else None
    ):
        raise DecodescopeError(
            f"{name} has {counted(len(unused), 'tensor')} that a {kind} does not use, such as "
            f"{unused[0]}, {_WOULD_BE_WRONG}. "
            "If it is quantised, choose the model that it was made from."
        )


def check_rope(name: str, module: Any) -> None:
    """transformers only logs the settings that its kind of RoPE has no use for."""
    config = module.config.get_text_config(decoder=True)
    is_own_code = not type(module).__module__.startswith("transformers.")
    if is_own_code or not (rope := getattr(config, "rope_parameters", None)):
        return
    with captured_warnings("transformers.modeling_rope_utils") as records:
        config.validate_rope()
    messages = (record.getMessage() for record in records)
    named = " ".join(text.rpartition(": ")[2] for text in messages if "Unrecognized keys" in text)
    groups = [rope, *(group for group in rope.values() if isinstance(group, dict))]
    if unused := [
        key
        for group in groups
        for key, value in group.items()
        if f"'{key}'" in named and key not in _ROPE_REMARKS and value not in (None, 1)
    ]:
        raise DecodescopeError(
            f"{name} has RoPE settings that transformers does not use ({listed(unused)}), "
            f"{_WOULD_BE_WRONG}. Check the rope_type in its config.json."
        )


def check_gguf_rope(name: str, header: GgufHeader) -> None:
    """Before the weights are read, which takes long."""
    scaling = f"{header.architecture}.rope.scaling"
    unused = [tensor.name for tensor in header.tensors if tensor.name.startswith("rope_f")]
    factors = (f"{scaling}.factor", f"{header.architecture}.rope.scale_linear")
    # That is the one family whose scaling transformers reads.
    if header.architecture != "gpt-oss" and header.metadata.get(f"{scaling}.type") != "none":
        unused += [key for key in factors if header.metadata.get(key, 0) not in (0, 1)]
    if unused:
        raise DecodescopeError(
            f"{name} scales its RoPE by {unused[0]}, which transformers does not read from a "
            f"GGUF file, {_WOULD_BE_WRONG}. Use the runtime llama.cpp."
        )


def check_gguf_weights(name: str, header: GgufHeader, module: Any) -> None:
    """transformers skips a tensor that it has no name for, and does not say so."""
    held = module.state_dict().values()
    if not all(tensor.is_floating_point() for tensor in held):
        return  # Packed weights cannot be counted.
    layers = module.config.get_text_config(decoder=True).num_hidden_layers
    names = set(_of_the_text((tensor.name for tensor in header.tensors), layers))
    stored = sum(tensor.elements for tensor in header.tensors if tensor.name in names)
    loaded = sum({tensor.data_ptr(): tensor.numel() for tensor in held}.values())
    if stored > loaded:
        raise DecodescopeError(
            f"{name} holds {stored - loaded:,} weights that transformers did not load, "
            f"{_WOULD_BE_WRONG}. Use the runtime llama.cpp."
        )


def _of_the_text(names: Iterable[str], first_head: int | None) -> list[str]:
    """Prediction heads may be numbered on from the last layer."""

    def is_a_head(name: str) -> bool:
        layer = _LAYER.search(name)
        return bool(first_head and layer and int(layer[1]) >= first_head)

    return sorted(
        name for name in names if not (_APART_FROM_THE_TEXT.search(name) or is_a_head(name))
    )


@contextmanager
def captured_warnings(logger_name: str) -> Iterator[list[logging.LogRecord]]:
    logger, log = logging.getLogger(logger_name), BufferingHandler(100_000)
    level = logger.level
    logger.addHandler(log)
    logger.setLevel(logging.WARNING)
    try:
        yield log.buffer
    finally:
        logger.setLevel(level)
        logger.removeHandler(log)
