"""Findings about a grammar that starts too early for a reasoning model, or never."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

import numpy as np

from decodescope.analysis.findings.finding import MAX_FINDING_TOKENS, Finding
from decodescope.analysis.findings.texts import about
from decodescope.analysis.requests.latency import ended_well, finish_reasons
from decodescope.analysis.requests.responses import reasoning_lengths, responses
from decodescope.formatting import counted, show_spaces
from decodescope.grammar.structural_tags import parse_structural_tags
from decodescope.grammar.thinking_blocks import THINKING_BLOCKS
from decodescope.session.session import Session, cached
from decodescope.spec.groups.grammar import Grammar

_OPENINGS = "|".join(map(re.escape, THINKING_BLOCKS))
# An opening in mid-sentence only speaks of a block.
_OPENING = re.compile(rf"(?:(?<![^\n>\]])|(?<=: ))({_OPENINGS})")
_ANOTHER_TURN = re.compile(r"<[|\uff5c]|\[/INST\]|<(start|end)_of_turn>|</s>")
_PROMPT_END_TOKENS = 64


def thinking_findings(session: Session) -> Iterator[Finding]:
    if session.info.server and session.info.server.parses_reasoning:
        return
    # From outside, a server shows neither its templated prompt nor where it starts the grammar.
    if (grammar := session.info.spec.grammar) and session.info.observed.token_ids:
        yield from _never_started(session, grammar) if grammar.after else _too_early(session)
    elif requests := still_reasoning(session):
        yield _never_answered(session, requests)


@cached
def still_reasoning(session: Session) -> list[int]:
    """A server's requests that had a grammar, and ended with nothing but reasoning."""
    has_reasoned = np.array(reasoning_lengths(session)) > 0
    is_unanswered = np.isnan(responses(session).first_answer_ms) & ended_well(session)
    results = session.tables["results"]
    # A grammar with rules for the reasoning has judged that.
    has_reasoned[results["request"][results["valid"] >= 0]] = False
    requests = np.flatnonzero(has_reasoned & is_unanswered).tolist()
    return [request for request in requests if session.grammar_of(request)]


def _never_answered(session: Session, requests: list[int]) -> Finding:
    finding = Finding(
        "grammar_not_started",
        "The output ended before the model had finished reasoning, so the grammar never began.",
    )
    if finish_reasons(session)[requests[0]] == "length":
        limit = 4 * session.spec_of(requests[0]).max_tokens
        finding = finding._replace(
            advice="Leave room for the reasoning in the token limit.",
            variants={f"{limit:,} tokens": {"max_tokens": limit}},
            changes_text=True,
        )
    rows = session.tokens_by_request
    return about(session, finding, requests, [int(rows[request][-1]) for request in requests])


def _too_early(session: Session) -> Iterator[Finding]:
    @cache
    def left_open(ids: tuple[int, ...]) -> str | None:
        return _open_block(b"".join(map(session.piece, ids)).decode(errors="replace"))

    # The first token of each request, by its block's opening and whether the prompt holds that.
    first_tokens: dict[tuple[str, bool], list[int]] = defaultdict(list)
    for grammar, requests in session.grammars.items():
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
            if opening and not _has_rules_for(session, request, grammar, THINKING_BLOCKS[opening]):
                first_tokens[opening, bool(in_prompt)].append(int(rows[0]))
    for (opening, is_open), tokens in first_tokens.items():
        closing = THINKING_BLOCKS[opening]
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
    if not before or THINKING_BLOCKS[before[-1]] in rest or _ANOTHER_TURN.search(rest):
        return None
    return str(before[-1])


def _wanted_opening(session: Session, token: int) -> str | None:
    if token >= len(session.probes) or (wanted := session.probes["wanted_id"][token]) < 0:
        return None
    text = session.piece(wanted).decode(errors="replace")
    return text if text in THINKING_BLOCKS else None


def _has_rules_for(session: Session, request: int, grammar: Grammar, closing: str) -> bool:
    return closing in grammar.text or closing.encode() in _output(session, request)


def _output(session: Session, request: int) -> bytes:
    return b"".join(session.pieces(session.output_ids(request)))


def _never_started(session: Session, grammar: Grammar) -> Iterator[Finding]:
    constrained = {each for own in session.grammars.values() for each in own}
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
