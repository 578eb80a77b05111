"""What a check of a sampler is asked to do."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from decodescope.sampling.samplers import OURS, SamplerRule, Ties, check_sampler_name, rule_of
from decodescope.spec.declaration import Settings
from decodescope.spec.groups.model import Device
from decodescope.spec.groups.sampling import Order

# For all the draws from a server, unless the user says.
SERVER_SECONDS = 120
_USUAL_DRAWS = 500_000


def is_solution(sampler: str) -> bool:
    """Whether it names a file of flashinfer-bench."""
    return sampler.lower().endswith(".json")


def _known_sampler(sampler: str) -> str:
    return sampler if is_solution(sampler) else check_sampler_name(sampler)


class SamplerCheckSpec(Settings):
    sampler: Annotated[str, AfterValidator(_known_sampler)] = OURS
    # The rule to judge by, where it is not the one that the sampler declares.
    order: Order | None = None
    ties: Ties | None = None
    device: Device = "auto"
    # For each row. None lets the built-in checks end early, once they have enough.
    draws: int | None = Field(default=None, ge=1, le=1_000_000_000)
    seed: int = Field(default=0, ge=0, lt=2**64)
    seconds: float = Field(default=60, gt=0)
    # For one call of a sampler file.
    call_seconds: float = Field(default=30, gt=0)
    memory_bytes: int = Field(default=64_000_000, gt=0)
    max_tvd: float | None = Field(default=None, ge=0, le=1)
    # So many checks share the chance of a false alarm.
    workloads: int = Field(default=1, ge=1)

    @property
    def max_draws(self) -> int:
        return self.draws or _USUAL_DRAWS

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
