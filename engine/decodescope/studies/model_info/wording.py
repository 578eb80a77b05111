"""What a model's files say, in words."""

from collections.abc import Iterable

from decodescope.formatting import ABSENT
from decodescope.studies.model_info.result import FIM_LAYOUTS, ModelInfo

_LISTED = 24


def describe_model(found: ModelInfo) -> dict[str, str]:
    def named(ids: Iterable[int | None]) -> str:
        return (
            ", ".join(f"{found.token_texts[it]} ({it})" for it in ids if it is not None) or "none"
        )

    more = len(found.special_ids) - _LISTED
    facts = {
        "Architecture": found.architecture or ABSENT,
        "Context": f"{found.context_length:,} tokens" if found.context_length else ABSENT,
        "Vocabulary": f"{found.vocab_size:,} tokens",
        "BOS": named([found.bos_id]) + (", added to raw text" if found.adds_bos else ""),
        "End tokens": named(found.eos_ids),
        "Special tokens": named(found.special_ids[:_LISTED])
        + (f" and {more:,} more" if more > 0 else ""),
    }
    if not (fim := found.fim):
        return facts | {"FIM": str(found.no_fim)}
    markers = {"PRE": fim.prefix_id, "SUF": fim.suffix_id, "MID": fim.middle_id}
    layout = [named([markers[it]]) if it in markers else f"‹{it}›" for it in FIM_LAYOUTS[fim.order]]
    bos = [] if fim.bos_id is None else [named([fim.bos_id])]
    return facts | {
        "FIM": f"{fim.order}: {' '.join(bos + layout)}",
        "FIM ends at": named(fim.end_ids),
        "FIM evidence": " ".join(fim.evidence),
    }
