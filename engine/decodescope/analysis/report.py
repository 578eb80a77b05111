"""A session's whole report, as plain data for JSON."""

import math
from typing import Any

import numpy as np

from decodescope.analysis.breakdown.breakdown import breakdown, totals
from decodescope.analysis.findings import findings
from decodescope.analysis.requests.latency import latency_columns, throughput
from decodescope.analysis.requests.outputs import flags, request_reports, suppressed
from decodescope.analysis.requests.responses import response_latencies, summarise_server
from decodescope.analysis.requests.slo import audits, check_slo
from decodescope.analysis.speculation.acceptance import acceptance, by_request
from decodescope.analysis.speculation.payoff import payoff
from decodescope.analysis.statistics import percentiles, spread
from decodescope.analysis.summary import summarise
from decodescope.analysis.timing.machine import mark_counts, peak_memory
from decodescope.analysis.timing.sampler_stages import sampler_stage_times
from decodescope.analysis.timing.stages import (
    clock_means,
    decode_steps,
    grammar_cost,
    prefill_steps,
    share,
    stage_names,
    stage_times,
)
from decodescope.analysis.tokens.distortion import by_place, distortion_totals, known_masks
from decodescope.analysis.tokens.rule_costs import by_rule, proved_rewrites
from decodescope.analysis.tokens.stack_costs import stack_costs
from decodescope.analysis.tokens.strategy import strategy_report
from decodescope.session.records import STEP_TIMES
from decodescope.session.session import Session
from decodescope.spec.groups.slo import SLO


def session_report(
    session: Session, limits: SLO | None = None, most: int | None = None
) -> dict[str, Any]:
    """`limits` stand in for the run's own. It lists `most` requests and places, or all."""
    requests = request_reports(session, range(len(session.requests))[:most])
    steps, prefill, names = decode_steps(session), prefill_steps(session), stage_names(session)
    steps.gather([column for column in STEP_TIMES if column.startswith(tuple(names))])
    return {
        "status": session.outcome.status,
        "message": session.outcome.message or None,
        "summary": summarise(session)._asdict(),
        "breakdown": {cause: total._asdict() for cause, total in totals(session).items()},
        "requests": [
            vars(request) | {"breakdown": parts}
            for request, parts in zip(requests, _breakdowns(session, len(requests)), strict=True)
        ],
        "latency": _latency(session),
        "throughput": throughput(session)._asdict(),
        "limits": _limits(session, limits or session.info.spec.limits),
        "audits": {
            name: {"passed": not failed, "failed": failed}
            for name, failed in audits(session).items()
        },
        "suppressed_eos": (taken := suppressed(session)) and taken._asdict(),
        "decode_steps": len(steps),
        "step": spread(stage_times(steps, "total"))._asdict(),
        "stages": {
            name: spread(stage_times(steps, name))._asdict()
            | {"share": share(steps, name)}
            | clock_means(steps, name)
            for name in names
        },
        "sampler_stages": {
            name: times._asdict() for name, times in sampler_stage_times(session).items()
        },
        "prefill": {
            f"{name}_ms": spread(stage_times(prefill, name)).mean_ms for name in [*names, "total"]
        },
        "grammar": _grammar(session, most) if session.info.spec.grammar else None,
        "marked_steps": mark_counts(session),
        "memory": peak_memory(session)._asdict(),
        "speculation": _speculation(session),
        "server": (served := summarise_server(session)) and served._asdict(),
        "findings": [
            finding._asdict() | {"title": finding.title, "message": finding.message}
            for finding in findings(session)
        ],
        "run": _run(session, with_prompts=most is None),
    }


def _breakdowns(session: Session, count: int) -> list[dict[str, float] | None]:
    parts = breakdown(session).parts
    rows = np.column_stack(list(parts.values()))[:count].tolist()
    return [None if math.isnan(row[0]) else dict(zip(parts, row, strict=True)) for row in rows]


def _run(session: Session, with_prompts: bool) -> dict[str, Any]:
    is_a_set = session.fits_in_memory and not session.info.recorded_at
    spec = session.whole_spec() if with_prompts and is_a_set else session.info.spec
    return session.info.model_copy(update={"spec": spec}).model_dump(mode="json")


def _latency(session: Session) -> dict[str, Any]:
    left_out = np.flatnonzero(flags(session)["no_tpot"]).tolist()
    return {
        name.removesuffix("_ms"): spread(times)._asdict() | {"count": int(np.isfinite(times).sum())}
        for name, times in (latency_columns(session) | response_latencies(session)).items()
    } | {
        "tpot_left_out": len(left_out),
        "short_outputs": [
            {"request": request, "prompt": session.prompt_text(request)} for request in left_out
        ],
    }


def _limits(session: Session, limits: SLO) -> dict[str, Any] | None:
    if not (result := check_slo(session, limits)):
        return None
    checks = {name.removesuffix("_ms"): check._asdict() for name, check in result.checks.items()}
    return {"verdict": result.verdict, "goodput": result.goodput} | checks


def _speculation(session: Session) -> dict[str, Any] | None:
    if not (drafts := acceptance(session)):
        return None
    return drafts._asdict() | {
        "per_request": {name: percentiles(values) for name, values in by_request(session).items()},
        "payoff": (paid := payoff(session)) and paid._asdict(),
    }


def _grammar(session: Session, most: int | None) -> dict[str, Any]:
    parts = {
        **grammar_cost(session),
        "strategy": strategy_report(session),
        "distortion": distortion_totals(session),
        "known_masks": known_masks(session),
    }
    places = [place._asdict() for place in by_place(session, most=most)]
    return {name: part and part._asdict() for name, part in parts.items()} | {
        "places": places,
        "rules": [rule._asdict() | {"tokens": len(rule.tokens)} for rule in by_rule(session)],
        "rewrites": [rewrite._asdict() for rewrite in proved_rewrites(session)],
        "stacks": [cost._asdict() for cost in stack_costs(session)],
    }
