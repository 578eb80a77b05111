"""decodescope report"""

import json
from pathlib import Path
from typing import Annotated

from rich import box
from rich.table import Table
from typer import Argument, Option

from decodescope.analysis.findings import remarks
from decodescope.analysis.report import report as build_report
from decodescope.analysis.setup import describe_setup
from decodescope.analysis.stages import STAGE_LABELS
from decodescope.analysis.summary import METRICS, spell_summary, summarise
from decodescope.session.memory import Session
from decodescope.session.reader import read_session
from decodescope.text import duration, percent, visible
from decodescope_app.cli.terminal import out, print_facts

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
    for request in data["requests"]:
        facts = [f"after a prompt of {len(request['prompt_ids']):,} tokens"]
        if request["finish_reason"]:
            facts.append(f"ended by {request['finish_reason']}")
        if request["valid"]:
            facts.append("passes jsonschema")
        out.print(f"\nOutput ({', '.join(facts)})", style="bold")
        out.print(visible(request["text"], keep="\n\t"), soft_wrap=True)
    out.print()
    figures = {METRICS[name].label: it for name, it in spell_summary(summarise(session)).items()}
    if session.info.spec.grammar:
        figures["Grammar compile"] = duration(data["requests"][0]["compile_ms"])
    print_facts(figures)

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(f"{data['decode_steps']:,} decode steps", overflow="fold")
    for heading in ("mean", "p50", "p99", "max", "share", "in prefill"):
        table.add_column(heading, justify="right", overflow="fold")
    for name, stage in (data["stages"] | {"total": data["step"]}).items():
        table.add_row(
            STAGE_LABELS.get(name, "Whole step"),
            *(duration(stage[f"{statistic}_ms"]) for statistic in ("mean", "p50", "p99", "max")),
            percent(stage["share"]) if "share" in stage else "",
            duration(data["prefill"][f"{name}_ms"]),
        )
    out.print()
    out.print(table)
    for remark in remarks(session):
        out.print(f"\n{visible(remark)}", style="yellow", soft_wrap=True)
