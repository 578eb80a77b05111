"""Findings about the prompts and what was put out."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.findings.demands import SPOIL_THE_PROMPT, demand_findings
from decodescope.analysis.findings.finding import MAX_FINDING_TOKENS, Finding
from decodescope.analysis.findings.keywords import with_ignored_keyword
from decodescope.analysis.findings.loops import loop_findings
from decodescope.analysis.findings.schemas import schema_findings
from decodescope.analysis.findings.texts import Output, about, read_output
from decodescope.analysis.findings.thinking import still_reasoning
from decodescope.analysis.findings.unbounded import unbounded_findings
from decodescope.analysis.requests.latency import finish_reasons, is_counted, output_lengths
from decodescope.analysis.requests.outputs import flags, is_as_long_as_asked, suppressed
from decodescope.analysis.requests.responses import reasoning_lengths, response_column, responses
from decodescope.analysis.speculation.acceptance import acceptance
from decodescope.analysis.tokens.distortion import is_constrained
from decodescope.formatting import counted, format_number, format_percent, format_token, quoted
from decodescope.grammar.languages import AT_THE_START, language_of
from decodescope.grammar.validity import CUT_BY_A_STOP
from decodescope.session.info import UNRUNNABLE, PromptCheck
from decodescope.session.records import Origin
from decodescope.session.session import Session
from decodescope.spec.declaration import Changes
from decodescope.spec.groups.prompts import NOT_SENT
from decodescope.spec.run_spec import MAX_TOKENS
from decodescope.spec.settings import SETTINGS
from decodescope.stacks.cures import has_setting

_CONFIDENT = 0.8
_USUAL_LIMIT = SETTINGS["max_tokens"].default
_MAX_EMPTY_JSON_BYTES = 32
_NO_END = ("open_object", "whitespace_loop", "digit_loop", "repetition_loop")
# Whether the grammar was complete is said only if it is known of every output that was cut off.
_JUDGING_SECONDS, _MAX_JUDGED = 1, 500
_IGNORED_BY = {
    "llama.cpp": (
        "llama-server silently drops a GBNF that it cannot parse, so check its log. In a JSON "
        "Schema, it skips keywords that it does not know."
    ),
}
_OR_REASONING = (
    "If the chat template opens a thinking block, this text is reasoning that the token limit cut "
    "off before the grammar began. A higher limit would show which it is."
)


def output_findings(session: Session) -> Iterator[Finding]:
    checks = session.info.checks
    yield from (_of_a_check(session, check) for check in checks)
    raised = {flag: values.copy() for flag, values in flags(session).items()}
    # A prompt that could not be run has been told of, and so has a grammar that was never read.
    for check in checks:
        if check.kind in UNRUNNABLE:
            raised["error"][list(check.requests)] = False
    results = session.tables["results"]
    unsent = results["request"][np.char.startswith(results["problem"], NOT_SENT.encode())]
    raised["error"][unsent] = False
    if len(unsent):
        yield _flagged(session, "error", sorted(unsent.tolist()))._replace(kind="turn_not_sent")
    unread = [one for check in checks if check.kind == "grammar_ignored" for one in check.requests]
    raised["invalid"][unread] = False
    if not session.info.observed.text:
        # The others are about what the outputs say.
        if failed := np.flatnonzero(raised["error"]).tolist():
            yield _flagged(session, "error", failed)
        return
    causes = [*schema_findings(session), *loop_findings(session)]
    endless = {request for cause in causes if cause.kind in _NO_END for request in cause.requests}
    unbounded = list(unbounded_findings(session, endless))
    endless.update(request for finding in unbounded for request in finding.requests)
    yield from causes
    yield from unbounded
    yield from _empty_json(session)
    # More tokens would help only an output that was getting somewhere.
    raised["cut_off"] &= ~flags(session)["invalid"] & ~is_as_long_as_asked(session)
    # A request for one token is a probe or a classifier, and was never meant to finish.
    raised["cut_off"] &= output_lengths(session) != 1
    raised["cut_off"][[*endless, *still_reasoning(session)]] = False
    for finding in demand_findings(session):
        if finding.kind in SPOIL_THE_PROMPT:
            for flag in ("cut_off", "empty"):
                raised[flag][list(finding.requests)] = False
        elif finding.kind == "grammar_ignored":
            raised["invalid"][list(finding.requests)] = False
    raised["cut_off"] &= ~_met_a_chosen_limit(session, raised["cut_off"])
    raised["no_tpot"] &= (
        ~flags(session)["empty"] & ~flags(session)["error"] & ~is_as_long_as_asked(session)
    )
    if session.info.recorded_at:
        # An application may well want one token.
        del raised["no_tpot"]
    for flag, values in raised.items():
        if requests := np.flatnonzero(values).tolist():
            yield _flagged(session, flag, requests)
    yield from _relaxed(session)
    yield from _overridden(session)
    yield from _suppressed(session)


def _met_a_chosen_limit(session: Session, is_cut_off: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Free text that is as long as its user allowed is no problem. An unfinished format is."""
    met, spec = np.zeros(len(is_cut_off), bool), session.info.spec
    is_free = (response_column(session, "calls") > 0) == 0
    is_free &= ~(
        np.isnan(responses(session).first_answer_ms) & np.array(reasoning_lengths(session), bool)
    )
    lengths = np.where(is_counted(session), output_lengths(session), MAX_TOKENS)
    is_at_a_limit = is_cut_off & is_free & (finish_reasons(session) == "length")
    for request in np.flatnonzero(is_at_a_limit).tolist():
        own = session.own_settings[request]
        is_chosen = "max_tokens" in own or spec.max_tokens not in (_USUAL_LIMIT, MAX_TOKENS)
        is_reached = lengths[request] >= own.get("max_tokens", spec.max_tokens)
        met[request] = is_chosen and is_reached and not session.grammar_of(request)
    return met


