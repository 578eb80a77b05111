"""What is compared of each session, and how two differ apart from their times."""

import hashlib
import json
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from decodescope.analysis.requests.latency import (
    ended_well,
    finish_reasons,
    output_lengths,
    streamed_lengths,
)
from decodescope.analysis.speculation.acceptance import acceptance
from decodescope.analysis.statistics import Times
from decodescope.analysis.timing.stages import decode_steps, stage_names, stage_times
from decodescope.errors import DecodescopeError
from decodescope.formatting import common_prefix_length, excerpt, format_token, listed, show_spaces
from decodescope.presentation.setup import describe_setup, model_name
from decodescope.session.session import Session, cached
from decodescope.spec.settings import PROMPT_FIELDS, with_values
from decodescope.studies.experiment.metrics import removed_parts
from decodescope.studies.experiment.result import Divergence, LengthShift, Side

_NOT_THE_SETUPS = ("probe", "stalled", "unaccounted")
_NOT_SETTINGS = {"threads", "ignored", "left_to_stack", "as_written"}
_POINTS, _QUANTILES = 1000, 200


def check_has_decode_steps(session: Session, name: str) -> None:
    """Unless its requests failed, which the comparison is then to say."""
    has_failures = (finish_reasons(session) == "error").any()
    if session.steps["prefill"][session.tokens["step"]].all() and not has_failures:
        raise DecodescopeError(f"{name} has no decode steps to compare. It needs a second token.")


def token_times(session: Session, as_a_client: bool) -> dict[str, Times]:
    """Each stage's time for each decoded token: its step's, over the tokens that a request got."""
    steps = decode_steps(session)
    counts = np.bincount(session.tokens["step"], minlength=len(session.steps))
    counts = counts[session.steps["prefill"] == 0]
    if not counts.any():
        return {}
    stages = [stage for stage in stage_names(session) if stage not in _NOT_THE_SETUPS]
    if "grammar_mask" in stages:
        stages.append("grammar")
    removed = sum(np.fmax(steps[f"{part}_ms"], 0) for part in removed_parts(as_a_client))
    times = {"total": steps["total_ms"] - removed}
    times |= {stage: stage_times(steps, stage) for stage in stages}
    share = steps["batch"] / np.maximum(counts, 1)
    if not session.info.observed.engine_steps:
        # A chunk that the server did not count holds the run's mean number of tokens.
        started = len(session.tables["starts"])
        share *= counts.sum() / max(1, streamed_lengths(session).sum() - started)
    return {stage: (step_times * share).repeat(counts) for stage, step_times in times.items()}


def describe_side(name: str, session: Session, as_a_client: bool) -> Side:
    times, drafts = token_times(session, as_a_client), acceptance(session)
    count = len(times.get("total", ()))
    starts = np.unique(np.linspace(0, count, _POINTS, endpoint=False).astype(int))
    shares = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    return Side(
        name=name,
        setup=describe_setup(session),
        series={
            stage: np.maximum.reduceat(values, starts).tolist() for stage, values in times.items()
        },
        quantiles={
            stage: np.sort(values)[(shares * count).astype(int)].tolist()
            for stage, values in times.items()
        },
        tokens=count,
        acceptance_length=drafts.acceptance_length if drafts else None,
    )


def differences(base: Session, other: Session) -> dict[str, tuple[str, str]]:
    first, second = _settings(base), _settings(other)
    # One side may have its prompts as token ids, and the other only as text.
    if same_prompts(base, other):
        second["prompts"] = first["prompts"]
    return {
        name: (first.get(name, "none"), second.get(name, "none"))
        for name in first | second
        if first.get(name) != second.get(name)
    }


def _settings(session: Session) -> dict[str, str]:
    info = session.info
    ran = info.model.model_dump(include={"revision", "parameters", "device", "dtype"})
    facts = info.spec.model_dump(exclude=PROMPT_FIELDS | _NOT_SETTINGS) | ran
    if info.server and not info.model.recommended:
        left = (key.removeprefix("sampling.") for key in info.spec.left_to_stack)
        facts["sampling"] |= dict.fromkeys(left, "the server's")
    pasted = listed([field.path for field in info.spec.as_written])
    if info.server:
        facts["fields"] = f"as pasted ({pasted})" if pasted else "those that the server reads"
    facts |= {"runtime": info.runtime, "versions": info.versions}
    facts["model"] = (
        model_name(info) if info.server else _public(info.spec.model, info.model.revision)
    )
    # The CPU's name tells that too, and earlier sessions lack it.
    facts["hardware"] = info.hardware and info.hardware.model_dump(exclude={"cpu_has_bfloat16"})
    facts["server"] = info.server and info.server.model_dump(
        include={"kind", "url", "version", "slots", "speculates"}
    )
    sent = (
        session.tables["prompts"].tobytes()
        if info.observed.token_ids
        else _prompts_as_given(session)
    )
    facts["prompts"] = f"{len(session.requests):,} ({_digest(sent)})"
    own = [
        {key: value for key, value in settings.items() if key not in PROMPT_FIELDS}
        for settings in session.own_settings
    ]
    if any(own):
        facts["own settings"] = _digest(json.dumps(own, sort_keys=True).encode())
    facts["sampling"]["sampler"] = _public(info.spec.sampling.sampler)
    if grammar := facts["grammar"]:
        text = f"{len(grammar['text']):,} characters ({_digest(grammar['text'].encode())})"
        grammar |= {
            "engine": info.grammar_engine,
            "text": text,
            "after": grammar["after"] or None,
            "per_prompt": None,
            "stack": None,
            "other_stacks": None,
        }
    if info.draft and (drafting := info.spec.speculation):
        untimed = {"baseline", "ignored", "num_nextn_predict_layers", "trust_remote_code"}
        facts["speculation"] = drafting.model_dump(exclude_defaults=True, exclude=untimed) | {
            "draft": _public(drafting.draft, info.draft.revision),
            "max_draft_len": info.draft.length,
        }
    flat: dict[str, Any] = {}
    for name, value in facts.items():
        flat |= (
            {f"{name}.{k}": inner for k, inner in value.items()}
            if isinstance(value, dict)
            else {name: value}
        )
    return {
        name: excerpt(value if isinstance(value, str) else json.dumps(value), 80)
        for name, value in flat.items()
        if value is not None
    }


