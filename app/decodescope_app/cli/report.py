"""decodescope report"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

from decodescope.analysis.findings import findings
from decodescope.analysis.report import session_report as build_report
from decodescope.analysis.requests.slo import check_slo
from decodescope.analysis.summary import summarise
from decodescope.analysis.timing.stages import STAGE_LABELS
from decodescope.analysis.tokens.distortion import by_place
from decodescope.formatting import (
    counted,
    excerpt,
    format_duration,
    format_percent,
    show_spaces,
    visible,
)
from decodescope.presentation.costs import describe_costs
from decodescope.presentation.grammar import PLACE_COLUMNS, format_place, overrides
from decodescope.presentation.notes import notes
from decodescope.presentation.setup import describe_setup
from decodescope.presentation.speculation import describe_speculation
from decodescope.presentation.summary import METRICS, format_summary
from decodescope.presentation.workload import LATENCIES, describe_workload
from decodescope.results.kinds import read_saved
from decodescope.session.records import TIMED_STAGES
from decodescope.session.session import Session
from decodescope.spec.run_spec import SLO
from decodescope.studies.experiment.result import ExperimentResult
from decodescope.studies.grammar_bench.result import GrammarBenchResult
from decodescope_app.cli import options
from decodescope_app.cli.compare import print_contrast
from decodescope_app.cli.grammar import print_comparison
from decodescope_app.cli.terminal import AsJson, out, print_facts, print_table, say
from decodescope_app.cli.verify import print_verification

_SHOWN_OUTPUTS = 3
_SHOWN_PLACES = 8


def report(
    session: Annotated[Path, Argument(metavar="SESSION.h5")],
    limits: options.LimitPreset = None,
    ttft_limit: options.LimitMs = None,
    tpot_limit: options.LimitMs = None,
    as_json: AsJson = False,
) -> None:
    """Print a session's output, figures and findings, or a saved result."""
    if isinstance(saved := read_saved(session), Session):
        chosen = options.chosen_limits(saved.info.spec.limits, limits, ttft_limit, tpot_limit)
        print_report(saved, as_json, chosen)
        if limits or ttft_limit or tpot_limit:
            exit_unless_within(saved, chosen)
    elif isinstance(saved, ExperimentResult):
        print_contrast(saved, as_json)
    elif isinstance(saved, GrammarBenchResult):
        print_comparison(saved, as_json)
    else:
        print_verification(saved, as_json)


def exit_unless_within(session: Session, limits: SLO) -> None:
    if (judgement := check_slo(session, limits)) and judgement.verdict != "pass":
        say(f"The verdict on the limits is: {judgement.verdict}.")
        raise Exit(1)


def print_report(session: Session, as_json: bool, limits: SLO) -> None:
    data = build_report(session, limits)
    if as_json:
        print(json.dumps(data, allow_nan=False))
        return
    print_facts({"Status": data["status"]} | describe_setup(session.info))
    for index, request in enumerate(data["requests"][:_SHOWN_OUTPUTS]):
        _print_output(f"Output {index}" if len(data["requests"]) > 1 else "Output", request)
    if (more := len(data["requests"]) - _SHOWN_OUTPUTS) > 0:
        out.print(f"\n--json and the CSV table of requests have {counted(more, 'more output')}.")
    out.print()
    figures = {METRICS[name].label: it for name, it in format_summary(summarise(session)).items()}
    print_facts(figures | describe_costs(session))
    out.print()
    stages = data["stages"] | {"total": data["step"]}
    _print_stages(
        f"{data['decode_steps']:,} decode steps",
        ["mean", "p50", "p99", "max", "share", "in prefill"],
        {
            name: [
                *(format_duration(stage[f"{it}_ms"]) for it in ("mean", "p50", "p99", "max")),
                format_percent(stage["share"]) if "share" in stage else "",
                format_duration(data["prefill"][f"{name}_ms"]),
            ]
            for name, stage in stages.items()
        },
    )
    out.print()
    _print_stages(
        "Mean, by clock",
        ["host wall", "thread CPU", "device"],
        {
            name: [
                format_duration(stage[f"{clock}_mean_ms"]) for clock in ("wall", "cpu", "device")
            ]
            for name, stage in stages.items()
            if name in TIMED_STAGES
        },
    )
    if len(session.requests) > 1 or data["limits"]:
        _print_workload(session, limits, data["latency"])
    if drafts := data["speculation"]:
        out.print()
        by_position = ", ".join(map(format_percent, drafts["per_position"]))
        print_facts({"By position": by_position or "no drafts"} | describe_speculation(session))
    if session.info.spec.grammar:
        _print_grammar(session)
    for note in notes(session):
        out.print(f"\n{visible(note)}", soft_wrap=True)
    out.print("\nFindings" if findings(session) else "\nNo findings.", style="bold")
    for rank, finding in enumerate(findings(session), 1):
        tokens = ", ".join(map(str, finding.tokens[:5]))
        noun = "Token" if len(finding.tokens) == 1 else "Tokens"
        where = f" ({noun} {tokens}{', …' * (len(finding.tokens) > 5)})" if tokens else ""
        out.print(f"{rank}. {visible(finding.message)}{where}", style="yellow", soft_wrap=True)


def _print_output(title: str, request: dict[str, Any]) -> None:
    facts = [f"after a prompt of {len(request['prompt_ids']):,} tokens"]
    if request["finish_reason"]:
        facts.append(f"ended by {request['finish_reason']}")
    if request["valid"]:
        facts.append("passes jsonschema")
    out.print(f"\n{title} ({', '.join(facts)})", style="bold")
    out.print(visible(request["text"], keep="\n\t"), soft_wrap=True)


def _print_workload(session: Session, limits: SLO, latency: dict[str, Any]) -> None:
    columns = ("mean", "p50", "p90", "p99", "max")
    rows = ((label, latency[name.removesuffix("_ms")]) for name, (label, _) in LATENCIES.items())
    out.print()
    print_table(
        [f"{len(session.requests):,} requests", *columns, "count"],
        (
            [label, *(format_duration(row[f"{it}_ms"]) for it in columns), f"{row['count']:,}"]
            for label, row in rows
            if row["count"]
        ),
    )
    out.print()
    print_facts(describe_workload(session, limits))
    if short := latency["short_outputs"]:
        out.print("\nRequests with no TPOT, and their prompts", style="bold")
        for each in short[:_SHOWN_PLACES]:
            prompt = excerpt(each["prompt"], 400)
            out.print(f"{each['request']}: {show_spaces(prompt)}", soft_wrap=True)
        if (more := len(short) - _SHOWN_PLACES) > 0:
            out.print(f"{more:,} more are in --json, and in the CSV table of requests.")


def _print_stages(title: str, headings: list[str], rows: dict[str, list[str]]) -> None:
    print_table(
        [title, *headings], ([STAGE_LABELS.get(it, "Whole step"), *rows[it]] for it in rows)
    )


def _print_grammar(session: Session) -> None:
    out.print()
    print_table(list(PLACE_COLUMNS), map(format_place, by_place(session)[:_SHOWN_PLACES]))
    if bent := overrides(session, _SHOWN_PLACES):
        out.print()
        print_table(["Most overridden", "got", "wanted", "bits"], bent.values())
