"""A load sweep in words, the same in the terminal, the window and the reports."""

import math
from collections.abc import Iterator

from decodescope.analysis.requests.slo import REQUESTS_FOR_A_P99
from decodescope.formatting import counted, format_duration, format_number
from decodescope.spec.groups.slo import SLO
from decodescope.studies.load_sweep.result import ENOUGH_REQUESTS, LoadPoint, LoadResult

POINT_COLUMNS = {
    "Load": "The arrival rate in requests per second, or the number of requests kept in flight.",
    "Req/s": "Requests per second that completed without an error.",
    "Tok/s": "Output tokens per second, over all requests.",
    "TTFT p50": (
        "The median time to first token, from when a request was due to be sent. The warm-up and "
        "the drain at the end are left out."
    ),
    "TTFT p99": "TTFT's 99th percentile. With 100 requests or fewer, that is the slowest.",
    "TPOT p50": "The median time per output token.",
    "TPOT p99": "TPOT's 99th percentile.",
    "Pause p99": "The 99th percentile of each request's longest wait between two tokens.",
    "Count": "The number of requests behind these percentiles.",
    "Remarks": "Whether this load met the latency limits, and any caveat about its figures.",
}
_REMARKS = {
    "overloaded": (
        "Where a load is marked overloaded, the queue was still growing, so a longer run would "
        "have higher latencies."
    ),
    "client behind": (
        "Where a load is marked client behind, decodescope itself ran late, and the latencies "
        "include that delay."
    ),
    "too short": (
        "Where a load is marked too short, it never reached a steady state. Its figures include "
        "the warm-up, and a longer run may have higher latencies. Raise the time limit."
    ),
}
_VERDICTS = {True: "within limits", False: "over limits", None: "too few to tell"}


def load_name(rate: float | None, concurrency: int | None) -> str:
    if concurrency:
        return f"concurrency {concurrency:,}"
    return f"{format_number(rate)} requests/s" if rate else "the file's timestamps"


def name_limits(limits: SLO) -> str:
    return " and ".join(
        f"{name.removesuffix('_ms').upper()} {format_duration(limit)}"
        for name, limit in limits.given.items()
    )


def in_order(result: LoadResult) -> list[int]:
    """The concurrencies from the lightest, and then the rates."""
    loads = [
        (not one.concurrency, one.concurrency or one.offered_rate or 0) for one in result.points
    ]
    return sorted(range(len(loads)), key=loads.__getitem__)


def format_point(result: LoadResult, index: int) -> list[str]:
    point = result.points[index]
    times = (point.ttft_p50_ms, point.ttft_p99_ms, point.tpot_p50_ms, point.tpot_p99_ms)
    remarks = ["knee", *_remarks(point)] if index == result.knee else _remarks(point)
    if point.errors:
        remarks.append(counted(point.errors, "error"))
    if result.limits.given and not point.overloaded:
        remarks.append(_VERDICTS[point.within_limits])
    rate = load_name(point.offered_rate, None).replace(" requests", "")
    return [
        f"{point.concurrency:,} in flight" if point.concurrency else rate,
        *map(format_number, (point.requests_per_second, point.output_tokens_per_second)),
        *map(format_duration, (*times, point.itl_p99_ms)),
        f"{point.requests:,}",
        ", ".join(remarks),
    ]


def describe_sweep(result: LoadResult) -> dict[str, str]:
    facts = {"Failed": result.failure} if result.failure else {}
    if failing := [point for point in result.points if point.errors]:
        facts["Failed requests"] = (
            f"{sum(point.errors for point in failing):,}, at {len(failing)} of "
            f"{counted(len(result.points), 'load')}. They count against goodput and the limits. "
            f"The first error was: {failing[0].first_error}"
        )
    facts["Capacity"] = _describe_capacity(result)
    if result.limits.given:
        passed = f"{_which_load_passed(result)} met the p99 limits of {name_limits(result.limits)}"
        facts["Within limits"] = ". ".join([passed, *_doubts_about_the_limits(result)])
    if result.knee is not None:
        knee = result.points[result.knee]
        facts["Knee"] = (
            f"{load_name(knee.offered_rate, knee.concurrency)}, which served "
            f"{format_number(knee.requests_per_second)} requests/s. At higher loads, latency "
            "rises faster than throughput"
        )
    busiest = max(result.points, key=lambda point: point.requests)
    lengths = {"prompt": busiest.mean_prompt_tokens, "output": busiest.mean_output_tokens}
    if known := [f"{length:,.0f} {name} tokens" for name, length in lengths.items() if length]:
        facts["Request size"] = f"{' and '.join(known)} on average"
    return facts


def sweep_notes(result: LoadResult) -> list[str]:
    remarks = {remark for point in result.points for remark in _remarks(point)}
    return [
        *(sentence for remark, sentence in _REMARKS.items() if remark in remarks),
        *result.notes,
    ]


def _remarks(point: LoadPoint) -> list[str]:
    # More time would not steady a load whose requests are turned away.
    is_short = not point.is_steady and not point.has_many_errors
    raised = (point.overloaded, point.client_behind, is_short)
    return [remark for remark, is_raised in zip(_REMARKS, raised, strict=True) if is_raised]


def _which_load_passed(result: LoadResult) -> str:
    if rate := result.max_rate_within_limits:
        return f"{format_number(rate)} requests/s is the highest load that"
    points = [result.points[index] for index in in_order(result)]
    lightest = next((point for point in points if point.offered_rate), points[0])
    if lightest.within_limits is not False:
        return "The sweep could not tell whether any rate"
    return f"No {'arrival rate' if lightest.offered_rate else 'load'} that was tried"


def _doubts_about_the_limits(result: LoadResult) -> Iterator[str]:
    rate, over = result.max_rate_within_limits, result.min_rate_over_limits
    # As in the search, the rates decide where there are any.
    judged = [point for point in result.points if point.offered_rate] or result.points
    loads = {point.offered_rate or point.requests_per_second or 0: point for point in judged}
    undecided = [
        load
        for load, point in loads.items()
        if point.within_limits is None and (rate or 0) < load < (over or math.inf)
    ]
    if undecided:
        top = over or (result.capacity_rps if result.capacity_reached else None)
        reach = f"as high as {format_number(top)} requests/s" if top else "higher"
        yield (
            f"At {format_number(min(undecided))} requests/s there were too few requests to tell, "
            f"so the load that meets the limits could be {reach}. Raise the time limit"
        )
    elif rate and over:
        yield f"{format_number(over)} requests/s did not"
    if rate and rate in loads and (count := loads[rate].sample_size) < REQUESTS_FOR_A_P99:
        yield (
            f"The pass rests on {counted(count, 'request')}, and it takes about "
            f"{REQUESTS_FOR_A_P99} to be sure of a p99"
        )


def _describe_capacity(result: LoadResult) -> str:
    most = result.capacity_rps or max(point.requests_per_second or 0 for point in result.points)
    if not most:
        return "not known, since too few requests ended. Allow more time, or fewer tokens"
    capacity = f"{format_number(most)} requests/s"
    count = max(one.sample_size for one in result.points if one.requests_per_second == most)
    if is_rough := count < ENOUGH_REQUESTS:
        capacity += f", from only {counted(count, 'request')}"
    if result.capacity_reached:
        return f"roughly {capacity}. Raise the time limit" if is_rough else capacity
    if result.failure or any(point.has_many_errors for point in result.points):
        return f"at least {capacity}. Requests failed before the throughput had levelled off"
    load = "load that was tried" if result.is_finished else "load so far"
    return f"at least {capacity}. No {load} reached the maximum throughput"
