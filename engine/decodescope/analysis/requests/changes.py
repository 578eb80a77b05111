"""What a request sent, and how that differs from the turn before it."""

from difflib import SequenceMatcher
from typing import Any, Literal, NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.protocols.known import PROTOCOLS
from decodescope.session.session import Session
from decodescope.spec.declaration import validated
from decodescope.spec.groups.prompts import Prompt, Turn
from decodescope.spec.own_settings import AUTO_KEYS
from decodescope.spec.recorded import read_recorded
from decodescope.spec.resolving import changed
from decodescope.spec.run_spec import MAX_TOKENS, RunSpec
from decodescope.spec.settings import nested


class MessageChange(NamedTuple):
    kind: Literal["added", "removed", "changed"]
    # Among this request's messages, or for one that was removed, among the parent's.
    place: int
    before: Turn | None
    after: Turn | None


class Changes(NamedTuple):
    kept: int
    messages: list[MessageChange]
    # Each setting that differs, the tools among them, with its earlier value and this one.
    settings: dict[str, tuple[Any, Any]]


def as_sent(session: Session, request: int) -> Prompt:
    """With all its messages and settings, where the session has its body."""
    prompt = session.prompt(request)
    protocol = PROTOCOLS.get(session.protocol(request))
    if prompt.recorded and session.info.recorded_at:
        return prompt
    body = session.body_fields(request)
    return read_recorded(protocol, body) if protocol and body else prompt


def changes_since(earlier: Prompt, later: Prompt) -> Changes:
    before, after = earlier.turns, later.turns
    marks, new_marks = ([turn.model_dump_json() for turn in turns] for turns in (before, after))
    edits = SequenceMatcher(None, marks, new_marks, autojunk=False).get_opcodes()
    changes, kept = list[MessageChange](), 0
    for kind, start, end, new_start, new_end in edits:
        if kind == "equal":
            kept += end - start
            continue
        old, new = list(range(start, end)), list(range(new_start, new_end))
        while old and new and before[old[0]].role == after[new[0]].role:
            changes.append(MessageChange("changed", new[0], before[old.pop(0)], after[new.pop(0)]))
        changes += [MessageChange("removed", index, before[index], None) for index in old]
        changes += [MessageChange("added", index, None, after[index]) for index in new]
    first, second = (one.settings | {"stop": one.stop} for one in (earlier, later))
    settings = {
        key: (first.get(key), second.get(key))
        for key in first | second
        # As text, since a tool whose keys are in another order makes another prompt.
        if repr(first.get(key)) != repr(second.get(key))
    }
    return Changes(kept, changes, settings)


def spec_for_one(session: Session, request: int) -> RunSpec:
    """A run of that request alone, with its settings where the form and the options have them."""
    if not session.info.observed.text:
        raise DecodescopeError("The session holds no text, so its requests cannot be sent again.")
    if request >= len(session.requests):
        raise DecodescopeError(f"The session has no request {request}. They count from 0.")
    if not session.body(request):
        raise DecodescopeError("Only a request that was sent to a server can be run alone.")
    prompt = as_sent(session, request)
    settings = prompt.settings | {"stop": prompt.stop}
    if settings.get("min_tokens") == MAX_TOKENS:
        settings["min_tokens"] = settings.get("max_tokens", 0)
    if not prompt.messages:
        settings.pop("tools", None)
    bare: dict[str, Any] = {
        "settings": {},
        "stop": (),
        "recorded": None,
        "timestamp_ms": None,
        "unused": (),
    }
    model = session.body_fields(request).get("model") or session.info.spec.model
    model = (session.info.server and session.info.server.only_model) or model
    alone = settings | {"model": str(model), "prompts": [prompt.model_copy(update=bare)]}
    left = [key for key in AUTO_KEYS if key not in settings]
    # Settings that have no effect, such as a window for a penalty that is off, are dropped.
    return changed(validated(RunSpec, nested(alone) | {"left_to_stack": left}), {})
