"""What can be told of a model and its prompts without its weights, and the words for it."""

from collections.abc import Iterable, Mapping

from pydantic import BaseModel, Field

from decodescope.formatting import ABSENT, excerpt
from decodescope.presentation.setup import format_recommended
from decodescope.session.info import FrozenModel, PromptCheck
from decodescope.spec.groups.prompts import FimOrder
from decodescope.spec.run_spec import RunSpec

# What each order sends, after any BOS.
FIM_LAYOUTS: dict[FimOrder, tuple[str, ...]] = {
    "PSM": ("PRE", "prefix", "SUF", "suffix", "MID"),
    "SPM": ("SUF", "suffix", "PRE", "prefix", "MID"),
    "PS": ("PRE", "prefix", "SUF", "suffix"),
    "SP": ("SUF", "suffix", "PRE", "prefix"),
    "joined": ("PRE", "SUF", "suffix", "MID", "prefix"),
}
FIM_CAVEAT = "Having these tokens does not prove that the model was trained to fill in the middle."
_LISTED = 24


class Problem(BaseModel):
    # That of the first prompt to have it. It goes on from the prompt's name.
    text: str
    # Among the spec's distinct prompts.
    indices: list[int]


def add_problems(problems: dict[str, Problem], index: int, texts: Mapping[str, str]) -> None:
    """`texts` are one prompt's, by kind."""
    for kind, text in texts.items():
        problems.setdefault(kind, Problem(text=text, indices=[])).indices.append(index)


def prompt_name(spec: RunSpec, index: int) -> str:
    return spec.prompts[index].title(index) if spec.prompts else "The prompt"


def as_checks(spec: RunSpec, problems: Mapping[str, Problem]) -> list[PromptCheck]:
    checks = []
    for kind, problem in problems.items():
        first, *others = problem.indices
        more = f" The same holds for {len(others):,} more." if others else ""
        message = f"{prompt_name(spec, first)} {problem.text}{more}"
        # A single prompt fills the batch with copies of itself.
        requests = problem.indices if spec.prompts else range(spec.slots)
        checks.append(PromptCheck(kind=kind, requests=tuple(requests), message=message))
    return checks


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


def describe_model(model: ModelInfo) -> dict[str, str]:
    def named(ids: Iterable[int | None]) -> str:
        return (
            ", ".join(f"{model.token_texts[token]} ({token})" for token in ids if token is not None)
            or "none"
        )

    more = len(model.special_ids) - _LISTED
    facts = {
        "Architecture": model.architecture or ABSENT,
        "Context": f"{model.context_length:,} tokens" if model.context_length else ABSENT,
        "Vocabulary": f"{model.vocab_size:,} tokens",
        "BOS": named([model.bos_id]) + (", added to raw text" if model.adds_bos else ""),
        "End tokens": named(model.eos_ids),
        "Special tokens": named(model.special_ids[:_LISTED])
        + (f" and {more:,} more" if more > 0 else ""),
    }
    if model.system:
        facts["System message"] = excerpt(model.system, 400)
    if model.stop:
        facts["Stop strings"] = ", ".join(map(repr, model.stop))
    if model.recommended:
        facts["Recommended"] = format_recommended(model.recommended)
    if not (fim := model.fim):
        return facts | {"FIM": str(model.no_fim)}
    markers = {"PRE": fim.prefix_id, "SUF": fim.suffix_id, "MID": fim.middle_id}
    layout = [
        named([markers[part]]) if part in markers else f"‹{part}›"
        for part in FIM_LAYOUTS[fim.order]
    ]
    bos = [] if fim.bos_id is None else [named([fim.bos_id])]
    return facts | {
        "FIM": f"{fim.order}: {' '.join(bos + layout)}",
        "FIM end tokens": named(fim.end_ids),
        "FIM evidence": " ".join(fim.evidence),
    }
