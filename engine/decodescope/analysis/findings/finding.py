"""One thing that is wrong with a run."""

from collections.abc import Sequence
from typing import NamedTuple

from decodescope.analysis.findings.titles import TITLES
from decodescope.spec.declaration import Changes

# The most tokens that a finding points to.
MAX_FINDING_TOKENS = 1000


class Finding(NamedTuple):
    kind: str
    # What was measured, in one sentence, and what to try.
    evidence: str
    advice: str = ""
    requests: Sequence[int] = ()
    # Rows of the table of tokens, the most telling first.
    tokens: Sequence[int] = ()
    # Settings that may help, each under a name.
    variants: dict[str, Changes] | None = None
    # Whether those are meant to change the text, so that one free run of each shows their effect.
    changes_text: bool = False
    # The share of the decode time that is at stake.
    cost: float = 0
    # Whether the run's grammar is GBNF that a rewrite with the same language may make faster.
    can_optimise: bool = False
    # The grammar's text with the advice applied. Its language differs.
    patched: str | None = None
    # Whether that only takes out the keyword which the output broke, and so mends nothing.
    only_relaxes: bool = False
    # The time that it cost, if it cost any.
    cost_ms: float | None = None
    # Options to start the server with, each with its value.
    flags: dict[str, str] | None = None
    # Whether an edit of the prompts would cure it.
    has_prompt_edit: bool = False

    @property
    def can_be_tried(self) -> bool:
        return bool(self.variants or self.flags or self.has_prompt_edit)

    @property
    def title(self) -> str:
        return TITLES.get(self.kind) or self.kind.replace("_", " ").capitalize()

    @property
    def fixes_the_grammar(self) -> bool:
        patches = (
            changes for changes in (self.variants or {}).values() if "grammar.text" in changes
        )
        return bool(self.patched and any(patches) and not self.only_relaxes)

    @property
    def message(self) -> str:
        return f"{self.evidence} {self.advice}".strip()
