"""A session's whole report, as plain data for JSON."""

from dataclasses import asdict
from typing import Any

from decodescope.analysis.costs import grammar_cost
from decodescope.analysis.distortion import by_place, totals
from decodescope.analysis.findings import findings
from decodescope.analysis.machine import mark_counts, peak_memory
from decodescope.analysis.requests import request_reports
from decodescope.analysis.stages import (
    clock_means,
    decode_steps,
    prefill_steps,
    share,
    spread,
    stage_names,
    stage_times,
)
from decodescope.analysis.strategy import strategy_report
from decodescope.analysis.summary import summarise
from decodescope.session.memory import Session


def report(session: Session) -> dict[str, Any]:
    steps, prefill, names = decode_steps(session), prefill_steps(session), stage_names(session)
    return {
        "status": session.outcome.status,
        "message": session.outcome.message or None,
        "summary": summarise(session)._asdict(),
        "requests": [asdict(request) for request in request_reports(session)],
        "decode_steps": len(steps),
        "step": spread(stage_times(steps, "total"))._asdict(),
        "stages": {
            name: spread(stage_times(steps, name))._asdict()
            | {"share": share(steps, name)}
            | clock_means(steps, name)
            for name in names
        },
        "prefill": {
            f"{name}_ms": spread(stage_times(prefill, name)).mean_ms for name in [*names, "total"]
        },
        "grammar": _grammar(session) if session.info.spec.grammar else None,
        "marked_steps": mark_counts(session.steps),
        "memory": peak_memory(session)._asdict(),
        "speculation": None,
        "findings": [finding._asdict() for finding in findings(session)],
        "run": session.info.model_dump(mode="json"),
    }


def _grammar(session: Session) -> dict[str, Any]:
    parts = {
        **grammar_cost(session),
        "strategy": strategy_report(session),
        "distortion": totals(session),
    }
    places = [place._asdict() for place in by_place(session)]
    return {name: part and part._asdict() for name, part in parts.items()} | {"places": places}