def _of_a_check(session: Session, check: PromptCheck) -> Finding:
    finding = Finding(check.kind, check.message, requests=list(check.requests))
    if check.kind != "grammar_ignored":
        return finding
    if broken := int(flags(session)["invalid"][finding.requests].sum()):
        result = f"{counted(broken, 'output')} broke the grammar."
        finding = finding._replace(evidence=f"{finding.evidence} {result}")
    return finding._replace(
        variants={"the field that it reads": {"as_written": ()}}, changes_text=True
    )


def _flagged(session: Session, flag: str, requests: list[int]) -> Finding:
    results, count = session.tables["results"], len(session.requests)
    result = results[results["request"] == requests[0]][0]
    if flag == "cut_off":
        finding = _cut_off(session, result, requests)
    elif flag == "invalid":
        finding = _invalid(session, result)
    else:
        finding = _explain(session, flag, result)
    last = np.full(count, -1)
    last[session.tokens["request"]] = np.arange(len(session.tokens))
    tokens = [token for token in last[requests[:MAX_FINDING_TOKENS]].tolist() if token >= 0]
    return about(session, finding, requests, tokens)


def _problem(result: np.void) -> str:
    return bytes(result["problem"]).decode(errors="ignore")


def _explain(session: Session, flag: str, result: np.void) -> Finding:
    spec = session.spec_of(int(result["request"]))
    if flag == "error":
        return Finding(flag, _problem(result), _cure_of_an_error(session, result))
    if flag == "empty":
        advice = "Check the prompt, its chat template and the stop strings."
        can_help = result["finish_reason"] == b"eos" and spec.min_tokens < 2 <= spec.max_tokens
        variants = {"at least 2 tokens": {"min_tokens": 2}} if can_help else None
        return Finding(flag, "The output is empty.", advice, variants=variants, changes_text=True)
    return Finding(flag, "The output is one token long, so it has no TPOT.")


def _cure_of_an_error(session: Session, result: np.void) -> str:
    server, problem = session.info.server, _problem(result)
    if server and server.kind == "ollama" and problem.endswith("the reason load."):
        return "Without `messages`, Ollama just loads the model and returns. Send those."
    slots = server and server.kind == "llama.cpp" and server.slots
    if slots and slots > 1 and "context size" in problem.lower():
        return f"Its {slots} slots share `--ctx-size`, so raise that."
    return ""


