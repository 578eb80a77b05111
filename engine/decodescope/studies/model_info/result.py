"""What can be told of a model and its prompts without its weights."""

from pydantic import Field

from decodescope.session.info import FrozenModel, PromptCheck
from decodescope.spec.groups.prompts import FimOrder
from decodescope.studies.model_info.problems import Problem

# What each order sends, after any BOS.
FIM_LAYOUTS: dict[FimOrder, tuple[str, ...]] = {
    "PSM": ("PRE", "prefix", "SUF", "suffix", "MID"),
    "SPM": ("SUF", "suffix", "PRE", "prefix", "MID"),
    "PS": ("PRE", "prefix", "SUF", "suffix"),
    "SP": ("SUF", "suffix", "PRE", "prefix"),
    "joined": ("PRE", "SUF", "suffix", "MID", "prefix"),
}
FIM_CAVEAT = "Having these tokens does not prove that the model was trained to fill in the middle."


class FimTokens(FrozenModel):
    prefix_id: int
    suffix_id: int
    middle_id: int | None
    order: FimOrder
    # The BOS that goes first, if one does.
    bos_id: int | None
    # Those that end an infill, EOS included.
    end_ids: tuple[int, ...]
    evidence: tuple[str, ...]


class ModelInfo(FrozenModel):
    architecture: str | None
    context_length: int | None
    vocab_size: int
    bos_id: int | None
    adds_bos: bool
    eos_ids: tuple[int, ...]
    # The text of every special token, and of every other that is named here.
    token_texts: dict[int, str]
    special_ids: tuple[int, ...]
    chat_template: str | None
    # Of an Ollama model.
    system: str | None = None
    stop: tuple[str, ...] = ()
    fim: FimTokens | None
    # Why `fim` is None.
    no_fim: str | None
    # The sampler settings that its files recommend, by their dotted keys.
    recommended: dict[str, int | float] = Field(default_factory=dict)
    # The first prompt as the model would get it, if prompts were given, and what is wrong with any.
    prompt_ids: tuple[int, ...] | None = None
    prompt_text: str | None = None
    checks: tuple[PromptCheck, ...] = ()
    notes: tuple[str, ...] = ()


class Inspection(FrozenModel):
    """The engine's answer for one batch of prompts. The client makes the checks of all."""

    info: ModelInfo
    problems: dict[str, Problem] = Field(default_factory=dict)
