"""The latency limits that a run is judged by."""

from typing import Annotated, Any

from pydantic import Field

from decodescope.spec.declaration import Setting, Settings


def _limit(name: str, what: str = "") -> Setting:
    return Setting(
        f"{name} limit",
        f"The limit on {what or name} at the 99th percentile.",
        "limits",
        unit="ms",
        unset="no limit",
        options=(f"--{name.lower()}-limit",),
    )


class SLO(Settings):
    ttft_ms: Annotated[float | None, Field(gt=0), _limit("TTFT")] = None
    tpot_ms: Annotated[float | None, Field(gt=0), _limit("TPOT")] = None
    itl_ms: Annotated[
        float | None, Field(gt=0), _limit("ITL", "a request's longest wait between two tokens,")
    ] = None
    # Whether a pass must be 99% sure, which takes 459 requests at least. The presets set it.
    mlperf_rule: bool = False

    @property
    def given(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True, exclude={"mlperf_rule"})


# MLPerf Inference's, for its server and interactive scenarios.
SLO_PRESETS = {
    name: SLO(ttft_ms=ttft_ms, tpot_ms=tpot_ms, mlperf_rule=True)
    for name, ttft_ms, tpot_ms in (
        ("llama2-70b", 2000, 200),
        ("llama2-70b-interactive", 450, 40),
        ("mixtral-8x7b", 2000, 200),
        ("llama3.1-8b", 2000, 100),
        ("llama3.1-8b-interactive", 500, 30),
        ("llama3.1-405b", 6000, 175),
        ("llama3.1-405b-interactive", 4500, 80),
        ("deepseek-r1", 2000, 80),
        ("deepseek-r1-interactive", 1500, 15),
    )
}


def from_preset(limits: Any) -> Any:
    if isinstance(limits, str) and limits.lower() not in SLO_PRESETS:
        raise ValueError(f"should be one of {', '.join(SLO_PRESETS)}")
    return SLO_PRESETS[limits.lower()] if isinstance(limits, str) else limits
