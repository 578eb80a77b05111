"""From a request's fields to settings. Commands and Modelfiles are put into those fields first."""

import re
from difflib import get_close_matches
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.formatting import plain_name
from decodescope.sampling.order import LLAMA_CPP_ORDER, complete_order
from decodescope.sampling.samplers import OTHER_STAGE_NAMES
from decodescope.spec.declaration import Changes
from decodescope.spec.prompt_sets.request_fields import NUMBERS, is_off, stage_off, unsupported
from decodescope.spec.prompt_sets.row import Row
from decodescope.spec.prompt_sets.row_settings import settings_in
from decodescope.stacks.facts import StackName

# They decide how an answer is delivered or cached, which a run settles for itself.
_OF_DELIVERY = re.compile(
    r"""
    stream(_options)?|include|built_in_tools|user|metadata|store|safety_identifier|prompt_cache_\w+
    |(top_|prompt_)?logprobs|n_probs|post_sampling_probs|return_\w+|timings_per_token|verbose
    |cache_(prompt|salt)|id_slot|slot_id|request_id|response_fields
    """,
    re.VERBOSE,
)
# They decide where or how an answer is computed, or tune what is refused when on. A server gets
# them as they are, and a local run has no use for them.
FOR_THE_SERVER = re.compile(
    r"""
    service_tier|truncation|context_management|keep_alive|priority|reasoning_format|n_(keep|discard|cache_reuse)
    |num_(ctx|keep|batch|gqa|gpu|thread)|main_gpu|low_vram|use_(mmap|mlock)|numa
    |f16_kv|vocab_only|logits_all|penalize_(newline|nl)|truncate|shift|backend_sampling
    |(skip|spaces_between)_special_tokens|guided_decoding_backend|speculative\.\w+
    |dynatemp_exponent|adaptive_decay|length_penalty|early_stopping|parallel_tool_calls
    """,
    re.VERBOSE,
)
# Each with the value at which it changes nothing.
_UNSUPPORTED: dict[str, float] = {
    **dict.fromkeys(("n", "n_cmpl", "best_of", "add_generation_prompt"), 1),
    **dict.fromkeys(("echo", "min_keep", "n_indent", "include_stop_str_in_output"), 0),
    **dict.fromkeys(("grammar_lazy", "continue_final_message"), 0),
    "t_max_predict_ms": -1,
}
# With the values that mean our default. People write 99 for all layers, with a GPU or without.
_RUNTIME = {
    "num_gpu": ("gpu_layers", r"-[12]|all|auto|99|[1-9]\d{2,}"),
    "num_thread": ("threads", "-1|0"),
}
# The stages that llama.cpp's list of samplers can hold, by their letters.
_SAMPLERS = dict(zip("edskypmxt", LLAMA_CPP_ORDER[1:-1], strict=True))
_OTHER_SAMPLER_NAMES = OTHER_STAGE_NAMES | {"typ": "typical_p", "nucleus": "top_p"}
KNOWN_FIELDS = frozenset(
    (
        *(name for names in NUMBERS.values() for name in names),
        *("logit_bias", "dry_sequence_breakers", "samplers", "ignore_eos", "stop"),
    )
)


def take_fields(row: Row, stack: StackName | None) -> tuple[Changes, list[str]]:
    """The settings, and the fields that have no effect. Any other that is left is refused."""
    settings = settings_in(row) | ({"like": stack} if stack else {})
    for name, (key, automatic) in _RUNTIME.items():
        if (value := row.take(name)) is not None and not re.fullmatch(automatic, str(value)):
            settings[key] = value
    switched_off: Changes = {}
    if (samplers := row.cells.get("samplers")) is not None:
        row.used.add("samplers")
        stages = _stages(samplers)
        if (order := complete_order(stages)) != "llama.cpp":
            settings["sampling.order"] = order
        for stage in set(_SAMPLERS.values()) - set(stages):
            switched_off |= stage_off(stage)
    # Beside Mirostat, llama.cpp runs only the temperature. Ollama's sampler is llama.cpp's.
    if stack in ("llama.cpp", "ollama") and not is_off(settings.get("sampling.mirostat"), 0):
        settings.pop("sampling.order", None)
        switched_off = {}
        for stage in set(_SAMPLERS.values()) - {"temperature"}:
            switched_off |= stage_off(stage)
    overruled = [
        key.rpartition(".")[2]
        for key, value in settings.items()
        if key in switched_off and not is_off(value, switched_off[key])
    ]
    return settings | switched_off, [*_unused(row), *overruled]


def _stages(samplers: Any) -> list[str]:
    """llama.cpp's list of names, or its string of their letters."""
    if isinstance(samplers, str):
        samplers = [_SAMPLERS.get(letter, letter) for letter in samplers]
    if not isinstance(samplers, list):
        raise DecodescopeError('The samplers should be a list, such as ["top_k", "temperature"].')
    names = [plain_name(str(name)) for name in samplers if name]
    stages = [_OTHER_SAMPLER_NAMES.get(name, name) for name in names]
    for stage in stages:
        if stage not in _SAMPLERS.values():
            raise unsupported(f"{stage}, among the samplers,")
        if stages.count(stage) > 1:
            raise unsupported(f"{stage}, twice among the samplers,", "Keep one.")
    return stages


def _unused(row: Row) -> list[str]:
    for name in (names := row.unused):
        plain = plain_name(name)
        is_harmless = (
            _OF_DELIVERY.fullmatch(plain)
            or FOR_THE_SERVER.fullmatch(plain)
            or (plain in _UNSUPPORTED and is_off(row.cells[plain], _UNSUPPORTED[plain]))
        )
        # Of two names for one setting, the first counts.
        if is_harmless or plain in KNOWN_FIELDS:
            continue
        if name.startswith("a second "):
            raise DecodescopeError(f"The request has {name}, with another value. Keep one.")
        if plain not in _UNSUPPORTED and (close := get_close_matches(plain, KNOWN_FIELDS, 1, 0.85)):
            raise unsupported(name, f"If you meant {close[0]}, write that.")
        raise unsupported(name)
    return names
