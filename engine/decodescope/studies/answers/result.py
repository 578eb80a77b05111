"""How two sides' outputs differ, and how their models do."""

from datetime import datetime

from pydantic import Field

from decodescope.grammar.formats import GrammarFormat
from decodescope.session.info import FrozenModel


class Output(FrozenModel):
    text: str
    # None for a request that did not end.
    finish_reason: str | None
    # Each is None where there is nothing to judge it by.
    valid: bool | None
    matches_reference: bool | None


class OutputPair(FrozenModel):
    request: int
    is_same: bool
    base: Output
    variant: Output


class Share(FrozenModel):
    count: int
    total: int
    share: float
    interval: tuple[float, float]


class ShareChange(FrozenModel):
    base: Share
    variant: Share
    # The requests of which it holds under the variant alone, and under the base alone; and the
    # chance of so uneven a split by luck. None if the prompts differ.
    gained: int | None
    lost: int | None
    p_value: float | None


class Answers(FrozenModel):
    requests: int
    differing: int
    # By the names valid, cut_off and matches_reference. One request has none.
    shares: dict[str, ShareChange]
    # The first of them, and those that differ before the rest.
    outputs: list[OutputPair]


class GrammarChange(FrozenModel):
    format: GrammarFormat
    before: str
    after: str
    # Whether it is a finding's patch, which is meant to allow other texts.
    changes_language: bool
    # For a schema of pydantic classes: what to edit in each class or field.
    class_edits: dict[str, str] = Field(default_factory=dict)


class TokenAgreement(FrozenModel):
    """The two models' distributions at one token of the base's output."""

    request: int
    position: int
    text: str
    # KL(base ‖ variant) in nats, over the whole vocabulary; or else a lower bound on it.
    kl: float | None = None
    kl_at_least: float | None = None
    # Each model's likeliest token.
    same_top: bool
    base_top: str
    base_top_probability: float
    top: str
    top_probability: float

    @property
    def divergence(self) -> float:
        return (self.kl_at_least if self.kl is None else self.kl) or 0


class Agreement(FrozenModel):
    top1: float
    # Sessions record only their likeliest tokens, which give a lower bound in its place.
    mean_kl: float | None
    mean_kl_at_least: float | None
    tokens: int
    # Whether there were more, past those that were compared.
    is_partial: bool
    worst: TokenAgreement
    per_token: list[TokenAgreement]
    # It tells which session the tokens are of.
    session_started: datetime
