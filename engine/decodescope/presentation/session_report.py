"""A session's report, as the terminal prints it."""

from collections.abc import Iterator
from typing import Any

from decodescope.analysis.findings import findings
from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.report import session_report
from decodescope.analysis.requests.responses import reasoning_lengths
from decodescope.analysis.requests.turns import time_by_tool
from decodescope.analysis.tokens.distortion import PlaceStats
from decodescope.analysis.tokens.rule_costs import MAX_TOKENS, by_rule
from decodescope.formatting import (
    counted,
    excerpt,
    format_duration,
    format_percent,
    show_spaces,
)
from decodescope.grammar.formats import JSON_FORMATS
from decodescope.presentation.blocks import Block, FactList, Grid, Passage
from decodescope.presentation.breakdown import breakdown_blocks, heading_of, with_no_findings
from decodescope.presentation.costs import describe_conditions, describe_grammar_costs
from decodescope.presentation.grammar import (
    PLACE_COLUMNS,
    RULE_COLUMNS,
    format_place,
    format_rule,
    hidden_place_columns,
    overrides,
)
from decodescope.presentation.notes import notes
from decodescope.presentation.setup import describe_setup
from decodescope.presentation.speculation import describe_speculation
from decodescope.presentation.summary import METRICS, headline_figures
from decodescope.presentation.workload import LATENCIES, describe_workload
from decodescope.sampling.stages import STAGES
from decodescope.session.session import Session
from decodescope.session.stages import STAGE_LABELS, TIMED_STAGES
from decodescope.spec.groups.slo import SLO

_SHOWN_OUTPUTS = 3
_SHOWN_CHARACTERS = 100_000
_SHOWN_ROWS = 8
_SHOWN_TOKENS = 5


def session_blocks(
    session: Session, slo: SLO | None = None, shown: list[Finding] | None = None
) -> Iterator[Block]:
    """The findings and the headline figures come first. `slo` replaces the run's own limits.

    `shown` are the findings that were given before the further passes.
    """
    slo = slo or session.info.spec.limits
    data = session_report(session, slo, most=_SHOWN_ROWS)
    if shown is None:
        yield findings_block(findings(session), with_no_findings(session))
    else:
        yield _additions(session, shown)
    yield from breakdown_blocks(session)
    if remarks := notes(session):
        yield Passage(remarks, "Notes")
    figures = {METRICS[name].label: text for name, text in headline_figures(session).items()}
    yield Passage(title="Summary")
    yield FactList({"Status": data["status"]} | figures)
    yield from _texts(session, data)
    yield from _tables(session, slo, data)


def findings_block(found: list[Finding], if_none: str = "No findings.") -> Passage:
    ranked = [f"{rank}. {_with_tokens(finding)}" for rank, finding in enumerate(found, 1)]
    if any(finding.fixes_the_grammar for finding in found):
        ranked.append(
            "To apply every patch and check it, run `decodescope sweep SESSION.h5 --fix`."
        )
    if any(finding.can_optimise for finding in found):
        ranked.append(
            "To write the faster grammar, run `decodescope grammar FILE --session SESSION.h5 "
            "--optimize OUT`."
        )
    if first := next((one for one in found if one.flags or one.has_prompt_edit), None):
        where = "--launch 'YOUR SERVER COMMAND'" if first.flags else "--server URL"
        ranked.append(
            f"To prove a cure, run `decodescope sweep SESSION.h5 --try {first.kind} {where}`."
        )
    return Passage(ranked, "Findings" if ranked else if_none, is_warning=True)


