"""The shares of a set's outputs that are valid, cut off, or match their references."""

from collections.abc import Callable, Collection

from scipy.special import bdtr

from decodescope.analysis.statistics import share_interval
from decodescope.session.records import CUT_OFF
from decodescope.studies.answers.result import Output, Share, ShareChange

_TESTS: dict[str, Callable[[Output], bool | None]] = {
    "valid": lambda output: output.valid,
    "cut_off": lambda output: output.finish_reason in CUT_OFF,
    "matches_reference": lambda output: output.matches_reference,
}


def share_changes(
    base: dict[int, Output], other: dict[int, Output], are_paired: bool
) -> dict[str, ShareChange]:
    """Each side's outputs are by request. A share needs a verdict on both sides, and a set."""
    changes = {}
    for name, test in _TESTS.items():
        before, after = _verdicts(base, test), _verdicts(other, test)
        if not before or not after or len(before) == len(after) == 1:
            continue
        gained = lost = p_value = None
        if are_paired:
            both = before.keys() & after.keys()
            gained = sum(after[request] and not before[request] for request in both)
            lost = sum(before[request] and not after[request] for request in both)
            p_value = _mcnemar(gained, lost)
        changes[name] = ShareChange(
            base=_share(before.values()),
            variant=_share(after.values()),
            gained=gained,
            lost=lost,
            p_value=p_value,
        )
    return changes


def _verdicts(outputs: dict[int, Output], test: Callable[[Output], bool | None]) -> dict[int, bool]:
    verdicts = {request: test(output) for request, output in outputs.items()}
    return {request: verdict for request, verdict in verdicts.items() if verdict is not None}


def _share(verdicts: Collection[bool]) -> Share:
    count, total = sum(verdicts), len(verdicts)
    return Share(
        count=count, total=total, share=count / total, interval=share_interval(count, total)
    )


def _mcnemar(gained: int, lost: int) -> float:
    """The exact, two-sided test."""
    return min(1.0, 2 * float(bdtr(min(gained, lost), gained + lost, 0.5)))
