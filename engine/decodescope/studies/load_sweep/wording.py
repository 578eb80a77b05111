"""A load sweep in words, the same in the terminal, the window and the reports."""

from decodescope.formatting import counted, format_duration, format_number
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
_VERDICTS = {True: "within limits", False: "over limits", None: "cannot tell"}


def load_name(rate: float | None, concurrency: int | None) -> str:
    if concurrency:
        return f"concurrency {concurrency:,}"
    return f"{format_number(rate)} requests/s" if rate else "the file's timestamps"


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
        *map(format_duration, times),
        f"{point.requests:,}",
        ", ".join(remarks),
    ]


def describe_sweep(result: LoadResult) -> dict[str, str]:
    facts = {"Capacity": _describe_capacity(result)}
    if limits := result.limits.given:
        named = " and ".join(
            f"{name.removesuffix('_ms').upper()} {format_duration(limit)}"
            for name, limit in limits.items()
        )
        facts["Within limits"] = f"{_which_load_passed(result)} met the p99 limits of {named}"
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
    errors = [point.first_error for point in result.points if point.first_error]
    return [
        *(
            f"Failed requests count against goodput and the limits. The first error was: {one}"
            for one in errors[:1]
        ),
        *(sentence for remark, sentence in _REMARKS.items() if remark in remarks),
        *result.notes,
    ]


def _remarks(point: LoadPoint) -> list[str]:
    raised = (point.overloaded, point.client_behind, not point.is_steady)
    return [remark for remark, is_raised in zip(_REMARKS, raised, strict=True) if is_raised]


def _which_load_passed(result: LoadResult) -> str:
    if rate := result.max_rate_within_limits:
        return f"{format_number(rate)} requests/s is the highest load that"
    points = [result.points[index] for index in in_order(result)]
    lightest = next((point for point in points if point.offered_rate), points[0])
    if lightest.within_limits is not False:
        return "The sweep could not tell whether any rate"
    return f"No {'arrival rate' if lightest.offered_rate else 'load'} that was tried"


def _describe_capacity(result: LoadResult) -> str:
    if result.capacity_reached and result.capacity_rps:
        capacity = f"{format_number(result.capacity_rps)} requests/s"
        for point in result.points:
            if (
                point.requests_per_second == result.capacity_rps
                and point.requests < ENOUGH_REQUESTS
            ):
                count = counted(point.requests, "request")
                return f"roughly {capacity}, from only {count}. Raise the time limit"
        return capacity
    most = max(point.requests_per_second or 0 for point in result.points)
    if not most:
        return "not known, since too few requests ended. Allow more time, or fewer tokens"
    load = "load that was tried" if result.is_finished else "load so far"
    return f"at least {format_number(most)} requests/s. No {load} reached the maximum throughput"
