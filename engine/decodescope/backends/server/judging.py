"""Holds a server's output to the grammar that its request asked for."""

from decodescope.backends.server.stream import Stream
from decodescope.grammar.languages import Language, language_of
from decodescope.grammar.validity import CUT_BY_A_STOP, Validity
from decodescope.session.records import UNFINISHED


def judge(stream: Stream) -> Validity:
    grammar = stream.request.spec.grammar
    if (
        not grammar
        or stream.finish_reason in UNFINISHED
        or stream.calls_a_tool
        or stream.is_redacted
    ):
        return Validity(None)
    if not (language := language_of(grammar.format, grammar.text)):
        return Validity(None)
    verdict = judge_text(language, stream.answer, stream.finish_reason)
    if not stream.reasoning_length or verdict.valid:
        return verdict
    # The grammar may be one that has rules for the reasoning too.
    whole = judge_text(language, b"".join(stream.pieces), stream.finish_reason)
    if whole.valid is not False:
        return whole
    # If the reasoning never ended, there is nothing that the grammar should have held.
    return verdict if stream.answer.strip() else Validity(None)


def judge_text(language: Language, data: bytes, finish_reason: str | None) -> Validity:
    # The limit may have cut a character in two.
    text = data.decode(errors="ignore").rstrip("\ufffd")
    as_a_whole = language.judge(text, has_ended=True)
    # The limit, or a stop string, may have come just as the grammar was complete.
    if finish_reason == "eos" or as_a_whole.valid is not False:
        return as_a_whole
    as_a_start = language.judge(text, has_ended=False)
    if finish_reason == "stop" and as_a_start == Validity(None):
        return Validity(False, CUT_BY_A_STOP)
    return as_a_start
