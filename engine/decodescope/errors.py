"""Failures that are the user's to mend."""

# In a message, the lines that a server last wrote follow this.
LAST_OUTPUT = " Its last output was:\n"


class DecodescopeError(Exception):
    """Its message names the cause and what to do, and is shown as it is."""


class UnclearColumnError(DecodescopeError):
    """A file of prompts does not show which of its columns holds them."""

    def __init__(self, where: str, columns: list[str], wanted: str | None) -> None:
        self.columns = [name.strip() for name in columns if name.strip()]
        listed = ", ".join(name[:40] for name in self.columns[:20]) or "none"
        lack = (
            f"has no column {wanted}" if wanted else "does not show which column holds the prompt"
        )
        super().__init__(
            f"{where} {lack}. Its columns are: {listed}. Choose one with --prompt-column."
        )


class GrammarError(DecodescopeError):
    """A grammar was refused, or could not go on."""


class RefusalError(GrammarError):
    """One engine will not compile a grammar, though another may."""

    def __init__(self, engine: str, reason: str) -> None:
        super().__init__(f"{engine} refused the grammar: {reason.rstrip('.')}.")


class SamplerError(DecodescopeError):
    """A sampler broke its contract."""


class LinkLostError(DecodescopeError):
    """The link to an engine on another host dropped."""


class ServerEndedError(DecodescopeError):
    """A server that we started has ended, or never came up."""

    def __init__(self, problem: str, output: str) -> None:
        super().__init__(f"{problem}{LAST_OUTPUT}{output}" if output else problem)


class StoppedError(Exception):
    """The user pressed Stop."""


def tells_of_no_memory(message: str) -> bool:
    """Libraries have no common exception for it."""
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
    return any(sign in message.lower() for sign in signs)


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, which often runs to paragraphs."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__
