"""Inside a server, a step is shared. These say whose grammar or sampler setting slowed it."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.requests.responses import response_column
from decodescope.analysis.statistics import Times
from decodescope.analysis.timing.stages import stage_times
from decodescope.formatting import counted, format_duration, format_percent, listed
from decodescope.session.session import Session
from decodescope.spec.declaration import Changes

_MIN_STEPS, _DEARER, _NAMED = 8, 1.5, 3
_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
# Each gives the sampler more work, unless it has these values.
_WITHOUT: dict[str, Changes] = {
    "top-p": {"sampling.top_p": 1.0},
    "top-k": {"sampling.top_k": 0},
    "min-p": {"sampling.min_p": 0.0},
    "a penalty": {f"sampling.{name}": off for name, off in _PENALTIES.items()},
    "a logit bias": {"sampling.logit_bias": ()},
    "a minimum length": {"min_tokens": 0},
    "a temperature": {"sampling.temperature": 0.0},
}


def with_whose_grammar(session: Session, finding: Finding) -> Finding:
    tokens = session.tokens
    by_request = np.bincount(
        tokens["request"], np.nan_to_num(tokens["mask_ms"]), len(session.requests)
    )
    if not by_request.any():
        return finding
    groups = list(session.grammars.values())
    # Such as a structural tag, which we cannot read.
    groups.append(sorted(set(np.flatnonzero(by_request).tolist()).difference(*groups)))
    requests = max(groups, key=lambda group: by_request[group].sum())
    is_theirs = np.isin(tokens["request"], requests)
    masks = [
        np.bincount(tokens["step"], np.nan_to_num(tokens["mask_ms"]) * among, len(session.steps))
        for among in (is_theirs, True)
    ]
    added = np.nan_to_num(stage_times(session.steps, "grammar")) * masks[0] / masks[1].clip(1e-9)
    evidence = (
        f"{finding.evidence} The grammar of {_name(session, requests)} took "
        f"{format_percent(by_request[requests].sum() / by_request.sum())} of the mask time."
        f"{_describe_the_bystanders(session, is_theirs, added)}"
    )
    return finding._replace(evidence=evidence, requests=requests)


def with_whose_sampler(session: Session, finding: Finding) -> Finding:
    """Only by steps that differ in whether any request had the setting, and not in their size."""
    users = {name: _users(session, _differs_from(off)) for name, off in _WITHOUT.items()}
    users["logprobs"] = response_column(session, "wants_logprobs") > 0
    users["a seed"] = ~session.requests["is_unseeded"].astype(bool)
    # On a GPU, one greedy request keeps the whole batch from the fastest sampler.
    users["greedy decoding"] = ~users["a temperature"]
    unused = [session.prompt(request).unused for request in range(len(session.requests))]
    for name in ("bad_words", "allowed_token_ids"):
        users[name] = np.array([name in names for names in unused], bool)
    found = {name: _with_and_without(session, own) for name, own in users.items()}
    dearer = {name: one for name, one in found.items() if one and one[0] >= _DEARER * one[1]}
    if not dearer:
        return finding
    # Any setting that such requests also have seems dear, but less so.
    worst = max(dearer, key=lambda name: dearer[name][0] - dearer[name][1])
    names = [name for name in dearer if (users[name] == users[worst]).all()]
    (with_it, without), requests = dearer[worst], np.flatnonzero(users[worst]).tolist()
    is_theirs = users[worst][session.tokens["request"]]
    added = np.where(_steps_with(session, users[worst]), with_it - without, 0.0)
    evidence = (
        f"{finding.evidence} It took {format_duration(with_it)} in steps that had a request with "
        f"{listed(names)}, and {format_duration(without)} in other steps of the same size. That "
        f"was {_name(session, requests)}.{_describe_the_bystanders(session, is_theirs, added)}"
    )
    advice = f"Send those requests without {' or '.join(names)}, if they can do without."
    return finding._replace(evidence=evidence, advice=advice, requests=requests)


def _differs_from(off: Changes) -> Callable[[Changes], bool]:
    return lambda own: any(own.get(key, value) != value for key, value in off.items())


def _users(session: Session, has_it: Callable[[Changes], bool]) -> NDArray[np.bool_]:
    return np.array(list(map(has_it, session.own_settings)), bool)


def _steps_with(session: Session, requests: NDArray[np.bool_]) -> NDArray[np.bool_]:
    tokens = session.tokens
    return np.bincount(tokens["step"][requests[tokens["request"]]], None, len(session.steps)) > 0


def _with_and_without(session: Session, users: NDArray[np.bool_]) -> tuple[float, float] | None:
    """The sampler's median time, averaged over the batch sizes that have enough steps of both."""
    steps, has_it = session.steps, _steps_with(session, users)
    times, batches = steps["sampling_ms"], np.where(steps["prefill"], 0, steps["batch"])
    medians, weights = [], []
    for size in np.unique(batches[has_it & (batches > 0)]):
        groups = [times[(batches == size) & (times > 0) & own] for own in (has_it, ~has_it)]
        if min(map(len, groups)) >= _MIN_STEPS:
            medians.append(list(map(np.median, groups)))
            weights.append(len(groups[0]))
    if not medians:
        return None
    with_it, without = np.average(medians, axis=0, weights=weights).tolist()
    return with_it, without


def _describe_the_bystanders(session: Session, is_theirs: NDArray[np.bool_], added: Times) -> str:
    others = session.tokens[["request", "step"]][~is_theirs]
    # A round of drafts gives several tokens, and waits once.
    waits = np.unique(others[added[others["step"]] > 0])
    if not len(waits):
        return ""
    count = counted(len(np.unique(waits["request"])), "other request")
    return f" {count} shared those steps, and lost {format_duration(added[waits['step']].sum())}."


def _name(session: Session, requests: list[int]) -> str:
    labels = [session.label(request) for request in requests[:_NAMED]]
    more = [f"{len(requests) - _NAMED:,} more"] * (len(requests) > _NAMED)
    return f"request{'s' * (len(requests) > 1)} {listed(labels + more)}"
