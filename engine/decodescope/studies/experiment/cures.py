"""Plans that prove a server's cure on the user's own traffic: other flags, or an edited prompt."""

from collections.abc import Sequence

from decodescope.analysis.breakdown.prompt_edits import prompt_edit
from decodescope.analysis.findings import Finding, findings
from decodescope.backends.launch.command import (
    Configuration,
    check_that_options_arrive,
    configurations,
    with_a_free_port,
    with_flag,
)
from decodescope.errors import DecodescopeError
from decodescope.formatting import listed
from decodescope.session.session import Session
from decodescope.spec.groups.slo import SLO
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import with_values
from decodescope.spec.trust import Trust
from decodescope.stacks.flags import flag_named
from decodescope.studies.experiment.plans import (
    NO_TRUST,
    Plan,
    TrafficPlan,
    same_traffic,
    try_finding,
)

_AS_IT_IS = "the original"


def launch_each(
    session: Session, words: Sequence[str], options: Sequence[str], limits: SLO | None = None
) -> Plan:
    """The first configuration is the base."""
    if len(sides := configurations(words, options)) < 2:
        raise DecodescopeError("Give two values or more to compare, as in slots=1,4.")
    commands = {side.name: side for side in sides}
    specs = dict.fromkeys(commands, _spec(session, limits))
    return same_traffic(session, specs, TrafficPlan(commands))


def finding_named(session: Session, kind: str) -> Finding:
    triable = {
        finding.kind: finding for finding in reversed(findings(session)) if finding.can_be_tried
    }
    if kind not in triable:
        kinds = listed(list(triable))
        raise DecodescopeError(f"The session has no finding {kind} to try. It has: {kinds}.")
    return triable[kind]


def try_cure(
    session: Session,
    finding: Finding,
    words: Sequence[str] = (),
    limits: SLO | None = None,
    trust: Trust = NO_TRUST,
) -> Plan:
    """`words` start the server as it is now. An edit can do without, on a running server."""
    if finding.variants:
        if words or (limits and limits.given):
            raise DecodescopeError("This cure is a setting, so it takes no command and no limit.")
        return try_finding(session, finding, trust)
    spec, aim = _spec(session, limits), "pause" if finding.kind == "blocked_by_prefill" else "ttft"
    usual = (
        configurations(with_a_free_port(words, session.info.stack), ())[0].words if words else []
    )
    cured, edits, edited = usual, {}, spec
    if finding.flags:
        if not usual:
            raise DecodescopeError(
                "This cure is an option of the server's. Give the command that starts it."
            )
        check_that_options_arrive(words)
        name = " ".join(flag_named(flag).spelt(value) for flag, value in finding.flags.items())
        for flag, value in finding.flags.items():
            cured = with_flag(cured, flag_named(flag), value)
    else:
        edit = prompt_edit(session, list(finding.requests))
        name, edits = edit.name, {edit.name: edit.instruction}
        edited = with_values(spec, {"prompts": tuple(map(edit.apply, spec.prompts))})
    sides = [Configuration(_AS_IT_IS, usual), Configuration(name, cured)] if usual else []
    traffic = TrafficPlan({side.name: side for side in sides}, edits, aim)
    return same_traffic(session, {_AS_IT_IS: spec, name: edited}, traffic)


def _spec(session: Session, limits: SLO | None) -> RunSpec:
    spec = session.spec_to_repeat()
    return with_values(spec, {"limits": limits}) if limits and limits.given else spec
