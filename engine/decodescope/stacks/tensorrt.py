"""Reads TensorRT-LLM's options, with `speculative_config` in its older and its newer spelling."""

import re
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
_OF_THE_BLOCK = re.compile(
    """
    max_(matching_ngram_size|concurrency|total_draft_tokens)|is_(keep_all|use_oldest|public_pool)
    |use_(mtp_vanilla|rejection_sampling|dynamic_tree)|mtp_eagle_one_model|moe_(backend|tactic)
    |draft_(len_schedule|lm_head_dtype|moe_dtype)|acceptance_(window|length_threshold)
    |acceptance_rate_(window_size|threshold)|allow_advanced_sampling|advanced_sampling_mode
    |enable_(penalty|global_pool)|global_pool_size|spec_dec_variant|dynamic_tree_max_topK|load_format
    """,
    re.VERBOSE,
)
_OF_THE_ENGINE = re.compile(
    r"""
    (kv_cache|cuda_graph|cp|peft_cache|scheduler|cache_transceiver|attention_dp|moe|nvfp4_gemm
        |torch_compile|decoding|kv_connector|sparse_attention|ray_placement|sleep|lora|build|quant
        |layer_wise_benchmarks|calib|pytorch_backend|extended_runtime_perf_knob)_config
    |(tensor|pipeline|context|moe_cluster|moe_tensor|moe_expert)_parallel_size
    |(attn_|moe_|guided_decoding_)?backend|(enable|disable|print|batch_wait|ray_worker|use_cute)_\w+
    |max_(batch_size|input_len|seq_len|beam_width|num_tokens|stats_len)|stream_interval
    |tokenizer(_mode|_revision)?|skip_tokenizer_init|custom_tokenizer|postprocess_tokenizer_dir
    |gpus_per_node|pp_partition|load_format|checkpoint_(loader|format)|kv_cache_dtype|use_cuda_graph
    |(iter|request)_stats_max_iterations|return_perf_metrics|perf_metrics_max_requests
    |gather_generation_logits|num_postprocess_workers|reasoning_parser|mm_encoder_only
    |garbage_collection_gen0_threshold|sampler_(type|force_async_worker)|force_dynamic_quantization
    |allreduce_strategy|orchestrator_type|otlp_traces_endpoint|env_overrides|model_kwargs
    |batched_logits_processor|fail_fast_on_attention_window_too_large|autotuner_enabled
    """,
    re.VERBOSE,
)


def with_speculation(settings: dict[str, Any]) -> dict[str, Any]:
    """With any such block turned into our own `speculation`, and that engine's keys set aside."""
    ignored = [name for name in settings if is_tensorrt_key(str(name))]
    settings = {name: value for name, value in settings.items() if name not in ignored}
    if ignored:
        settings["ignored"] = ignored
    if (block := settings.pop("speculative_config", None)) is None:
        return settings
    if not isinstance(block, dict) or settings.get("speculation"):
        raise DecodescopeError(
            "`speculative_config` should hold named settings, and stand without `speculation`."
        )
    block = {str(name): value for name, value in block.items() if value is not None}
    ours = {"draft": _drafter(block), "suffix_threshold": _threshold(block)}
    overruled = _take_overruled(block)
    ours |= {new: block.pop(old) for old, new in _RENAMED.items() if old in block}
    if unknown := [name for name in block if not _OF_THE_BLOCK.fullmatch(name)]:
        raise DecodescopeError(
            f"There is no setting named speculative_config.{unknown[0]}. Check its spelling."
        )
    return settings | {"speculation": ours | {"ignored": [*block, *overruled]}}


def is_tensorrt_key(name: str) -> bool:
    return bool(_OF_THE_ENGINE.fullmatch(name))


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
    block |= {name: value for name, value in newer.items() if name != "threshold"}
    return newer.get("threshold", _SUFFIX_THRESHOLD)
