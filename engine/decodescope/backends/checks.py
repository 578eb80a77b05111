"""Checks of a spec that every back end makes."""

from decodescope.grammar.schema import ALLOWS_ANY_JSON, allows_any_json
from decodescope.session.info import PromptCheck
from decodescope.spec.own_settings import request_grammars
from decodescope.spec.run_spec import RunSpec


def empty_schema_checks(spec: RunSpec) -> list[PromptCheck]:
    requests = sorted(
        request
        for grammar, own in request_grammars(spec).items()
        if allows_any_json(grammar.format, grammar.text)
        for request in own
    )
    if not requests:
        return []
    whose = "" if len(requests) == len(spec.all_prompts) else f" of request {requests[0]}"
    text = f"The schema{whose} {ALLOWS_ANY_JSON}"
    return [PromptCheck(kind="empty_schema", requests=tuple(requests), message=text)]