def _invalid(session: Session, result: np.void) -> Finding:
    problem = _problem(result)
    if problem == CUT_BY_A_STOP and not session.info.spec.stop:
        evidence = "The output ended before its grammar was complete."
        return Finding("invalid", evidence, "Check the stop strings of the model and the prompt.")
    if (server := session.info.server) and problem != CUT_BY_A_STOP:
        finding = Finding(
            "grammar_ignored",
            f"The server reported no error, but its output breaks the grammar: {problem}.",
            _IGNORED_BY.get(server.kind, "Check that it supports this kind of grammar."),
        )
        if result["finish_reason"] == b"length" and problem.endswith(AT_THE_START):
            finding = finding._replace(advice=f"{finding.advice} {_OR_REASONING}")
    else:
        evidence = f"The output does not satisfy the grammar: {problem}."
        if result["finish_reason"] == b"stop":
            variants: dict[str, Changes] = {"no stop strings": {"stop": ()}}
            advice = "Clear the stop strings."
            return Finding("invalid", evidence, advice, variants=variants, changes_text=True)
        has_others = has_setting(session.info.stack, {"grammar.engine": "llguidance"})
        advice = "Try another grammar engine." if has_others else "Check it in your own code."
        finding = Finding("invalid", evidence, advice)
    return with_ignored_keyword(session, finding, read_output(session, int(result["request"])))


def _cut_off(session: Session, result: np.void, requests: list[int]) -> Finding:
    spec = session.spec_of(requests[0])
    deadline, results = time.monotonic() + _JUDGING_SECONDS, session.tables["results"]
    unproved = np.setdiff1d(requests, results["request"][results["valid"] == 1]).tolist()
    verdicts: set[bool | None] = {True} if len(unproved) < len(requests) else set()
    if len(unproved) > _MAX_JUDGED:
        verdicts.add(None)
    else:
        verdicts |= {_is_complete(read_output(session, one), deadline) for one in unproved}
    where = ""
    if verdicts == {False}:
        where = ", before the grammar was complete"
    elif verdicts == {True}:
        where = ", though the grammar is complete there"
    if result["finish_reason"] == b"context":
        evidence = f"The output was cut off because the model's context was full{where}."
        return Finding("cut_off", evidence, "Shorten the prompt.")
    if session.info.server and 0 < result["token_count"] < spec.max_tokens:
        if result["token_count"] == (own_limit := session.info.server.token_limit):
            evidence = (
                f"The output was cut off by the model's own `num_predict` of {own_limit:,}{where}."
            )
            return Finding("cut_off", evidence, "Send a higher token limit with the request.")
        asked = (
            f", short of its limit of {spec.max_tokens:,}" if spec.max_tokens < MAX_TOKENS else ""
        )
        evidence = (
            f"The server cut the output off after {counted(result['token_count'], 'token')}"
            f"{asked}{where}. Either its context was full, or it has a lower limit of its own."
        )
        return Finding("cut_off", evidence)
    limits = {session.spec_of(request).max_tokens for request in requests}
    count = result["token_count"] if result["token_count"] > 0 else spec.max_tokens
    limit = f"of {counted(count, 'token')}"
    if len(limits) > 1:
        limit = f"(from {min(limits):,} to {max(limits):,} tokens)"
    evidence = f"The output was cut off at its limit {limit}{where}."
    return Finding(
        "cut_off",
        evidence,
        "Raise the limit to let it finish.",
        variants={f"{2 * max(limits):,} tokens": {"max_tokens": 2 * max(limits)}},
        changes_text=True,
    )


def _is_complete(output: Output, deadline: float) -> bool | None:
    """None without a grammar, or where that cannot be told."""
    grammar, text = output.grammar, output.text[output.start :].decode(errors="ignore")
    # The language of tags has no states to ask.
    is_readable = grammar and grammar.format != "structural_tag"
    if grammar and is_readable and (language := language_of(grammar.format, grammar.text)):
        with suppress(TimeoutError):
            if (state := language.after(language.start, text, deadline)) is not None:
                return language.is_complete(state)
    return None


