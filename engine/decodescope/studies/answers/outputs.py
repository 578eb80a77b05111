"""Judges two sides' outputs, request by request."""

import json
from decimal import Decimal

from decodescope.analysis.requests.outputs import RequestReport, request_reports
from decodescope.formatting import excerpt
from decodescope.grammar.formats import JSON_FORMATS
from decodescope.grammar.languages import language_of
from decodescope.grammar.patches.class_edits import class_edits
from decodescope.session.records import CUT_OFF
from decodescope.session.session import Session
from decodescope.spec.groups.grammar import Grammar
from decodescope.studies.answers.result import Answers, GrammarChange, Output, OutputPair
from decodescope.studies.answers.shares import share_changes

_MOST_PAIRS, _MOST_CHARACTERS = 200, 20_000


def compare_answers(base: Session, other: Session, are_paired: bool) -> Answers:
    """`are_paired` is whether each request has the same prompt on both sides."""
    first = _outputs(base, other if are_paired else None)
    second = _outputs(other, base if are_paired else None)
    pairs = [
        OutputPair(
            request=request,
            is_same=old.text == new.text,
            base=_shortened(old),
            variant=_shortened(new),
        )
        for request, (old, new) in enumerate(zip(first, second, strict=False))
    ]
    return Answers(
        requests=len(pairs),
        differing=sum(not pair.is_same for pair in pairs),
        shares=share_changes(_samples(base, first), _samples(other, second), are_paired),
        outputs=sorted(pairs, key=lambda pair: pair.is_same)[:_MOST_PAIRS],
    )


def grammar_change(base: Session, other: Session, is_a_patch: bool) -> GrammarChange | None:
    before, after = base.info.spec.grammar, other.info.spec.grammar
    if not before or not after or before.per_prompt or after.per_prompt:
        return None
    if before.format != after.format:
        return None
    old, new = _laid_out(before), _laid_out(after)
    if old == new:
        return None
    edits = class_edits(old, new) if after.format == "json" else {}
    return GrammarChange(
        format=after.format, before=old, after=new, changes_language=is_a_patch, class_edits=edits
    )


def matches_reference(text: str, reference: str) -> bool:
    """The same text but for whitespace at its ends, or the same JSON value."""
    if text.strip() == reference.strip():
        return True
    try:
        return _json_value(text) == _json_value(reference)
    except (ValueError, ArithmeticError, RecursionError):
        return False


def _laid_out(grammar: Grammar) -> str:
    """Two schemas get the same layout, so that their lines differ only where they do."""
    if grammar.format not in JSON_FORMATS:
        return grammar.text
    text = json.dumps(json.loads(grammar.text), indent=2, ensure_ascii=False)
    # A pattern may name half of a surrogate pair, which must stay an escape.
    return text.encode(errors="backslashreplace").decode() + "\n"


def _json_value(text: str) -> object:
    def number(digits: str) -> tuple[Decimal]:
        # To Python, a bare 1 would equal true.
        return (Decimal(digits),)

    return json.loads(text, parse_int=number, parse_float=number)


def _outputs(session: Session, counterpart: Session | None) -> list[Output]:
    """An output that had no grammar is judged by that of the other side."""
    outputs = []
    for request, report in enumerate(request_reports(session)):
        valid = matches = None
        if report.finish_reason not in (None, "error"):
            own = session.grammar_of(request)
            grammar = own or (counterpart.grammar_of(request) if counterpart else None)
            answer = _answer(report.text, grammar)
            # A streamed output that ended has a verdict already, unless it is a tool call.
            is_streamed = not session.info.observed.token_ids
            is_settled = own and is_streamed and report.finish_reason not in CUT_OFF
            valid = report.valid
            if valid is None and grammar and not is_settled:
                valid = _is_valid(report, answer, grammar, is_own=bool(own))
            if (reference := session.prompt(request).reference) is not None:
                matches = answer is not None and matches_reference(answer, reference)
        outputs.append(
            Output(
                text=report.text,
                finish_reason=report.finish_reason,
                valid=valid,
                matches_reference=matches,
            )
        )
    return outputs


def _answer(text: str, grammar: Grammar | None) -> str | None:
    """What follows the text that the grammar waits for. None if that never came."""
    start = grammar.start_in(text.encode()) if grammar else 0
    return None if start is None else text.encode()[start:].decode()


def _is_valid(
    report: RequestReport, answer: str | None, grammar: Grammar, is_own: bool
) -> bool | None:
    """For an output that its run did not judge."""
    if answer is None:
        return False
    if language := language_of(grammar.format, grammar.text):
        return language.judge(answer, has_ended=True).valid
    # The run would have had a verdict, had the grammar been complete at the limit.
    return False if is_own and report.finish_reason in CUT_OFF else None


def _samples(session: Session, outputs: list[Output]) -> dict[int, Output]:
    """By request, those that ended. One with another's prompt and draws is no new sample."""
    seen, samples, inputs = set(), {}, list[object]()
    for request, output in enumerate(outputs):
        row, is_sampled = session.requests[request], session.spec_of(request).sampling.temperature
        # With no seed, a server draws anew for each request.
        draws = (request if row["is_unseeded"] else int(row["seed"])) if is_sampled else None
        inputs.append(
            (
                session.prompt(request).model_dump_json(
                    exclude={"name", "place", "unused", "timestamp_ms"}
                ),
                draws,
                hash(inputs[row["parent"]]) if row["parent"] >= 0 else None,
            )
        )
        if output.finish_reason not in (None, "error") and inputs[-1] not in seen:
            seen.add(inputs[-1])
            samples[request] = output
    return samples


def _shortened(output: Output) -> Output:
    return output.model_copy(update={"text": excerpt(output.text, _MOST_CHARACTERS)})
