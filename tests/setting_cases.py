"""For each setting, what it must change, and where it can have no effect."""

import decodescope
import tiny
from decodescope.analysis.requests.outputs import request_reports
from decodescope.analysis.tokens.funnel import tokens_with_logits

MARKS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
SET = {"prompts": "{folder}/three.txt"}
TURNS = {"prompts": "{folder}/turns.jsonl"}
INFILL = {"model": "{folder}/coder", "prefix": "a", "suffix": "b"}
LETTERS = {"grammar": "{folder}/letters.regex"}
GGUF = {"model": "{folder}/a.gguf"}
GREEDY = {"sampling.temperature": 0}
# It repeats the letter a.
STUCK = {"sampling.logit_bias": [f"{tiny.make_tokenizer().convert_tokens_to_ids('a')}=50"]}
DRY = STUCK | {"sampling.dry_multiplier": 100.0}
NGRAM = {"speculation.draft": "ngram", "prompt": "dddede", **LETTERS}
# Inside < and >, the drafter always says X, which is the target's second choice.
RELAXED = GREEDY | {
    "model": "{folder}/target",
    "prompt": "<P",
    "raw": True,
    "speculation.draft": "{folder}/draft",
    "speculation.relaxed": True,
    "speculation.relaxed_topk": 2,
    "speculation.relaxed_delta": 0.15,
    "speculation.thinking_start": "<",
    "speculation.thinking_end": ">",
}


def text(session):
    return request_reports(session)[0].text


def prompt(session):
    return session.prompt_text(0)


def pause_ms(session):
    first, second = request_reports(session)
    return second.arrival_ms - first.total_ms


def most_kept(session):
    return session.probes["kept_count"].max()


def largest_batch(session):
    return session.steps["batch"].max()


def limit(name):
    return lambda session: (decodescope.report(session)["limits"] or {name: {}})[name].get(
        "limit_ms"
    )


