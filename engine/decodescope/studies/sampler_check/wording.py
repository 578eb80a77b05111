"""A verification in words, the same in the terminal, the window and the report page."""

from collections import Counter
from pathlib import PureWindowsPath

from decodescope.formatting import ABSENT, format_number, format_percent
from decodescope.sampling.samplers import SamplingParams
from decodescope.studies.sampler_check.checks import CHECKS
from decodescope.studies.sampler_check.contract import (
    CheckResult,
    Deviation,
    RowResult,
    SamplerCheckResult,
    SolutionResult,
    WorkloadResult,
)

ROW_COLUMNS = {
    "Row": "A row of logits, and the sampler settings that it was tested with.",
    "Valid": "The number of tokens that a correct sampler can return.",
    "Outside": "The number of samples of any other token. It should be 0.",
    "TVD": (
        "Total variation distance: half the summed absolute difference between observed and "
        "expected frequencies."
    ),
    "TVD limit": "The TVD that a correct sampler stays under, on this row with this many samples.",
    "Abs. error": "The largest difference between a token's observed and expected frequency.",
    "Rel. error": (
        "The largest such difference ÷ the token's probability, among tokens expected 50 times or "
        "more."
    ),
    "Failed": (
        "The tests that failed. support: an invalid token was sampled. tvd: the TVD is over its "
        "limit. fit: a chi-square test rejects the counts. token: one token's count is too far off."
        " repeat: temperature 0 gave different tokens."
    ),
}
CHECK_COLUMNS = {
    "Check": "What was tried.",
    "Result": "A check is skipped when it depends on one that failed.",
    "Detail": "What it found.",
}
WORKLOAD_COLUMNS = ["Workload", "Batch", "Vocabulary", "Verdict", "Latency (ms)"]
_NAMED_TOKENS = 3


def sampler_name(verification: SamplerCheckResult) -> str:
    """Without a file's folder, since reports get shared."""
    if server := verification.server:
        return f"{server.title} at {server.url}"
    return PureWindowsPath(verification.spec.sampler).name


def format_params(params: SamplingParams) -> str:
    letters = zip(("T", "k", "p", "min-p"), params, SamplingParams(), strict=True)
    return " ".join(f"{name}={value:g}" for name, value, off in letters if value != off)


def format_row(row: RowResult) -> list[str]:
    further = (
        f"{name.removesuffix('_penalty').replace('_', '-')}={value}"
        for name, value in row.further_settings.items()
    )
    return [
        " ".join(filter(None, [row.name, format_params(row.params), *further])),
        f"{row.valid_tokens:,}",
        f"{row.outside_support:,}",
        *map(format_number, (row.tvd, row.tvd_limit, row.max_absolute_error)),
        format_percent(row.max_relative_error),
        " ".join(row.failures) or ABSENT,
    ]


def format_check(check: CheckResult) -> list[str]:
    return [CHECKS.get(check.name, check.name), check.verdict, check.detail]


def format_workload(one: WorkloadResult) -> list[str]:
    sizes = [f"{one.batch_size:,}", f"{one.vocab_size:,}"]
    return [one.name, *sizes, one.verdict, format_number(one.latency_ms)]


def describe_verification(verification: SamplerCheckResult) -> dict[str, str]:
    facts = {"Verdict": f"{verification.verdict.upper()}. {verification.message}"}
    if verification.cause:
        facts["Likely cause"] = verification.cause
    elif verification.possible_causes:
        facts["Possible causes"] = "; or ".join(verification.possible_causes)
    if verification.server:
        facts["Order"] = _describe_order(verification)
    if verification.worst_row is not None:
        worst = verification.rows[verification.worst_row]
        facts["Worst row"] = (
            f"{format_row(worst)[0]}: TVD {format_number(worst.tvd)}, limit "
            f"{format_number(worst.tvd_limit)}"
        )
        for name, tokens in (
            ("Sampled too often", worst.over_drawn),
            ("Sampled too rarely", worst.under_drawn),
        ):
            if tokens:
                facts[name] = "; ".join(
                    _format_deviation(token, verification) for token in tokens[:_NAMED_TOKENS]
                )
    if verification.solution:
        facts |= _describe_solution(verification.solution)
    device = f" on {verification.device}" if verification.device else ""
    facts["Sampler"] = f"{sampler_name(verification)}{device}, with {verification.source}"
    return facts | {"Reference rule": verification.rule}


def _describe_solution(solution: SolutionResult) -> dict[str, str]:
    verdicts = Counter(workload.verdict for workload in solution.workloads)
    timed = sorted(
        (workload.latency_ms, workload.batch_size)
        for workload in solution.workloads
        if workload.latency_ms is not None
    )
    ends = dict.fromkeys(timed[:1] + timed[-1:])
    latency = " to ".join(f"{format_number(ms)} ms for a batch of {batch:,}" for ms, batch in ends)
    if solution.interpreted:
        latency = "not measured, since it ran in Triton's interpreter"
    return {
        "Solution": f"{solution.name} ({solution.language}), for {solution.definition}",
        "Workloads": ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.items()),
        "Latency": latency or "not measured",
    }


def _describe_order(verification: SamplerCheckResult) -> str:
    if not verification.order:
        return "no order of the sampler stages fits the server's samples"
    pairs = ", or of ".join(map(" and ".join, verification.undecided))
    unknown = f". The samples do not reveal the order of {pairs}" if pairs else ""
    return (", then ".join(verification.order) + unknown).replace("_", "-")


def _format_deviation(token: Deviation, verification: SamplerCheckResult) -> str:
    name, texts = f"token {token.token_id}", verification.token_texts
    if texts:
        name = f"`{texts[token.token_id]}`" if token.token_id < len(texts) else "unlisted tokens"
    return f"{name} at {format_percent(token.observed)} instead of {format_percent(token.expected)}"
