"""What a reader must know about a session, beside its findings."""

from decodescope.analysis.findings.texts import requests_to_parse
from decodescope.analysis.tokens.rule_costs import is_too_slow_to_follow
from decodescope.formatting import counted
from decodescope.grammar.validity import NOT_CHECKED
from decodescope.presentation.server import server_notes
from decodescope.sampling.samplers import is_sampler_file
from decodescope.session.session import Session


def notes(session: Session) -> list[str]:
    """What else a reader must know, in order to read the figures rightly."""
    remarks = [session.outcome.message, *session.info.notes, *server_notes(session)]
    if session.outcome.status == "interrupted" and not remarks[0]:
        remarks[0] = (
            "decodescope exited before this run finished. The session holds what had been saved "
            "by then."
        )
    if is_sampler_file(session.info.spec.sampling.sampler):
        remarks.append(
            "The sampler was a Python file. A session never runs code by itself, so name the file "
            "again to repeat the run."
        )
    grammar, ended = session.info.spec.grammar, len(session.tables["results"])
    if grammar and grammar.format == "json" and (parsed := len(requests_to_parse(session))) < ended:
        remarks.append(
            f"The run is long, so {parsed:,} of its {counted(ended, 'output')} were searched for "
            "faults of the schema, such as extra keys or cut strings."
        )
    problems = session.tables["results"]["problem"]
    if unchecked := int((problems == NOT_CHECKED.problem.encode()).sum()):
        remarks.append(
            f"{counted(unchecked, 'output')} could not be checked against the grammar, since "
            "following it took too long. That happens with ambiguous rules."
        )
    elif is_too_slow_to_follow(session):
        remarks.append("There are no figures by rule, since following the grammar took too long.")
    return [note for note in remarks if note]
