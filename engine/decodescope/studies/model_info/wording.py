"""What a model's files say, in words."""

from collections.abc import Iterable

from decodescope.formatting import ABSENT, excerpt
from decodescope.presentation.setup import format_recommended
from decodescope.studies.model_info.result import FIM_LAYOUTS, ModelInfo

_LISTED = 24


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
