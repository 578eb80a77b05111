"""Set-ups that between them take every path of a step, and how a GPU's run is held to the CPU's."""

import pytest
import torch

import tiny
from in_process import run_here
from tiny_mtp import damped_model, save_with_heads

GRAPHS = "static cache, CUDA graphs"
_LETTERS = {"format": "regex", "text": "[a-z]{9}"}
_NUCLEUS = {"temperature": 0.7, "top_p": 0.9}
_FURTHER = {
    "logit_bias": "70=2",
    "presence_penalty": 1,
    "dry_multiplier": 1,
    "top_n_sigma": 3,
    "typical_p": 0.9,
    "xtc_probability": 0.5,
}
SETUPS = {
    "greedy": {"sampling": {"temperature": 0}},
    "mask-first": {"sampling": _NUCLEUS, "grammar": _LETTERS},
    "sample-first": {"sampling": {"top_k": 20}, "grammar": _LETTERS | {"strategy": "sample-first"}},
    "truncate-first": {"grammar": _LETTERS | {"strategy": "truncate-first"}},
    "minimum length": {"sampling": {"min_p": 0.05}, "min_tokens": 4},
    "repetition penalty": {"sampling": {"top_k": 9, "repetition_penalty": 1.3}},
    "further stages": {"sampling": _NUCLEUS | _FURTHER, "grammar": _LETTERS},
    "mirostat": {"sampling": {"mirostat": 2}},
    "mixed batch": {
        "prompts": [
            {"text": "a", "settings": {"sampling.top_k": 3, "max_tokens": 2}},
            {"text": "A longer one", "settings": {"sampling.temperature": 0}},
            {"text": "cat", "settings": {"sampling.top_p": 0.5}},
            {"text": "ok", "settings": {"max_tokens": 3}},
        ],
        "batch_size": 3,
        "max_tokens": 4,
    },
}


def drafting_setups(folder):
    target, _ = save_with_heads(folder / "target", "glm4_moe", damped=True)
    near = damped_model("glm4_moe")
    near.lm_head.weight.data += torch.randn_like(near.lm_head.weight) * 0.1
    near = tiny.save(folder / "near", near)

    def setup(draft, sampling, **more):
        speculation = {"draft": draft, "max_draft_len": 3, "baseline": False} | more
        return {"model": target, "sampling": sampling, "speculation": speculation, "max_tokens": 8}

    greedy = {"temperature": 0}
    copying = {"prompt": "abab abab", "grammar": {"format": "regex", "text": "[ab]{9}"}}
    return {
        "ngram": setup("ngram", greedy, suffix_threshold=1) | copying,
        "model": setup(near, greedy) | {"prompts": ["a", "cat"], "batch_size": 2, "max_tokens": 6},
        "sampled model": setup(near, _NUCLEUS),
        "staged model": setup(near, {"typical_p": 0.9}),
        "mtp": setup("mtp", {"top_k": 5}),
    }


def on_both(tiny_spec, device, settings):
    settings = {"max_tokens": 5} | settings
    return [run_here(tiny_spec(device=each, **settings)) for each in (device, "cpu")]


def assert_same(on_gpu, on_cpu):
    assert on_gpu.outcome.status == "finished"
    for table in ("tokens", "probes", "suppressions", "rounds", "drafts", "kept"):
        for column in on_cpu.tables[table].dtype.names:
            if not column.endswith("_ms"):
                expected = pytest.approx(on_cpu.tables[table][column], abs=1e-3, nan_ok=True)
                assert on_gpu.tables[table][column] == expected, (table, column)
