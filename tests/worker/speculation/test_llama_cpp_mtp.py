"""Prediction heads on llama.cpp, in a tiny Qwen3.5, whose first layer has a recurrent state."""

import gguf
import numpy as np
import pytest

import tiny
from ggufs import add_tokenizer

SIZE, WIDTH, HEAD = len(tiny.make_tokenizer()), 288, 32
LETTERS = tiny.ids("efghijk")
SUCCESSOR = np.zeros((WIDTH, WIDTH))
SUCCESSOR[np.roll(LETTERS, -1), LETTERS] = 1
NOTHING = np.zeros((WIDTH, WIDTH))
# As (rows, columns), or a length.
MLP = {
    "ffn_gate": (32, WIDTH),
    "ffn_up": (32, WIDTH),
    "ffn_down": (WIDTH, 32),
    "attn_norm": WIDTH,
    "post_attention_norm": WIDTH,
}
ATTENTION = MLP | {
    "attn_q": (2 * HEAD, WIDTH),
    "attn_k": (HEAD, WIDTH),
    "attn_v": (HEAD, WIDTH),
    "attn_output": (WIDTH, HEAD),
    "attn_q_norm": HEAD,
    "attn_k_norm": HEAD,
}
RECURRENT = MLP | {
    "attn_qkv": (3 * HEAD, WIDTH),
    "attn_gate": (HEAD, WIDTH),
    "ssm_conv1d": (3 * HEAD, 4),
    "ssm_beta": (1, WIDTH),
    "ssm_alpha": (1, WIDTH),
    "ssm_norm": HEAD,
    "ssm_out": (WIDTH, HEAD),
}
COMMON = {
    "raw": True,
    "sampling": {"temperature": 0},
    "batch_size": 2,
    "kv_cache_type": "f32",
    "flash_attention": "off",
}


def save(path, from_token, from_state, noise=0.0):
    """Without noise, each letter is followed by the next. The head maps and adds its inputs."""
    random = np.random.default_rng(0)
    tensors = {
        "token_embd.weight": np.eye(SIZE, WIDTH),
        "output.weight": SUCCESSOR[:SIZE],
        "output_norm.weight": np.ones(WIDTH),
        "blk.0.ssm_dt.bias": np.zeros(1),
        "blk.0.ssm_a": np.full(1, -0.1),
        "blk.2.nextn.eh_proj.weight": np.hstack([from_token, from_state]),
        **{f"blk.2.nextn.{name}.weight": np.ones(WIDTH) for name in ("enorm", "hnorm")},
    }
    for layer, shapes in enumerate((RECURRENT, ATTENTION, ATTENTION)):
        for name, shape in shapes.items():
            scale = noise if name in ("attn_output", "ssm_out", "ffn_down") else 0.1
            weight = np.ones(shape) if "norm" in name else scale * random.standard_normal(shape)
            tensors[f"blk.{layer}.{name}.weight"] = weight
    writer = gguf.GGUFWriter(path, "qwen35")
    counts = {
        "block_count": 3,
        "nextn_predict_layers": 1,
        "full_attention_interval": 2,
        "context_length": 512,
        "embedding_length": WIDTH,
        "feed_forward_length": 32,
        "attention.head_count": 1,
        "attention.head_count_kv": 1,
        "ssm.conv_kernel": 4,
        "ssm.time_step_rank": 1,
        "ssm.group_count": 1,
        **dict.fromkeys(
            (
                "attention.key_length",
                "attention.value_length",
                "rope.dimension_count",
                "ssm.inner_size",
                "ssm.state_size",
            ),
            HEAD,
        ),
    }
    for key, count in counts.items():
        writer.add_uint32(f"qwen35.{key}", count)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_dimension_sections([8, 4, 4, 0])
    add_tokenizer(writer, tiny.make_tokenizer(), "gpt-2")
    for name, weight in tensors.items():
        writer.add_tensor(name, weight.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def drafted_and_plain(run, model):
    prompts = [
        {"text": text, "settings": {"max_tokens": limit}}
        for text, limit in (("efg", 9), ("j", 30), ("ef", 21))
    ]
    drafted = run(
        model=model, prompts=prompts, speculation={"draft": "mtp", "max_draft_len": 3}, **COMMON
    )
    plain = run(model=model, prompts=prompts, **COMMON)
    assert all(drafted.output_ids(at).tolist() == plain.output_ids(at).tolist() for at in range(3))
    rounds = drafted.tables["rounds"]
    return rounds["accepted"].sum() / rounds["drafted"].sum()


@pytest.mark.parametrize(
    ("from_token", "from_state", "rate"),
    [(np.eye(WIDTH), NOTHING, 1), (NOTHING, SUCCESSOR, 1), (NOTHING, np.eye(WIDTH), 0)],
    ids=["by the token", "by the state before it", "one step behind"],
)
def test_the_head_gets_each_token_with_the_state_before_it(
    run, tmp_path, from_token, from_state, rate
):
    assert drafted_and_plain(run, save(tmp_path / "a.gguf", from_token, from_state)) == rate


def test_rejected_drafts_leave_no_trace_in_a_recurrent_state(run, tmp_path):
    assert (
        0 < drafted_and_plain(run, save(tmp_path / "a.gguf", np.eye(WIDTH), NOTHING, noise=0.3)) < 1
    )
