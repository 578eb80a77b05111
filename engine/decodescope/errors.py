"""Failures that are the user's to mend."""


class DecodescopeError(Exception):
    """Its message names the cause and what to do, and is shown as it is."""


class GrammarError(DecodescopeError):
    """A grammar was refused, or could not go on."""


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, which often runs to paragraphs."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__
