"""Findings about a grammar that starts too early for a reasoning model, or never."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from decodescope.analysis.findings.finding import MAX_FINDING_TOKENS, Finding
from decodescope.formatting import counted, show_spaces
from decodescope.grammar.structural_tags import parse_structural_tags
from decodescope.session.session import Session
from decodescope.spec.groups.grammar import Grammar
from decodescope.spec.own_settings import request_grammars

# How models open a thinking block, and how they close it.
_BLOCKS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
_OPENINGS = "|".join(map(re.escape, _BLOCKS))
# An opening in mid-sentence only speaks of a block.
_OPENING = re.compile(rf"(?:(?<![^\n>\]])|(?<=: ))({_OPENINGS})")
_ANOTHER_TURN = re.compile(r"<[|\uff5c]|\[/INST\]|<(start|end)_of_turn>|</s>")
_PROMPT_END_TOKENS = 64


def thinking_findings(session: Session) -> Iterator[Finding]:
    # A server shows neither its templated prompt nor where it starts the grammar.
    if (grammar := session.info.spec.grammar) and session.info.observed.token_ids:
        yield from _never_started(session, grammar) if grammar.after else _too_early(session)


def _too_early(session: Session) -> Iterator[Finding]:
    @cache
    def left_open(ids: tuple[int, ...]) -> str | None:
        return _open_block(b"".join(map(session.piece, ids)).decode(errors="replace"))

    # The first token of each request, by its block's opening and whether the prompt holds that.
    first_tokens: dict[tuple[str, bool], list[int]] = defaultdict(list)
    for grammar, requests in request_grammars(session.info.spec).items():
        if (
            grammar.format == "structural_tag"
            and not parse_structural_tags(grammar.text).at_least_one
        ):
            continue
        for request in requests:
            if not len(rows := session.tokens_by_request[request]):
                continue
            in_prompt = left_open(tuple(session.prompt_ids(request)[-_PROMPT_END_TOKENS:].tolist()))
            opening = in_prompt or _wanted_opening(session, int(rows[0]))
            if opening and not _has_rules_for(session, request, grammar, _BLOCKS[opening]):
                first_tokens[opening, bool(in_prompt)].append(int(rows[0]))
    for (opening, is_open), tokens in first_tokens.items():
        closing = _BLOCKS[opening]
        yield Finding(
            "grammar_in_thinking",
            f"The grammar starts inside an open thinking block: the prompt leaves `{opening}` "
            "open, so the model had to write its answer in place of its reasoning."
            if is_open
            else f"The grammar kept the model from thinking: its top token was `{opening}`, which "
            "the grammar does not allow.",
            f"Start the grammar after `{closing}`, and leave room for the reasoning in the token "
            "limit; or turn thinking off in the chat template.",
            sorted(session.tokens["request"][tokens].tolist()),
            sorted(tokens)[:MAX_FINDING_TOKENS],
            {f"the grammar after {closing}": {"grammar.after": closing}},
            changes_text=True,
        )


def _open_block(prompt: str) -> str | None:
    *before, rest = _OPENING.split(prompt)
    if not before or _BLOCKS[before[-1]] in rest or _ANOTHER_TURN.search(rest):
        return None
    return str(before[-1])


def _wanted_opening(session: Session, token: int) -> str | None:
    if token >= len(session.probes) or (wanted := session.probes["wanted_id"][token]) < 0:
        return None
    text = session.piece(wanted).decode(errors="replace")
    return text if text in _BLOCKS else None


def _has_rules_for(session: Session, request: int, grammar: Grammar, closing: str) -> bool:
    return closing in grammar.text or closing.encode() in _output(session, request)


def _output(session: Session, request: int) -> bytes:
    return b"".join(session.pieces(session.output_ids(request)))


def _never_started(session: Session, grammar: Grammar) -> Iterator[Finding]:
    constrained = {each for own in request_grammars(session.info.spec).values() for each in own}
    results = session.tables["results"]
    results = results[results["finish_reason"] != b"error"]
    requests = sorted(
        request
        for request, length in results[["request", "text_length"]].tolist()
        if request in constrained and grammar.start_in(_output(session, request)[:length]) is None
    )
    if not requests:
        return
    outputs = counted(len(requests), "output") if len(session.requests) > 1 else "The output"
    evidence = (
        f"{outputs} ended before `{show_spaces(grammar.after)}`, so the grammar never applied."
    )
    last_tokens = [
        int(session.tokens_by_request[each][-1]) for each in requests[:MAX_FINDING_TOKENS]
    ]
    advice = (
        "Check that the model writes exactly that text, and that the token limit lets it get that "
        "far."
    )
    variants = None
    if session.prompt_text(requests[0]).rstrip().endswith(grammar.after.strip() or grammar.after):
        advice = "The prompt already ends with that text, so let the grammar apply from the start."
        variants = {"the grammar from the start": {"grammar.after": ""}}
    yield Finding(
        "grammar_not_started", evidence, advice, requests, last_tokens, variants, changes_text=True
    )
