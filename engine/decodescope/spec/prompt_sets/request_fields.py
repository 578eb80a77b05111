"""What servers and load generators call the settings, and the settings that decodescope lacks."""

from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.formatting import excerpt
from decodescope.sampling.stages import OFF, STAGES
from decodescope.spec.prompt_sets.row import is_blank, unpacked

_SAME_NAME = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "presence_penalty", "frequency_penalty"),
    *("repeat_last_n", "xtc_probability", "xtc_threshold", "dry_multiplier", "dry_base"),
    *("dry_allowed_length", "dry_penalty_last_n", "mirostat_tau", "mirostat_eta"),
)
# For each setting that is a number, the fields that give it. The first that is there counts.
NUMBERS = {
    "max_tokens": (
        *("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens"),
        *("n_predict", "num_predict"),
    ),
    "min_tokens": ("min_tokens", "min_new_tokens"),
    **{f"sampling.{name}": (name,) for name in _SAME_NAME},
    "sampling.repetition_penalty": ("repetition_penalty", "repeat_penalty"),
    "sampling.typical_p": ("typical_p", "typ_p"),
    "sampling.top_n_sigma": ("top_n_sigma", "top_nsigma"),
    "sampling.mirostat": ("mirostat", "mirostat_mode"),
}
# Sampler settings that there is no stage for, each with the value that turns it off.
UNSUPPORTED_SAMPLING: dict[str, float] = {
    **dict.fromkeys(("dynatemp_range", "top_a", "smoothing_factor", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("use_beam_search", "bad_words", "allowed_token_ids"), 0),
    **dict.fromkeys(("tfs_z", "tfs", "num_beams"), 1),
    "adaptive_target": -1,
}


def unsupported(name: str, remedy: str = "Take it out to run without it.") -> DecodescopeError:
    return DecodescopeError(
        f"The setting {excerpt(name, 80)} is unsupported, and may change the output. {remedy}"
    )


def stage_off(stage: str) -> dict[str, Any]:
    return {f"sampling.{name}": getattr(OFF, name) for name in STAGES[stage].switches}


def is_off(cell: Any, off: float) -> bool:
    """An empty cell is too."""
    if is_blank(unpacked(cell)):
        return True
    try:
        return float(str(cell).replace(",", ".") if isinstance(cell, str) else cell) == off
    except (TypeError, ValueError, OverflowError):
        return False