def _empty_json(session: Session) -> Iterator[Finding]:
    """Only where the model would have begun otherwise, since `[]` can be the right answer."""
    results, wanted = session.tables["results"], session.probes["wanted_id"]
    if not (wanted >= 0).any():
        return
    requests, tokens = [], []
    for request in results["request"][results["text_length"] <= _MAX_EMPTY_JSON_BYTES].tolist():
        output = read_output(session, request)
        is_empty = b"".join(output.text.split()) in (b"{}", b"[]")
        if is_empty and (first := int(output.rows[0])) < len(wanted) and wanted[first] >= 0:
            requests.append(request)
            tokens.append(first)
    if requests:
        start = quoted(format_token(session.piece(wanted[tokens[0]])))
        finding = Finding(
            "empty_json",
            "The output is an empty JSON value, which is too short to profile. The model wanted to "
            f"begin with {start}, and the grammar blocked that.",
            "Ask for JSON in the prompt, and say what it should hold.",
        )
        yield about(session, finding, requests, tokens)


def _relaxed(session: Session) -> Iterator[Finding]:
    if (drafts := acceptance(session)) and drafts.distribution_changed:
        tokens = np.flatnonzero(session.tokens["origin"] == Origin.RELAXED)
        yield Finding(
            "relaxed",
            "Relaxed acceptance changed the output's distribution: "
            f"{len(tokens):,} tokens were accepted only because of it.",
            "Turn it off to get the target model's exact distribution.",
            np.unique(session.tokens["request"][tokens]).tolist(),
            tokens[:MAX_FINDING_TOKENS].tolist(),
            {"exact acceptance": {"speculation.relaxed": False}},
            changes_text=True,
        )


def _overridden(session: Session) -> Iterator[Finding]:
    probes = session.probes
    tokens = np.flatnonzero(
        (probes["wanted_id"] >= 0) & (probes["best_logprob"] >= math.log(_CONFIDENT))
    )
    if not len(tokens):
        return
    tokens = tokens[np.argsort(-probes["best_logprob"][tokens], kind="stable")]
    is_held = is_constrained(session)[: len(probes)]
    worst, probed = probes[tokens[0]], np.count_nonzero(~np.isnan(probes["logprob"]) & is_held)
    sure = format_percent(math.exp(worst["best_logprob"]))
    wanted, got = (
        quoted(format_token(session.piece(token)))
        for token in (worst["wanted_id"], session.tokens["id"][tokens[0]])
    )
    yield Finding(
        "overridden",
        f"The grammar blocked a token that the model was confident of at {len(tokens):,} of "
        f"{probed:,} positions. In the clearest case, the model wanted {wanted} ({sure}), but the "
        f"grammar does not allow it there, so it generated {got}.",
        "Describe the format in the prompt, or change the grammar to allow what the model wants "
        "to write.",
        np.unique(session.tokens["request"][tokens]).tolist(),
        tokens[:MAX_FINDING_TOKENS].tolist(),
        {"no grammar": {"grammar": None}},
        changes_text=True,
    )


def _suppressed(session: Session) -> Iterator[Finding]:
    """Under greedy decoding only a first choice matters, and else a chance of 1% in all."""
    taken, spec = suppressed(session), session.info.spec
    # A load generator's rows ask for their lengths, whatever the model would write.
    with_a_minimum = np.flatnonzero([own.get("min_tokens", 0) for own in session.own_settings])
    if taken and not spec.min_tokens and is_as_long_as_asked(session)[with_a_minimum].all():
        return
    is_sampled = any(session.values_of("sampling.temperature"))
    if taken and (taken.likeliest or (is_sampled and taken.probability_sum > 0.01)):
        yield Finding(
            "suppressed_eos",
            "The minimum length changed the outputs: it suppressed EOS at "
            f"{counted(taken.likeliest, 'position')} where EOS was the model's top token. The "
            f"suppressed probabilities add up to {format_number(taken.probability_sum)}.",
            "Check the prompts of those requests, since the model wanted to stop early.",
            taken.requests,
            variants={"no minimum": {"min_tokens": 0}},
            changes_text=True,
        )
