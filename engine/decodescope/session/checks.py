"""Whether a session's tables fit together. A digest shows only that they are what was written."""

import numpy as np

from decodescope.sampling.params import MAX_DRAFT_LENGTH
from decodescope.session.records import GrammarCheck, Origin, Table
from decodescope.session.session import MAX_HELD_TEXT_BYTES, Session

MAX_SERVER_DRAFTS = MAX_ENGINES = 4096
# Of a token, or of a chunk of a stream.
MAX_PIECE_BYTES = 2**20


def check_session(session: Session) -> None:
    """Raises ValueError. Analysis sizes its arrays by these numbers, and indexes with them."""
    tables, wide, draft = session.tables, session.wide, session.info.draft
    requests, steps, tokens, ids, texts = (
        len(tables[table]) for table in ("requests", "steps", "tokens", "vocabulary", "texts")
    )
    observed = session.info.observed
    # Where the drafting is not seen, its length may not be known beforehand.
    length = 0 if observed.decisions else MAX_SERVER_DRAFTS
    if draft:
        length = draft.length
    # Each column's least value, and the first that is too large.
    bounds = {
        "tokens": {
            "request": (0, requests),
            "step": (0, steps),
            "id": (0, ids),
            "check": (0, len(GrammarCheck)),
            "origin": (0, len(Origin) if draft or not observed.decisions else 1),
        },
        "steps": {"batch": (1, requests + 1)},
        "starts": {"request": (0, requests), "step": (0, steps)},
        "results": {"request": (0, requests), "step": (-1, steps)},
        "rounds": {
            "request": (0, requests),
            "step": (0, steps),
            "drafted": (0, length + 1),
            "accepted": (0, length + 1),
        },
        "suppressions": {"request": (0, requests)},
        "memory": {"step": (0, steps)},
        "requests": {
            "prompt_start": (0, len(tables["prompts"]) + 1),
            "prompt_length": (0 if observed.token_ids else -1, 2**31),
            **dict.fromkeys(("name", "prompt", "settings"), (0, texts + 1)),
        },
        "later_prompts": {
            "request": (0, requests),
            "prompt_start": (0, len(tables["prompts"]) + 1),
            "prompt_length": (0, 2**31),
        },
        "texts": {"start": (0, len(wide["text_bytes"])), "length": (1, 2**31)},
        "prompts": {"id": (0, ids)},
        "drafts": {"id": (0, ids)},
        "probes": {"wanted_id": (-1, ids)},
        "revised_probes": {"wanted_id": (-1, ids)},
        "revisions": {
            "token": (0, len(tables["probes"]) if observed.whole_distributions else tokens)
        },
        "sends": {"request": (0, requests), "body": (0, texts + 1)},
        "responses": {"request": (0, requests), "step": (-1, steps)}
        | dict.fromkeys(("calls", "reply"), (0, texts + 1)),
        "renderings": {"request": (0, requests)} | dict.fromkeys(("text", "ids"), (0, texts + 1)),
        "schedules": {"step": (0, steps), "engine": (0, MAX_ENGINES)},
        "prefills": {"request": (0, requests), "step": (0, steps)},
        "preemptions": {"request": (0, requests), "step": (0, steps)},
        "server_steps": {"step": (0, steps)},
        "known_masks": {"token": (0, tokens)},
        "sampler_stages": {"token": (0, tokens)},
        "kept": {"token": (0, tokens)},
    }
    for table, columns in bounds.items():
        for name, (least, end) in columns.items():
            if not _within(np.ascontiguousarray(tables[table][name]), least, end):
                raise ValueError(f"{table}.{name} points outside the session")
    pieces = np.diff(tables["vocabulary"]["end"], prepend=0)
    checks = session.info.checks
    agreements = {
        "requests": not session.info.spec.prompts
        and bool((tables["requests"]["parent"] < np.arange(requests)).all()),
        "texts": _are_of_a_sane_size(session),
        "prompts": not observed.token_ids
        or session.requests["prompt_length"].sum(dtype=int) <= len(tables["prompts"]),
        "checks": all(0 <= request < requests for check in checks for request in check.requests),
        "vocabulary": _within(pieces, 0, MAX_PIECE_BYTES + 1)
        and pieces.sum() == len(tables["vocabulary_bytes"]),
        "tokens": bool((np.diff(session.tokens["step"]) >= 0).all()),
        "schedules": len(tables["schedules"]) in (0, steps),
        "probes": len(tables["probes"]) == len(wide["distributions"]) in (0, tokens),
        "revisions": len(tables["revisions"])
        == len(tables["revised_probes"])
        == len(wide["revised_distributions"]),
        "logits": len(wide["logits"]) == len(tables["kept"]) * ids,
        "drafts": (not draft or 0 <= length <= MAX_DRAFT_LENGTH)
        and (not observed.decisions or tables["rounds"]["drafted"].sum() == len(tables["drafts"])),
    }
    if wrong := [name for name, agrees in agreements.items() if not agrees]:
        raise ValueError(f"its {wrong[0]} do not agree with the rest of it")


def _are_of_a_sane_size(session: Session) -> bool:
    """Any number of requests can share a text, so a small file could ask for all the memory."""
    sizes, requests = session.text_sizes, session.requests
    held = (requests["name"], np.unique(requests["settings"]), session.tables["responses"]["calls"])
    return sum(int(sizes[texts].sum()) for texts in held) <= MAX_HELD_TEXT_BYTES


def _within(values: Table, least: int, end: int) -> bool:
    return not len(values) or bool(least <= values.min() and values.max() < end)