def _additions(session: Session, shown: list[Finding]) -> Passage:
    """A finding that has changed is given again, under its number."""
    found, lines, count = list(findings(session)), [], len(shown)
    for rank, earlier in enumerate(shown, 1):
        alike = [finding for finding in found if finding.kind == earlier.kind]
        if not alike:
            lines.append(f"{rank}. This was ruled out: {earlier.evidence}")
            continue
        found.remove(now := earlier if earlier in alike else alike[0])
        if now.message != earlier.message:
            lines.append(f"{rank}. {_with_tokens(now)}")
    lines += [f"{rank}. {_with_tokens(finding)}" for rank, finding in enumerate(found, count + 1)]
    if_none = "No further findings." if shown else with_no_findings(session)
    return Passage(lines, "From the further passes" if lines else if_none, is_warning=True)


def _texts(session: Session, data: dict[str, Any]) -> Iterator[Block]:
    """The blocks that quote outputs and prompts. `data` is the session's `session_report`."""
    if not session.info.observed.text:
        return
    yield from _outputs(session, data["requests"])
    if short := data["latency"]["short_outputs"]:
        yield _short_outputs(short)


def _tables(session: Session, slo: SLO, data: dict[str, Any]) -> Iterator[Block]:
    """The figures that the findings rest on, and then the run's settings."""
    observed = session.info.observed
    if len(session.requests) > 1 or data["limits"] or not observed.engine_steps:
        yield Passage(title="Latency")
        yield from _workload(session, slo, data["latency"])
    if session.info.recorded_at and (pauses := time_by_tool(session)):
        yield Passage(title="The application's time between turns")
        rows = [
            [
                tools or "No tool",
                f"{count:,}",
                format_duration(total / count),
                format_duration(total),
            ]
            for tools, count, total in pauses[:_SHOWN_ROWS]
        ]
        yield Grid(["After a call of", "turns", "mean", "total"], rows)
    if observed.engine_steps:
        yield Passage(title="Time per step")
        yield from _stages(data)
    if session.info.spec.grammar:
        yield Passage(title="Grammar")
        yield FactList(describe_grammar_costs(session))
        if observed.stage_times or data["grammar"]["known_masks"]:
            yield from _grammar_tables(session, data["grammar"]["places"])
    if drafts := data["speculation"]:
        facts = describe_speculation(session)
        if drafts["per_position"]:
            facts["Accepted by position"] = ", ".join(map(format_percent, drafts["per_position"]))
        yield Passage(title="Speculative decoding")
        yield FactList(facts)
    yield Passage(title="About the run")
    yield FactList(describe_setup(session) | describe_conditions(session))


def _grammar_tables(session: Session, places: list[dict[str, Any]]) -> Iterator[Block]:
    hidden = hidden_place_columns(session)
    headings, *rows = (
        [cell for column, cell in enumerate(row) if column not in hidden]
        for row in (PLACE_COLUMNS, *(format_place(PlaceStats(**place)) for place in places))
    )
    # Without a JSON path, a location is named by the text that was generated there.
    grammars = session.grammars
    yield Grid(headings, rows, any(grammar.format not in JSON_FORMATS for grammar in grammars))
    if rules := by_rule(session)[:_SHOWN_ROWS]:
        headings = list(RULE_COLUMNS)
        if len(session.tokens) > MAX_TOKENS:
            headings[0] += f", in the first {MAX_TOKENS:,} tokens"
        yield Grid(headings, [format_rule(rule, session) for rule in rules])
    if overridden := overrides(session, _SHOWN_ROWS):
        headings = ["Top token blocked at", "Generated", "Model wanted", "Distortion (bits)"]
        yield Grid(headings, list(overridden.values()), quotes_outputs=True)


