"""A change of our settings, in each stack's own flag or request field."""

import json
import re
from typing import Any

from decodescope.stacks.facts import STACKS, StackName

# By our key, or by our key and its value. A stack that is not listed has no such setting.
_CURES: dict[str, dict[StackName, str]] = {
    "grammar.engine=llguidance": {
        "vllm": "start it with `--structured-outputs-config.backend guidance`",
        "sglang": "start it with `--grammar-backend llguidance`",
        "transformers": "pass `generate` a logits processor that uses llguidance",
    },
    "grammar.engine=xgrammar": {
        "vllm": "start it with `--structured-outputs-config.backend xgrammar`",
        "sglang": "start it with `--grammar-backend xgrammar`",
        "transformers": "pass `generate` xgrammar's `LogitsProcessor`",
    },
    "grammar.strategy=sample-first": {"llama.cpp": "change nothing, since it samples first"},
    "grammar.after": {
        "llama.cpp": "send `grammar_lazy: true` and "
        '`grammar_triggers: [{{"type": 2, "value": {pattern}}}]`, and make the GBNF begin with '
        "that text, or the server crashes",
        "ollama": "send `think: true`",
        "vllm": "start it with `--reasoning-parser`",
        "sglang": "start it with `--reasoning-parser`",
        "transformers": "generate up to that text first, and only then add the logits processor",
    },
    "grammar.after=": {
        "llama.cpp": "leave out `grammar_lazy`",
        "ollama": "send `think: false`",
        "vllm": "start it without `--reasoning-parser`",
        "sglang": "start it without `--reasoning-parser`",
    },
    "grammar=None": {
        "llama.cpp": "leave out `grammar`, `json_schema` and `response_format`",
        "ollama": "leave out `format`, or on its /v1 routes `response_format`",
        "vllm": "leave out `structured_outputs` and `response_format`",
        "sglang": "leave out `response_format`, `ebnf` and `regex`",
        "transformers": "leave out the logits processor",
    },
    "grammar.max_blanks": {
        "llama.cpp": "change nothing, since it bounds whitespace itself",
        "ollama": "change nothing, since it bounds whitespace itself",
        "vllm": "start it with `--structured-outputs-config.backend xgrammar "
        "--structured-outputs-config.disable_any_whitespace true`",
        "sglang": "start it with `--constrained-json-disable-any-whitespace`",
        "transformers": "compile the schema with xgrammar's `max_whitespace_cnt={}`",
    },
    "sampling.top_k": {
        "llama.cpp": "pass `--top-k {}`, or send `top_k`",
        "ollama": "send `options.top_k: {}` to /api/chat",
        "vllm": "send `top_k: {}`",
        "sglang": "send `top_k: {}`",
        "transformers": "pass `top_k={}`",
    },
    "sampling.repetition_penalty": {
        "llama.cpp": "pass `--repeat-penalty {}`, or send `repeat_penalty`",
        "ollama": "send `options.repeat_penalty: {}` to /api/chat",
        "vllm": "send `repetition_penalty: {}`",
        "sglang": "send `repetition_penalty: {}`",
        "transformers": "pass `repetition_penalty={}`",
    },
    "stop": {
        "llama.cpp": "leave out `stop`",
        "ollama": "leave out `options.stop`, or on its /v1 routes `stop`",
        "vllm": "leave out `stop`",
        "sglang": "leave out `stop`",
        "transformers": "leave out `stop_strings`",
    },
    "max_tokens": {
        "llama.cpp": "send `n_predict: {}`",
        "ollama": "send `options.num_predict: {0}`, or on its /v1 routes `max_tokens: {0}`",
        "vllm": "send `max_tokens: {}`",
        "sglang": "send `max_tokens: {}`",
        "transformers": "pass `max_new_tokens={}`",
    },
    "min_tokens": {
        "vllm": "send `min_tokens: {}`",
        "sglang": "send `min_tokens: {}`",
        "transformers": "pass `min_new_tokens={}`",
    },
    "speculation=None": {
        "llama.cpp": "start it with `--spec-type none`",
        "vllm": "start it without `--speculative-config`",
        "sglang": "start it without `--speculative-algorithm`",
        "transformers": "leave out `assistant_model` and `prompt_lookup_num_tokens`",
    },
    "speculation.max_draft_len": {
        "llama.cpp": "start it with `--spec-draft-n-max {}`",
        "vllm": "put `num_speculative_tokens: {}` in `--speculative-config`",
        "sglang": "start it with `--speculative-num-steps {}`",
        "transformers": "pass `num_assistant_tokens={}`",
    },
}
# These take the place of the above when the drafts are copied from the text.
_NGRAM_CURES: dict[str, dict[StackName, str]] = {
    "speculation.max_draft_len": {
        "llama.cpp": "start it with the option for its `--spec-type`: "
        # ngram-simple drafts nothing that is shorter than the n-gram that it looks up.
        "`--spec-ngram-simple-size-m {0} --spec-ngram-simple-size-n {0}`, "
        "`--spec-ngram-map-k-size-m {0}`, "
        # Some builds give ngram-map-k4v the sizes of ngram-map-k.
        "`--spec-ngram-map-k4v-size-m {0} --spec-ngram-map-k-size-m {0}`, or "
        "`--spec-ngram-mod-n-max {0} --spec-ngram-mod-n-min 1`",
        "sglang": "start it with `--speculative-num-draft-tokens {}`",
        "transformers": "pass `prompt_lookup_num_tokens={}`",
    },
}
# And these, on any server, when the requests are in a protocol that has other names.
_PROTOCOL_CURES = {
    "responses": {
        "max_tokens": "send `max_output_tokens: {}`",
        "grammar=None": "leave out `text.format`",
    },
    "messages": {
        "max_tokens": "send `max_tokens: {}`",
        "stop": "leave out `stop_sequences`",
        "grammar=None": "leave out `output_config.format`",
    },
}
# These need no setting of a stack's. They change the user's own input, choose the stack, concern
# only our own process, or turn off what the stack never does.
_NEED_NO_SETTING = {
    *("grammar.text", "as_written", "like", "dtype", "sampling.sampler", "sampling.order"),
    *("speculation=None", "speculation.relaxed=False", "min_tokens=0", "grammar.after="),
}


def has_setting(stack: StackName | None, changes: dict[str, Any]) -> bool:
    """Whether a user of this stack can make all these changes. With no stack, any can be made."""
    return not stack or all(
        _NEED_NO_SETTING & {key, f"{key}={value}"} or stack in _cures(key, value)
        for key, value in changes.items()
    )


def in_the_words_of(
    stack: StackName, variants: dict[str, dict[str, Any]], drafter: str = "", protocol: str = ""
) -> str:
    """`variants` are changes of settings, each under its name."""
    sentences = []
    for name, changes in variants.items():
        key, value = next(iter(changes.items()))
        renamed = _PROTOCOL_CURES.get(protocol, {})
        cure = renamed.get(f"{key}={value}") or renamed.get(key)
        if cure := cure or _cures(key, value, drafter).get(stack):
            how = cure.format(value, pattern=json.dumps(re.escape(str(value)), ensure_ascii=False))
            sentences.append(f"To use {name} in {STACKS[stack].title}, {how}.")
    return " ".join(sentences)


def _cures(key: str, value: Any, drafter: str = "") -> dict[StackName, str]:
    cures = _CURES.get(f"{key}={value}", _CURES.get(key, {}))
    return cures | _NGRAM_CURES.get(key, {}) if drafter == "ngram" else cures
