"""decodescope report"""

import json
from pathlib import Path
from typing import Annotated, Any

from rich import box
from rich.table import Table
from typer import Argument, Option

from decodescope.analysis.costs import describe_costs
from decodescope.analysis.findings import remarks
from decodescope.analysis.report import report as build_report
from decodescope.analysis.setup import describe_setup
from decodescope.analysis.stages import STAGE_LABELS
from decodescope.analysis.summary import METRICS, spell_summary, summarise
from decodescope.records import TIMED_STAGES
from decodescope.session.memory import Session
from decodescope.session.reader import read_session
from decodescope.text import duration, percent, visible
from decodescope_app.cli.terminal import out, print_facts

_SHOWN_OUTPUTS = 3

AsJson = Annotated[bool, Option("--json", help="Print one JSON object instead of tables.")]


def report(
    session: Annotated[Path, Argument(metavar="SESSION.h5")], as_json: AsJson = False
) -> None:
    """Print a session's output, summary and stage times."""
    print_report(read_session(session), as_json)


def print_report(session: Session, as_json: bool) -> None:
    data = build_report(session)
    if as_json:
        print(json.dumps(data, allow_nan=False))
        return
    print_facts({"Status": data["status"]} | describe_setup(session.info))
    for index, request in enumerate(data["requests"][:_SHOWN_OUTPUTS]):
        _print_output(f"Output {index}" if len(data["requests"]) > 1 else "Output", request)
    if (more := len(data["requests"]) - _SHOWN_OUTPUTS) > 0:
        out.print(f"\n{more:,} more outputs are in --json, and in the CSV table of requests.")
    out.print()
    figures = {METRICS[name].label: it for name, it in spell_summary(summarise(session)).items()}
    print_facts(figures | describe_costs(session))
    out.print()
    stages = data["stages"] | {"total": data["step"]}
    _print_stages(
        f"{data['decode_steps']:,} decode steps",
        ["mean", "p50", "p99", "max", "share", "in prefill"],
        {
            name: [
                *(duration(stage[f"{it}_ms"]) for it in ("mean", "p50", "p99", "max")),
                percent(stage["share"]) if "share" in stage else "",
                duration(data["prefill"][f"{name}_ms"]),
            ]
            for name, stage in stages.items()
        },
    )
    out.print()
    _print_stages(
        "Mean, by clock",
        ["host wall", "thread CPU", "device"],
        {
            name: [duration(stage[f"{clock}_mean_ms"]) for clock in ("wall", "cpu", "device")]
            for name, stage in stages.items()
            if name in TIMED_STAGES
        },
    )
    for remark in remarks(session):
        out.print(f"\n{visible(remark)}", style="yellow", soft_wrap=True)


def _print_output(title: str, request: dict[str, Any]) -> None:
    facts = [f"after a prompt of {len(request['prompt_ids']):,} tokens"]
    if request["finish_reason"]:
        facts.append(f"ended by {request['finish_reason']}")
    if request["valid"]:
        facts.append("passes jsonschema")
    out.print(f"\n{title} ({', '.join(facts)})", style="bold")
    out.print(visible(request["text"], keep="\n\t"), soft_wrap=True)


def _print_stages(title: str, headings: list[str], rows: dict[str, list[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(title, overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    for stage, cells in rows.items():
        table.add_row(STAGE_LABELS.get(stage, "Whole step"), *cells)
    out.print(table)
