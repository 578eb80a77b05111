"""What a check of a sampler is asked to do."""

from typing import Any

from pydantic import Field

from decodescope.sampling.samplers import OURS, SamplerRule, Ties, rule_of
from decodescope.spec.declaration import Settings
from decodescope.spec.model import Device
from decodescope.spec.sampling import Order, SamplerName

# For all the draws from a server, unless the user says.
SERVER_SECONDS = 120


class SamplerCheckSpec(Settings):
    sampler: SamplerName = OURS
    # The rule to judge by, where it is not the one that the sampler declares.
    order: Order | None = None
    ties: Ties | None = None
    device: Device = "auto"
    draws: int = Field(default=500_000, ge=1, le=1_000_000_000)
    seed: int = Field(default=0, ge=0, lt=2**64)
    seconds: float = Field(default=60, gt=0)
    # For one call of a sampler file.
    call_seconds: float = Field(default=30, gt=0)
    memory_bytes: int = Field(default=64_000_000, gt=0)
    max_tvd: float | None = Field(default=None, ge=0, le=1)

    @property
    def rule(self) -> SamplerRule:
        return rule_of(self.sampler, self.order, self.ties)


class ServerCheck(Settings):
    spec: SamplerCheckSpec
    # None is the server's only one.
    model: str | None = None
    # Many tokens are likely after it.
    prompt: str = Field(default="Once upon a time, in a small town, there lived a", min_length=1)
    # Those of the sampler's settings that the user gave.
    sampling: dict[str, Any] = Field(default_factory=dict)
    max_requests: int = Field(default=2000, ge=1, le=100_000_000)
