"""Tiny checkpoints with prediction heads, in the layouts of real families."""

from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny

_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_ROUTED = _EXPERTS | {
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_LINEAR = {
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
FAMILIES = {
    "deepseek_v3": (
        transformers.DeepseekV3Config,
        _ROUTED | _LATENT | {"v_head_dim": 8, "num_key_value_heads": 4},
    ),
    "glm4_moe": (transformers.Glm4MoeConfig, _ROUTED | {"head_dim": 16}),
    "qwen3_next": (
        transformers.Qwen3NextConfig,
        _EXPERTS | _LINEAR | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    ),
    "qwen3_5": (transformers.Qwen3_5TextConfig, _LINEAR),
}


def damped_model(family):
    """Its next token depends mostly on the last one, and a little on those before."""
    config_class, changes = FAMILIES[family]
    model = tiny.make_model(config_class, **changes)
    for name, weight in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight.data *= 0.01
    return model


def save_with_heads(folder, family, successors=None, heads=1, damped=False):
    """Its heads are always right if it follows `successors`, often if it is damped, else random."""
    config_class, changes = FAMILIES[family]
    is_qwen = family.startswith("qwen")
    changes = changes if is_qwen else changes | {"num_nextn_predict_layers": heads}
    if successors:
        model = tiny.make_chain(successors, config_class=config_class, **changes)
    else:
        model = damped_model(family) if damped else tiny.make_model(config_class, **changes)
    tiny.save(folder, model)
    weights, size = load_file(path := Path(folder, "model.safetensors")), model.config.hidden_size
    last = "model.layers.1."
    block = {
        name.removeprefix(last): weight for name, weight in weights.items() if name.startswith(last)
    }
    # A head that passes the token's embedding on predicts what the model would.
    mixing = (
        torch.eye(size, 2 * size) if successors or damped else torch.randn(size, 2 * size) * 0.3
    )
    norm = weights["model.norm.weight"]
    for head in range(heads):
        start = "mtp.layers.0." if is_qwen else f"model.layers.{2 + head}."
        names = (
            ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
            if is_qwen
            else [start + name for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
        )
        own = dict(
            zip((f"{name}.weight" for name in names), (mixing, norm, norm, norm), strict=True)
        )
        own |= {start + name: weight for name, weight in block.items()}
        weights |= {name: weight.clone() for name, weight in own.items()}
    save_file(weights, path, {"format": "pt"})
    return str(folder), model
