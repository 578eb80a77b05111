"""Tiny random models of the families that people run, each with what sets its family apart."""

import torch
import transformers

import tiny

WINDOW = {"sliding_window": 10}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
NARROW = {"head_dim": 8}
TOP_2 = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
LATENT = TOP_2 | {
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank"), 12),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("num_key_value_heads", "n_routed_experts"), 4),
}
SHARED_KV = (
    NARROW
    | WINDOW
    | {
        "num_hidden_layers": 4,
        "layer_types": ALTERNATING["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 4,
        "vocab_size_per_layer_input": len(tiny.make_tokenizer()),
    }
)
SWITCH = 20


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0} | more}


def scaled(kind, **more):
    return rope(kind, original_max_position_embeddings=SWITCH, **more)


TEXT_ONLY = {
    "llama": scaled("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=2.0),
    "llama4_text": NARROW
    | {
        "num_local_experts": 2,
        "intermediate_size_mlp": 32,
        "attention_chunk_size": 10,
        "no_rope_layers": [1, 0],
    },
    "qwen2": {},
    "qwen3": NARROW,
    "qwen3_moe": NARROW | TOP_2 | {"num_experts": 3},
    "qwen3_next": DELTA_NET | TOP_2 | {"num_experts": 3, "shared_expert_intermediate_size": 16},
    "gemma2": NARROW | WINDOW | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": NARROW | ALTERNATING,
    "gemma3n_text": SHARED_KV
    | {"laurel_rank": 2, "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]},
    "gemma4_text": SHARED_KV | {"global_head_dim": 16},
    "mistral": WINDOW,
    "ministral3": NARROW | scaled("yarn", factor=tiny.CONTEXT / SWITCH, llama_4_scaling_beta=0.3),
    "mixtral": {"num_local_experts": 3},
    "phi3": WINDOW,
    "phi3 longrope": scaled("longrope", short_factor=[1.0] * 4, long_factor=[5.0] * 4)
    | {"original_max_position_embeddings": SWITCH},
    "gpt_oss": NARROW | WINDOW | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "glm4_moe": NARROW | TOP_2 | {"n_routed_experts": 4},
    "smollm3": {},
    "olmo3": ALTERNATING,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        **dict.fromkeys(("mamba_n_heads", "mamba_d_state", "mamba_chunk_size"), 4),
        "num_local_experts": 0,
        "shared_intermediate_size": 16,
    },
}
_SMALL_TOWER = {"hidden_size": 8, "intermediate_size": 8}
_QWEN_TOWER = _SMALL_TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 32}
_PATCH_TOWER = _SMALL_TOWER | {
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}
_SECTIONS = {"mrope_section": [2, 1, 1]}
# Each with its text side, its vision tower, and its own settings.
WRAPPERS = {
    "qwen3_5": (
        DELTA_NET | rope("default", partial_rotary_factor=0.5, **_SECTIONS),
        _QWEN_TOWER,
        {},
    ),
    "qwen3_vl": (
        NARROW | rope("default", **_SECTIONS),
        _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        {},
    ),
    "gemma3": (TEXT_ONLY["gemma3_text"], _PATCH_TOWER, {"mm_tokens_per_image": 1}),
    "gemma4": (TEXT_ONLY["gemma4_text"] | {"pad_token_id": 2}, None, {}),
    "mistral3": (NARROW | {"model_type": "mistral"}, _PATCH_TOWER | NARROW, {}),
}
FAMILIES = [*TEXT_ONLY, *WRAPPERS]


def make_family(name):
    if name in TEXT_ONLY:
        return tiny.make_model(transformers.CONFIG_MAPPING[name.split()[0]], **TEXT_ONLY[name])
    text, tower, own = WRAPPERS[name]
    config = transformers.CONFIG_MAPPING[name](
        text_config=tiny.shape() | text, vision_config=tower, tie_word_embeddings=False, **own
    )
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()
