"""Which fields of a request each server reads. It answers 200 to most others, and ignores them."""

from typing import Any, Literal, NamedTuple

from decodescope.stacks.facts import StackName

# The family of routes that a request is for. OpenAI's are its chats and its completions.
Api = Literal["openai", "responses", "messages", "llama.cpp", "ollama"]


class Reads(NamedTuple):
    # For each format of grammar, the usual way to give it.
    grammars: dict[str, str]
    # The other fields that give a setting. A field inside another has a dot.
    others: frozenset[str]


_SCHEMA = "response_format.json_schema.schema"
_ANY_OBJECT, _TAGS = "response_format.json_object", "response_format.structural_tag"
_OF_OPENAI = frozenset(
    {"temperature", "top_p", "seed", "presence_penalty", "frequency_penalty", "max_tokens"}
    | {"stop", "tools", "reasoning_effort"}
)
_OF_MOST = _OF_OPENAI | {
    *("top_k", "min_p", "logit_bias", "ignore_eos", "max_completion_tokens"),
    "chat_template_kwargs",
}
_OF_GPU_SERVERS = _OF_MOST | {"repetition_penalty", "min_tokens", "tool_choice", _ANY_OBJECT}
_OF_LLAMA_CPP = _OF_MOST - {"reasoning_effort"} | {
    *("n_predict", "repeat_penalty", "repeat_last_n", "typical_p", "top_n_sigma", "tool_choice"),
    *("xtc_probability", "xtc_threshold", "mirostat", "mirostat_tau", "mirostat_eta"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "json_schema"),
}
OLLAMAS_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "num_predict", "stop"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
)
# It loads a model anew when one of these options changes.
OLLAMAS_LOAD_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap")
# The template arguments that its field `think` stands for.
OLLAMAS_THINKING_SWITCHES = ("think", "enable_thinking", "thinking", "reasoning_effort")
_EFFORT = "output_config.effort"
_OF_RESPONSES = frozenset({"max_output_tokens", "temperature", "top_p", "tools", "reasoning"})
_OF_MESSAGES = frozenset(
    {"max_tokens", "temperature", "top_p", "top_k", "stop_sequences", "system", "tools", "thinking"}
)
# What a server that is not listed below is taken to read.
STANDARD_READS: dict[Api, Reads] = {
    "responses": Reads({"json": "text"}, _OF_RESPONSES | {"tool_choice", "store"}),
    "messages": Reads({"json": "output_config"}, _OF_MESSAGES | {"tool_choice", _EFFORT}),
}
READS: dict[tuple[StackName, Api], Reads] = {
    ("llama.cpp", "openai"): Reads(
        {"json": _SCHEMA, "gbnf": "grammar"},
        _OF_LLAMA_CPP | {_ANY_OBJECT, f"{_ANY_OBJECT}.schema"},
    ),
    ("llama.cpp", "llama.cpp"): Reads({"json": "json_schema", "gbnf": "grammar"}, _OF_LLAMA_CPP),
    ("llama.cpp", "responses"): Reads(
        {"json": "json_schema", "gbnf": "grammar"},
        _OF_LLAMA_CPP | {"max_output_tokens", "cache_prompt", "dry_sequence_breakers"},
    ),
    ("llama.cpp", "messages"): Reads({}, _OF_MESSAGES | {"tool_choice", "chat_template_kwargs"}),
    ("ollama", "responses"): Reads({"json": "text"}, _OF_RESPONSES),
    ("ollama", "messages"): Reads({}, _OF_MESSAGES | {_EFFORT}),
    ("ollama", "openai"): Reads({"json": _SCHEMA}, _OF_OPENAI | {_ANY_OBJECT, "stream_options"}),
    ("ollama", "ollama"): Reads(
        {"json": "format"},
        frozenset({"think", "tools", *(f"options.{name}" for name in OLLAMAS_OPTIONS)}),
    ),
    ("vllm", "openai"): Reads(
        {
            "json": _SCHEMA,
            "regex": "structured_outputs.regex",
            **dict.fromkeys(("gbnf", "lark"), "structured_outputs.grammar"),
            "structural_tag": _TAGS,
        },
        _OF_GPU_SERVERS
        | {f"structured_outputs.{name}" for name in ("json", "choice", "structural_tag")},
    ),
    ("vllm", "responses"): Reads(
        {"json": "text", "regex": "structured_outputs.regex"}
        | dict.fromkeys(("gbnf", "lark"), "structured_outputs.grammar"),
        _OF_RESPONSES
        | {"top_k", "min_p", "seed", "stop", "logit_bias", "ignore_eos", "tool_choice"}
        | {f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")}
        | {"structured_outputs.json", "chat_template_kwargs", "cache_salt"},
    ),
    ("vllm", "messages"): Reads(
        {"json": "output_config"},
        _OF_MESSAGES | {"tool_choice", "chat_template_kwargs", "cache_salt", _EFFORT},
    ),
    ("sglang", "openai"): Reads(
        {"json": _SCHEMA, "regex": "regex", "gbnf": "ebnf", "structural_tag": _TAGS},
        _OF_GPU_SERVERS | {"response_format.schema", "json_schema"},
    ),
}


def ollamas_load_options(body: dict[str, Any]) -> dict[str, Any]:
    options = body["options"] if isinstance(body.get("options"), dict) else {}
    return {name: options.get(name) for name in OLLAMAS_LOAD_OPTIONS}


def is_read(reads: Reads, path: str, value: Any) -> bool:
    form = form_of(path, value)
    return form in reads.others or form in reads.grammars.values()


def form_of(path: str, value: Any) -> str:
    """A field's name, down to where its grammar stands if it holds one in an object."""
    if not isinstance(value, dict):
        return path
    if path == "structured_outputs":
        kinds = ("json", "regex", "grammar", "choice", "structural_tag")
        return next((f"{path}.{kind}" for kind in kinds if value.get(kind)), path)
    if path != "response_format":
        return path
    if value.get("type") != "json_schema":
        return f"{path}.{value.get('type')}" + (".schema" if value.get("schema") else "")
    if not isinstance(wrapper := value.get("json_schema"), dict):
        return f"{path}.schema"
    return _SCHEMA if "schema" in wrapper else f"{path}.json_schema"
