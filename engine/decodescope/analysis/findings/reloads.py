"""Finds the requests for which Ollama loaded a model that it had loaded before."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.requests.latency import latencies
from decodescope.analysis.requests.responses import responses
from decodescope.formatting import counted, excerpt, format_duration
from decodescope.protocols.protocol import Body
from decodescope.session.session import Session
from decodescope.stacks.flags import flag_value
from decodescope.stacks.request_fields import OLLAMAS_LOAD_OPTIONS, ollamas_load_options

_MOST_REQUESTS = 1000
# Ollama spends some time on finding even a model that is loaded. The plainer the cause, the
# shorter a load can be told from that.
_SURE_MS, _LIKELY_MS, _UNEXPLAINED_MS = 150, 300, 500
_LIKELY_SHARE, _TIMES_THE_LEAST = 0.25, 3
_DURATION = r"(\d{1,9}(?:\.\d+)?)(ms|s|m|h)"
_UNIT_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}


class Reload(NamedTuple):
    request: int
    cause: str = ""
    cure: str = ""
    flags: dict[str, str] | None = None


def reload_findings(session: Session) -> Iterator[Finding]:
    if not (reloads := list(_reloads(session))):
        return
    requests, example = (
        [one.request for one in reloads],
        max(reloads, key=lambda one: bool(one.cause)),
    )
    cost_ms = float(responses(session).server_load_ms[requests].sum())
    evidence = (
        f"Loading a model again took {format_duration(cost_ms)}, over "
        f"{counted(len(requests), 'request')} such as request {session.label(example.request)}. "
    )
    evidence = (evidence + example.cause).strip()
    yield Finding(
        "model_reloaded", evidence, example.cure, requests, cost_ms=cost_ms, flags=example.flags
    )


def _reloads(session: Session) -> Iterator[Reload]:
    loads, times = np.nan_to_num(responses(session).server_load_ms), latencies(session)
    unusual_ms = _TIMES_THE_LEAST * loads[loads > 0].min(initial=np.inf)
    # By model: when its first use had loaded it, and its latest request with that one's end.
    ended_ms: dict[str, float] = {}
    ready_ms: dict[str, float] = {}
    latest: dict[str, Body] = {}
    last_model = ""
    for request in np.flatnonzero(loads > 0)[:_MOST_REQUESTS].tolist():
        body = _settings_of(session, request)
        model, load_ms = str(body.get("model")), loads[request]
        if times.arrival_ms[request] >= ready_ms.setdefault(
            model, times.arrival_ms[request] + load_ms
        ):
            idle_ms = times.arrival_ms[request] - ended_ms[model]
            is_likely = load_ms >= max(_LIKELY_MS, _LIKELY_SHARE * times.total_ms[request])
            if (
                reload := _asked_for(request, latest[model], body, idle_ms)
            ) and load_ms >= _SURE_MS:
                yield reload
            elif model != last_model and (is_likely or load_ms >= max(_SURE_MS, unusual_ms)):
                cause = f"The request before it was for `{excerpt(last_model, 60)}`."
                cure = "Use one model, or if both fit in memory, raise `OLLAMA_MAX_LOADED_MODELS`."
                yield Reload(
                    request, cause, cure, flag_value("loaded_models", "ollama", len(ready_ms))
                )
            elif load_ms >= _UNEXPLAINED_MS and (is_likely or load_ms >= unusual_ms):
                yield Reload(request)
        latest[model], last_model = body, model
        ended_ms[model] = times.arrival_ms[request] + times.total_ms[request]


def _settings_of(session: Session, request: int) -> Body:
    if (key := ("load settings", request)) not in session.lasting:
        body = session.body_fields(request)
        others = {name: body.get(name) for name in ("model", "keep_alive")}
        session.lasting[key] = ollamas_load_options(body) | others
    return dict(session.lasting[key])


def _kept_ms(keep_alive: object) -> float:
    """Seconds, or a duration as Go writes it. The server's own default is not known."""
    if isinstance(keep_alive, int | float):
        return 1000 * keep_alive if keep_alive >= 0 else math.inf
    if not re.fullmatch(f"0|({_DURATION})+", text := str(keep_alive)):
        return math.inf
    return sum(float(count) * _UNIT_MS[unit] for count, unit in re.findall(_DURATION, text))


def _asked_for(request: int, before: Body, body: Body, idle_ms: float) -> Reload | None:
    if max(idle_ms, 0) >= _kept_ms(before["keep_alive"]):
        cause = (
            f"The model's last request had `keep_alive: {before['keep_alive']}`, and "
            f"{format_duration(max(idle_ms, 0))} had passed."
        )
        return Reload(request, cause, "Raise `keep_alive`, or leave it out.")
    for name in OLLAMAS_LOAD_OPTIONS:
        if before[name] != body[name]:
            now, was = (excerpt(str(one[name] or "not set"), 20) for one in (body, before))
            cause = f"Its `{name}` is {now}, and that of the model's last request was {was}."
            return Reload(request, cause, f"Send the same `{name}` in every request.")
    return None
