"""A request inside vLLM, from its arrival to its end."""

import json
from dataclasses import dataclass, field
from typing import Any

from decodescope.backends.inside.messages import Arrived, EngineReady
from decodescope.backends.server.judging import judge_text
from decodescope.grammar.languages import language_of
from decodescope.grammar.validity import Validity
from decodescope.protocols.known import PROTOCOLS
from decodescope.session.records import UNFINISHED
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.recorded import read_recorded

_FINISH_REASONS = {
    "FINISHED_STOPPED": "stop",
    "FINISHED_REPETITION": "stop",
    "FINISHED_LENGTH_CAPPED": "length",
    "FINISHED_ABORTED": "cancelled",
}
# vLLM gives every request a value for each, and these change nothing.
_OFF = {"top_k": 0, "top_p": 1, "min_p": 0, "min_tokens": 0, "repetition_penalty": 1}
_OFF |= {"frequency_penalty": 0, "presence_penalty": 0, "ignore_eos": False}


@dataclass(eq=False)
class ServedRequest:
    number: int
    arrived: Arrived
    prompt: Prompt
    output_ids: list[int] = field(default_factory=list)
    # None until its first step.
    cached_tokens: int | None = None
    preempted_ms: float | None = None

    def result(self, status: str, engine: EngineReady) -> tuple[dict[str, Any], bytes]:
        """Its columns of the table of results, and the text that its client got."""
        reason, ids = _FINISH_REASONS.get(status, "error"), self.output_ids
        ends_at_an_id = ids and ids[-1] in (self.arrived.fields.get("stop_token_ids") or ())
        shown = ids[:-1] if reason == "stop" and ends_at_an_id else ids
        text = b"".join(engine.pieces[token] for token in shown if token not in engine.eos_ids)
        # The front end finds a stop string, and aborts the request.
        stops = [at for stop in self.prompt.stop if (at := text.find(stop.encode())) >= 0]
        if stops and reason != "error":
            reason, text = "stop", text[: min(stops)]
        elif reason == "stop" and ids and ids[-1] in engine.eos_ids:
            reason = "eos"
        elif (
            reason == "length" and len(self.arrived.prompt_ids) + len(ids) >= engine.context_length
        ):
            reason = "context"
        verdict = Validity(None) if engine.parses_reasoning else self._judge(text, reason)
        problem = (
            f"vLLM ended it with the status {status}." if reason == "error" else verdict.problem
        )
        return {
            "finish_reason": reason,
            "text_length": len(text),
            "first_id": ids[0] if ids else -1,
            "token_count": len(ids),
            "valid": -1 if verdict.valid is None else verdict.valid,
            "problem": problem.encode(errors="replace"),
        }, text

    def _judge(self, text: bytes, reason: str) -> Validity:
        settings = self.prompt.settings
        if reason in UNFINISHED or "grammar.text" not in settings:
            return Validity(None)
        language = language_of(settings["grammar.format"], settings["grammar.text"])
        return judge_text(language, text, reason) if language else Validity(None)


def read_prompt(arrived: Arrived, engine: EngineReady) -> Prompt:
    """The engine sees a prompt only after the chat template, so it is raw text."""
    fields = {
        name: value
        for name, value in arrived.fields.items()
        if value is not None
        and value != _OFF.get(name)
        and name not in ("logprobs", "stop_token_ids")
    }
    # vLLM's own defaults may come from the model's files, so a repeat must state these.
    fields = {"top_k": 0, "top_p": 1} | fields
    if fields.get("max_tokens") == engine.context_length - len(arrived.prompt_ids):
        del fields["max_tokens"]
    grammar = fields.get("structured_outputs", {})
    schema = {"type": "object"} if grammar.get("json_object") else grammar.get("json")
    if isinstance(schema, dict):
        fields["structured_outputs"] = {"json": json.dumps(schema)}
    ids, unused = known_ids(arrived, engine), list(arrived.unrecorded_fields)
    if ids != arrived.prompt_ids:
        unused.append("ids outside the vocabulary")
    text = b"".join(map(engine.pieces.__getitem__, ids)).decode(errors="replace")
    prompt = read_recorded(PROTOCOLS["completions"], fields | {"prompt": text})
    return prompt.model_copy(update={"templated": True, "unused": (*prompt.unused, *unused)})


def known_ids(arrived: Arrived, engine: EngineReady) -> list[int]:
    """A picture's place may be held by an id outside the vocabulary. The last id stands for it."""
    last = len(engine.pieces) - 1
    return [token if 0 <= token <= last else last for token in arrived.prompt_ids]