# For each setting: a value, what it needs beside it, and something of the run that it must change.
EFFECTS = {
    "model": ("{folder}/coder", {}, lambda session: session.vocabulary_size),
    "dtype": ("bfloat16", {}, lambda session: session.info.model.dtype),
    "random_weights": (True, {"model": "{folder}/target"}, text),
    "prompt": ("Other", {}, prompt),
    "prompts": (SET["prompts"], {}, lambda session: len(session.requests)),
    "prompt_column": ("note", {"prompts": "{folder}/two.csv"}, prompt),
    "system": ("Be brief", {}, prompt),
    "raw": (True, {}, prompt),
    "tools": ("{folder}/tools.json", {"model": "{folder}/agent"}, prompt),
    "tool_choice": ("required", {"model": "{folder}/agent", "tools": "{folder}/tools.json"}, text),
    "template_args": (["enable_thinking=false"], {"model": "{folder}/agent"}, prompt),
    "chat": (True, {"prompts": "{folder}/templated.csv"}, prompt),
    "prefix": ("c", INFILL, prompt),
    "suffix": ("c", INFILL, prompt),
    "fim.prefix_token": ("<|user|>", INFILL, prompt),
    "fim.suffix_token": ("<|user|>", INFILL, prompt),
    "fim.middle_token": ("<|user|>", INFILL, prompt),
    "fim.order": ("SPM", INFILL, prompt),
    "fim.end_tokens": (["<|user|>"], INFILL, lambda session: session.info.model.eos_ids),
    "grammar": (LETTERS["grammar"], {}, text),
    "grammar.engine": ("xgrammar", LETTERS, lambda session: session.info.grammar_engine),
    "grammar.strategy": ("sample-first", LETTERS, lambda session: session.tokens["check"].any()),
    "grammar.after": ("</think>", LETTERS, text),
    "grammar.max_blanks": (
        1,
        {"grammar": "{folder}/list.json"},
        lambda session: session.probes["allowed_count"].tolist(),
    ),
    "sampling.temperature": (0.1, {}, text),
    "sampling.top_k": (2, {}, most_kept),
    "sampling.top_p": (0.5, {}, most_kept),
    "sampling.min_p": (0.5, {}, most_kept),
    "sampling.repetition_penalty": (0.1, GREEDY, text),
    "sampling.seed": (5, {}, text),
    "sampling.sampler": ("transformers", {}, most_kept),
    "sampling.order": ("llama.cpp", {"sampling.temperature": 3, "sampling.top_p": 0.5}, most_kept),
    "max_tokens": (3, {}, text),
    "min_tokens": (3, {}, lambda session: len(session.tables["suppressions"])),
    "stop": (["e"], LETTERS, text),
    "speculation.draft": ("ngram", {}, lambda session: len(session.tables["rounds"])),
    "speculation.max_draft_len": (
        1,
        NGRAM,
        lambda session: session.tables["rounds"]["drafted"].max(),
    ),
    "speculation.num_nextn_predict_layers": (
        1,
        NGRAM,
        lambda session: session.tables["rounds"]["drafted"].max(),
    ),
    "speculation.suffix_threshold": (99, NGRAM, lambda session: len(session.tables["drafts"])),
    "speculation.baseline": (False, NGRAM, lambda session: len(session.tables["plain_steps"])),
    "speculation.relaxed": (False, RELAXED, text),
    "speculation.relaxed_topk": (1, RELAXED, text),
    "speculation.relaxed_delta": (0.05, RELAXED, text),
    "speculation.thinking_start": ("Q", RELAXED, text),
    "speculation.thinking_end": ("P", RELAXED, text),
    "batch_size": (2, SET, largest_batch),
    "concurrency": (2, SET, largest_batch),
    "requests": (2, {}, lambda session: len(session.requests)),
    "turns": ("one", TURNS, lambda session: len(session.requests)),
    "think_time": (0.3, TURNS, lambda session: round(pause_ms(session))),
    "replay": (
        True,
        {"prompts": "{folder}/timed.csv"},
        lambda session: session.tables["starts"]["arrival_ms"].max(),
    ),
    "speed": (
        4.0,
        {"prompts": "{folder}/timed.csv", "replay": True},
        lambda session: session.tables["starts"]["arrival_ms"].max(),
    ),
    "rate": (500.0, SET, lambda session: session.tables["starts"]["arrival_ms"].max()),
    "limits": ("llama2-70b", {}, limit("ttft")),
    "limits.ttft_ms": (5.0, {}, limit("ttft")),
    "limits.tpot_ms": (5.0, {}, limit("tpot")),
    "limits.itl_ms": (5.0, {}, limit("itl")),
    "runtime": ("static", {}, lambda session: session.info.runtime),
    "like": ("llama.cpp", {}, most_kept),
    "sampling.repeat_last_n": (1, GREEDY | {"sampling.repetition_penalty": 0.1}, text),
    "sampling.presence_penalty": (-9.0, {}, text),
    "sampling.frequency_penalty": (-9.0, {}, text),
    "sampling.penalize_prompt": ("on", {"sampling.presence_penalty": -9.0}, text),
    "sampling.penalize_prompt_repeats": ("off", {"sampling.repetition_penalty": 0.05}, text),
    "sampling.typical_p": (0.3, {}, most_kept),
    "sampling.top_n_sigma": (1.0, {}, most_kept),
    "sampling.logit_bias": (["70=50"], {}, text),
    "sampling.xtc_probability": (1.0, {"sampling.top_k": 3}, text),
    "sampling.xtc_threshold": (
        0.9,
        {"sampling.top_k": 3, "sampling.xtc_probability": 1.0},
        text,
    ),
    "sampling.dry_multiplier": (100.0, STUCK, text),
    "sampling.dry_base": (100.0, DRY | {"sampling.dry_multiplier": 1.0}, text),
    "sampling.dry_allowed_length": (50, DRY, text),
    "sampling.dry_penalty_last_n": (2, DRY, text),
    "sampling.dry_sequence_breakers": (["a"], DRY, text),
    "sampling.mirostat": (2, {"sampling.temperature": 0.3}, most_kept),
    "sampling.mirostat_tau": (1.0, {"sampling.mirostat": 2}, most_kept),
    "sampling.mirostat_eta": (
        5.0,
        {"sampling.mirostat": 2, "sampling.mirostat_tau": 3.0},
        most_kept,
    ),
    "grammar.other_stacks": (
        "on",
        {"grammar": "{folder}/letters.gbnf"},
        lambda session: len(session.tables["other_masks"]),
    ),
    "flash_attention": ("off", GGUF, lambda session: session.probes["logprob"].tolist()),
    "kv_cache_type": (
        "f32",
        GGUF,
        lambda session: session.tables["memory"]["cache_reserved_bytes"][0],
    ),
    "detail": ("timing", {}, lambda session: len(session.probes)),
    "threads": (3, {"threads": 1}, lambda session: session.info.hardware.cpu_threads),
    "keep_logits": ([2], {}, tokens_with_logits),
}
# These decide whether the engine runs at all, so the engine's answer is their effect.
ANSWERS = {
    "ollama_template": ("Q: {{ .Prompt }}\nA: ", {}, "needs a GGUF"),
    "device": ("cuda:99", {}, "not available"),
    "gpu_layers": (3, GGUF, "no effect on the device cpu"),
    "revision": ("main", {}, "is local, so it has no revision main"),
    "speculation.revision": (
        "main",
        {"speculation.draft": "{folder}/draft", "model": "{folder}/target"},
        "no revision main",
    ),
    "trust_remote_code": (
        False,
        {"model": "{folder}/own", "trust_remote_code": True},
        "ships Python code",
    ),
}
# Only a server honours these. Their effects are tested in backends/server/.
OF_A_SERVER = {"timeout": 5.0, "keep_cache": True, "protocol": "messages"}
# Each is given where it can have no effect.
IDLE = [
    ("prompt_column", "note", {}),
    ("raw", True, {"prompts": "{folder}/messages.jsonl"}),
    ("system", "Be brief", {"prompts": "{folder}/messages.jsonl"}),
    ("chat", True, INFILL),
    ("turns", "all", {}),
    ("think_time", 1.0, SET),
    *(
        (f"sampling.{name}", value, {})
        for name, value in {
            "repeat_last_n": 3,
            "penalize_prompt": "on",
            "penalize_prompt_repeats": "off",
            "xtc_threshold": 0.2,
            "dry_base": 2.0,
            "dry_allowed_length": 3,
            "dry_penalty_last_n": 3,
            "dry_sequence_breakers": ["a"],
            "mirostat_tau": 3.0,
            "mirostat_eta": 0.2,
        }.items()
    ),
    *(
        (key, value, {"runtime": "eager"})
        for key, value in (("gpu_layers", 3), ("flash_attention", "on"), ("kv_cache_type", "f32"))
    ),
    ("tools", "{folder}/tools.json", {"raw": True}),
    ("template_args", ["enable_thinking=false"], {"raw": True}),
    ("ollama_template", "Q: {{ .Prompt }}", {"raw": True}),
    ("fim.order", "SPM", {}),
    ("grammar.engine", "xgrammar", {}),
    ("grammar.after", "</think>", {}),
    ("tool_choice", "auto", {}),
    ("grammar.max_blanks", 1, LETTERS),
    ("sampling.order", "vllm", {"sampling.sampler": "transformers"}),
    ("speculation.max_draft_len", 2, {}),
    ("speculation.num_nextn_predict_layers", 2, NGRAM | {"speculation.max_draft_len": 3}),
    ("speculation.revision", "main", NGRAM),
    *(
        (key, RELAXED[key], NGRAM)
        for key in RELAXED
        if "_topk" in key or "_delta" in key or "thinking" in key
    ),
    ("concurrency", 3, {"batch_size": 2}),
    ("rate", 8.0, {}),
    ("replay", True, SET),
    ("speed", 2.0, SET),
    ("keep_logits", [2], {"detail": "timing"}),
    ("keep_logits", [99], {}),
]
NOT_VARIED = {
    "trust_remote_code",
    "prompt_column",
    "rate",
    "replay",
    "speed",
    "detail",
    "keep_logits",
    "grammar.other_stacks",
    "speculation.baseline",
    "limits",
    "limits.ttft_ms",
    "limits.tpot_ms",
    "limits.itl_ms",
}
