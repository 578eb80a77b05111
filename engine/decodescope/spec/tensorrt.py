"""Reads TensorRT-LLM's `speculative_config` block, in its older and its newer spelling."""

from typing import Any

from decodescope.errors import DecodescopeError

_DRAFTERS = {"mtp": "mtp", "ngram": "ngram", "sa": "ngram", "drafttarget": None}
_RENAMED = {
    "max_draft_len": "max_draft_len",
    "num_nextn_predict_layers": "num_nextn_predict_layers",
    "use_relaxed_acceptance_for_thinking": "relaxed",
    "relaxed_topk": "relaxed_topk",
    "relaxed_delta": "relaxed_delta",
    "begin_thinking_phase_token": "thinking_start",
    "end_thinking_phase_token": "thinking_end",
}
_OF_RELAXING = (
    "relaxed_topk",
    "relaxed_delta",
    "begin_thinking_phase_token",
    "end_thinking_phase_token",
)
_SUFFIX_THRESHOLD = 4
# They tune that engine's own workings. A session names those that its file held.
_NOT_APPLICABLE = (
    "max_matching_ngram_size is_keep_all is_use_oldest is_public_pool use_mtp_vanilla "
    "mtp_eagle_one_model max_concurrency"
)
_ENGINE_OPTIONS = ("enable_", "disable_", "print_", "max_num_", "max_seq_", "max_batch_", "stream_")


def with_speculation(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, with any such block turned into our own `speculation`."""
    if "speculative_config" not in settings:
        return settings
    settings = dict(settings)
    block = settings.pop("speculative_config")
    ignored = [
        name
        for name in settings
        if name.endswith(("_config", "backend", "_parallel_size"))
        or name.startswith(_ENGINE_OPTIONS)
    ]
    settings = {name: value for name, value in settings.items() if name not in ignored}
    if block is None:
        return settings
    if not isinstance(block, dict) or settings.get("speculation"):
        raise DecodescopeError(
            "`speculative_config` should hold named settings, and stand without `speculation`."
        )
    block = {str(name): value for name, value in block.items() if value is not None}
    ours = {"draft": _drafter(block), "suffix_threshold": _threshold(block)}
    ignored = [*_take_overruled(block), *ignored]
    ours |= {new: block.pop(old) for old, new in _RENAMED.items() if old in block}
    if unknown := [name for name in block if name not in _NOT_APPLICABLE.split()]:
        raise DecodescopeError(
            f"There is no setting named speculative_config.{unknown[0]}. Check its spelling."
        )
    return settings | {"speculation": ours | {"ignored": [*block, *ignored]}}


def _take_overruled(block: dict[str, Any]) -> list[str]:
    """Takes out the keys that TensorRT-LLM itself does not use, given the others."""
    overruled = [] if block.get("use_relaxed_acceptance_for_thinking") else list(_OF_RELAXING)
    if "max_draft_len" in block and block["max_draft_len"] != block.get("num_nextn_predict_layers"):
        overruled.append("num_nextn_predict_layers")
    return [name for name in overruled if block.pop(name, None) is not None]


def _drafter(block: dict[str, Any]) -> Any:
    older = block.pop("speculative_model_dir", None)
    model = block.pop("speculative_model", older)
    kind = str(block.pop("decoding_type", "DraftTarget" if model else "MTP"))
    if (plain := kind.lower().replace("_", "").replace("-", "")) not in _DRAFTERS:
        raise DecodescopeError(
            f"The decoding_type {kind} is not supported. Use MTP, NGram, SA or DraftTarget."
        )
    if not (drafter := _DRAFTERS[plain] or model):
        raise DecodescopeError("DraftTarget needs a draft model. Set speculative_model.")
    return drafter


def _threshold(block: dict[str, Any]) -> Any:
    older = block.pop("sa_spec_threshold", _SUFFIX_THRESHOLD)
    used, newer = block.pop("use_sa_spec", False), block.pop("sa_config", None)
    if newer is None:
        return older if used else None
    if not isinstance(newer, dict):
        raise DecodescopeError("`sa_config` should hold named settings, such as `threshold: 4`.")
    return newer.get("threshold", _SUFFIX_THRESHOLD)