def _outputs(session: Session, requests: list[dict[str, Any]]) -> Iterator[Block]:
    for index, request in enumerate(requests[:_SHOWN_OUTPUTS]):
        facts = []
        if request["prompt_tokens"] is not None:
            facts.append(f"{request['prompt_tokens']:,} prompt tokens")
        if request["finish_reason"]:
            facts.append(f"finish reason: {request['finish_reason']}")
        if (word := request["server_finish_reason"]) not in (
            None,
            "stop",
            request["finish_reason"],
        ):
            facts.append(f"which the server calls {word}")
        if request["valid"]:
            grammar = session.spec_of(index).grammar
            is_schema = grammar and grammar.format == "json"
            facts.append("valid against the schema" if is_schema else "matches the grammar")
        if request["parent"] is not None:
            facts.insert(0, f"the turn after {request['parent']}")
        number = f" {session.label(index)}" if len(requests) > 1 else ""
        if request["reasoning"]:
            yield Passage([request["reasoning"]], f"Reasoning{number}", is_verbatim=True)
        title = f"Output{number} ({', '.join(facts) or 'unfinished'})"
        yield Passage([excerpt(request["text"], _SHOWN_CHARACTERS)], title, is_verbatim=True)
        if len(request["text"]) > _SHOWN_CHARACTERS:
            yield Passage(["Its middle is left out. --json and the CSV table of requests have it."])
    if (more := len(session.requests) - _SHOWN_OUTPUTS) > 0:
        yield Passage(
            [f"--json and the CSV table of requests have {counted(more, 'more output')}."]
        )


def _stages(data: dict[str, Any]) -> Iterator[Block]:
    stages = data["stages"] | {"total": data["step"]}
    labels = STAGE_LABELS | {"total": "Whole step"}
    statistics = ["mean", "p50", "p99", "max"]
    yield Grid(
        [f"{data['decode_steps']:,} decode steps", *statistics, "share", "in prefill"],
        [
            [
                labels[name],
                *(format_duration(stage[f"{statistic}_ms"]) for statistic in statistics),
                format_percent(stage["share"]) if "share" in stage else "",
                format_duration(data["prefill"][f"{name}_ms"]),
            ]
            for name, stage in stages.items()
        ],
    )
    if data["sampler_stages"]:
        yield Grid(
            ["Sampler stage (CPU time per token)", *statistics],
            [
                [
                    STAGES[name].label,
                    *(format_duration(times[f"{statistic}_ms"]) for statistic in statistics),
                ]
                for name, times in data["sampler_stages"].items()
            ],
        )
    by_clock = [
        [
            labels[name],
            *(format_duration(stage[f"{clock}_mean_ms"]) for clock in ("wall", "cpu", "device")),
        ]
        for name, stage in stages.items()
        if name in TIMED_STAGES
    ]
    if by_clock:
        yield Grid(["Mean by each clock", "wall clock", "CPU time", "GPU time"], by_clock)


def _workload(session: Session, slo: SLO, latency: dict[str, Any]) -> Iterator[Block]:
    statistics = ["mean", "p50", "p90", "p99", "max"]
    rows = {label: latency.get(name.removesuffix("_ms")) for name, (label, _) in LATENCIES.items()}
    if not any(reasoning_lengths(session)):
        del rows[LATENCIES["first_answer_ms"][0]]
    yield Grid(
        [counted(len(session.requests), "request"), *statistics, "count"],
        [
            [
                label,
                *(format_duration(row[f"{name}_ms"]) for name in statistics),
                f"{row['count']:,}",
            ]
            for label, row in rows.items()
            if row and row["count"]
        ],
    )
    yield FactList(describe_workload(session, slo))


def _short_outputs(short: list[dict[str, Any]]) -> Passage:
    lines = [
        f"{output['request']}: {show_spaces(excerpt(output['prompt'], 400))}"
        for output in short[:_SHOWN_ROWS]
    ]
    if (more := len(short) - _SHOWN_ROWS) > 0:
        lines.append(f"{more:,} more are in --json, and in the CSV table of requests.")
    return Passage(lines, "Requests with no TPOT, and their prompts")


def _with_tokens(finding: Finding) -> str:
    text = f"{heading_of(finding)}. {finding.message}"
    if not finding.tokens:
        return text
    listed = [str(token) for token in finding.tokens[:_SHOWN_TOKENS]]
    if len(finding.tokens) > _SHOWN_TOKENS:
        listed.append("…")
    return f"{text} (See {'token' if len(listed) == 1 else 'tokens'} {', '.join(listed)})"
