"""decodescope report"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from decodescope.analysis.costs import describe_costs
from decodescope.analysis.distortion import by_place
from decodescope.analysis.findings import remarks
from decodescope.analysis.grammar_text import PLACE_COLUMNS, overrides, spell_place
from decodescope.analysis.places import token_places
from decodescope.analysis.report import report as build_report
from decodescope.analysis.setup import describe_setup
from decodescope.analysis.stages import STAGE_LABELS
from decodescope.analysis.summary import METRICS, spell_summary, summarise
from decodescope.records import TIMED_STAGES
from decodescope.session.memory import Session
from decodescope.text import duration, percent, visible
from decodescope.verification.file import read_saved
from decodescope_app.cli.terminal import AsJson, out, print_facts, print_table
from decodescope_app.cli.verify import print_verification

_SHOWN_OUTPUTS = 3
_SHOWN_PLACES = 8


def report(
    session: Annotated[Path, Argument(metavar="SESSION.h5")], as_json: AsJson = False
) -> None:
    """Print a session's output, summary and stage times."""
    if isinstance(saved := read_saved(session), Session):
        print_report(saved, as_json)
    else:
        print_verification(saved, as_json)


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
    if session.info.spec.grammar:
        _print_grammar(session)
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
    print_table(
        [title, *headings], ([STAGE_LABELS.get(it, "Whole step"), *rows[it]] for it in rows)
    )


def _print_grammar(session: Session) -> None:
    out.print()
    print_table(list(PLACE_COLUMNS), map(spell_place, by_place(session)[:_SHOWN_PLACES]))
    if bent := overrides(session, _SHOWN_PLACES):
        out.print()
        places = token_places(session)
        rows = ([places[index], *cells] for index, cells in bent.items())
        print_table(["Most overridden", "got", "wanted", "bits"], rows)