def _public(source: str, revision: str | None = None) -> str:
    """A path is private, and its last name alone does not tell `a/final` from `b/final`."""
    name = PureWindowsPath(source).name
    return source if revision or name == source else f"{name} ({_digest(source.encode())})"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:6]


def same_prompts(base: Session, other: Session) -> bool:
    if len(base.requests) != len(other.requests):
        return False
    # A later turn's tokens hold the answers before it, which may differ.
    has_turns = (base.requests["parent"] >= 0).any()
    if has_turns or not (base.info.observed.token_ids and other.info.observed.token_ids):
        return _prompts_as_given(base) == _prompts_as_given(other)
    return np.array_equal(base.tables["prompts"], other.tables["prompts"]) and np.array_equal(
        base.requests["prompt_length"], other.requests["prompt_length"]
    )


def same_vocabulary(base: Session, other: Session) -> bool:
    names = ("vocabulary", "vocabulary_bytes")
    return all(base.tables[name].tobytes() == other.tables[name].tobytes() for name in names)


def first_divergence(base: Session, other: Session) -> Divergence | None:
    """Tokens are compared by their bytes, so that two tokenizers can be."""
    base_ended, other_ended = ended_well(base), ended_well(other)
    differing = {}
    has_same_vocabulary = same_vocabulary(base, other)
    for request in range(min(len(base.requests), len(other.requests))):
        if has_same_vocabulary and np.array_equal(
            base.output_ids(request), other.output_ids(request)
        ):
            continue
        first, second = _pieces(base, request), _pieces(other, request)
        # An output that was cut short is compared only as far as it got.
        if not other_ended[request]:
            first = first[: len(second)]
        if not base_ended[request]:
            second = second[: len(first)]
        # A server may cut the same text into other chunks.
        is_chunked = not (base.info.observed.token_ids and other.info.observed.token_ids)
        if b"".join(first) != b"".join(second) if is_chunked else first != second:
            differing[request] = first, second
    if not differing:
        return None
    request, (first, second) = next(iter(differing.items()))
    token = common_prefix_length(first, second)
    return Divergence(
        request=request,
        token=token,
        after=show_spaces(b"".join(first[:token]).decode(errors="replace")[-40:]),
        base_text=_first_text(first[token:]),
        text=_first_text(second[token:]),
        requests_differing=len(differing),
    )


def _first_text(pieces: list[bytes]) -> str | None:
    """Of the tokens that a server sent in one chunk, only the last has a text."""
    return next(map(format_token, filter(None, pieces)), None)


def _pieces(session: Session, request: int) -> list[bytes]:
    return session.pieces(session.output_ids(request))


def describe_unfinished(name: str, session: Session) -> list[str]:
    if not (count := np.count_nonzero(finish_reasons(session) == "")):
        return []
    return [
        f"In {name}, {count:,} of {len(session.requests):,} requests did not end. "
        "They are compared as far as they got, and left out of the lengths."
    ]


def length_shift(base: Session, other: Session) -> LengthShift | None:
    paired, ended = same_prompts(base, other), [ended_well(base), ended_well(other)]
    if paired:
        ended = [ended[0] & ended[1]] * 2
    first, second = output_lengths(base)[ended[0]], output_lengths(other)[ended[1]]
    if not len(first) or not len(second):
        return None
    changes = np.abs(second - first) if paired else None
    return LengthShift(
        base_mean=first.mean(),
        mean=second.mean(),
        changed=None if changes is None else int(np.count_nonzero(changes)),
        mean_absolute_change=None if changes is None else changes.mean(),
    )


@cached
def _prompts_as_given(session: Session) -> bytes:
    spec = session.whole_spec()
    # Two recordings of the same application differ in these.
    untimed = {"recorded": None, "timestamp_ms": None}
    bare = [
        prompt.model_copy(update={"settings": {}} | (untimed if prompt.recorded else {}))
        for prompt in spec.prompts
    ]
    return (
        with_values(spec, {"prompts": tuple(bare)})
        .model_dump_json(include=PROMPT_FIELDS - {"turns"})
        .encode()
    )
