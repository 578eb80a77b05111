"""The checks of a run with no options, and what the findings of each say."""

from decodescope.studies.sampler_check.contract import CheckResult, RowResult

CHECKS = {
    "settings": "Usual settings",
    "greedy": "Greedy",
    "row_settings": "Settings for each row",
    "mixed_greedy": "Greedy in a mixed batch",
    "extremes": "Extreme settings",
    "precision": "Precision and range",
    "penalties": "Penalties with a history",
    "shapes": "One row, and wide rows",
    "same_seed": "The same seed",
    "other_seed": "Another seed",
    "rows_independent": "Independent rows",
    "calls_independent": "Independent calls",
    "neighbours": "Neighbouring rows",
}
# An error of this size would have shown in the other checks too.
_PLAIN_TVD = 0.1
NOT_GREEDY = "temperature 0 is not greedy"
# The cause, where a sampler plainly fails this check and is right under the usual settings.
ONLY_THERE = {
    "greedy": NOT_GREEDY,
    "row_settings": "it goes wrong where the rows' settings differ",
    "mixed_greedy": "it goes wrong where greedy rows share a batch with others",
    "extremes": "it goes wrong under extreme settings",
    "penalties": "it goes wrong after penalties with a history",
    "shapes": "it goes wrong on a batch of one, or on wide rows",
}


def only_where_it_fails(rows: list[RowResult]) -> str | None:
    """Errors near the noise could be in every check, and merely show in one."""
    failed = [row for row in rows if row.failures]
    checks = {"row_settings" if row.check == "mixed_greedy" else row.check for row in failed}
    # The spot checks of shapes have so few draws that only plain errors fail them.
    is_plain = checks == {"shapes"} or any(
        row.tvd > max(row.tvd_limit, _PLAIN_TVD) for row in failed
    )
    return ONLY_THERE.get(checks.pop() or "") if is_plain and len(checks) == 1 else None


def checks_of_rows(rows: list[RowResult]) -> list[CheckResult]:
    checks = []
    for name in dict.fromkeys(row.check for row in rows if row.check):
        covered = [row for row in rows if row.check == name]
        if failed := sum(bool(row.failures) for row in covered):
            checks.append(failed_check(name, f"{failed} of {len(covered)} rows failed."))
        else:
            checks.append(passed_check(name, f"{len(covered)} rows."))
    return checks


def passed_check(name: str, detail: str) -> CheckResult:
    return CheckResult(name=name, verdict="pass", detail=detail)


def failed_check(name: str, detail: str, cause: str | None = None) -> CheckResult:
    return CheckResult(name=name, verdict="fail", detail=detail, cause=cause)


def skipped_check(name: str, why: str) -> CheckResult:
    return CheckResult(name=name, verdict="skipped", detail=why)


def merged(checks: list[CheckResult]) -> list[CheckResult]:
    """One for each name, in the order of CHECKS. A failure outweighs the rest."""
    ranked = sorted(checks, key=lambda check: (check.verdict == "fail", bool(check.cause)))
    gravest = {check.name: check for check in ranked}
    return [gravest[name] for name in CHECKS if name in gravest]


def describe_failed(check: CheckResult) -> str:
    return f"{CHECKS[check.name]}: {check.detail}"
