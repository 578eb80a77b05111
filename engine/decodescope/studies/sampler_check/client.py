"""Has the engine process draw from a sampler, and watches that it does not hang."""

import math
import time
from collections.abc import Callable
from datetime import UTC, datetime
from threading import Event
from typing import Any

from decodescope.backends.local.engine import Engine
from decodescope.backends.local.wire import Message
from decodescope.errors import DecodescopeError
from decodescope.sampling.samplers import is_sampler_file
from decodescope.session.info import Progress
from decodescope.studies.sampler_check.cases import Case, after_further_stages, pack_cases
from decodescope.studies.sampler_check.contract import SamplerCheckResult, SamplerCheckSpec


def run_sampler_check(
    engine: Engine,
    spec: SamplerCheckSpec,
    cases: list[Case],
    source: str,
    *,
    stop: Event | None = None,
    on_update: Callable[[Progress], None] = lambda update: None,
) -> SamplerCheckResult | None:
    """Try a sampler on rows from `source`. None if it was stopped too soon to be judged."""
    asked = {"spec": spec, "source": source, "rule": str(spec.rule), "started": datetime.now(UTC)}
    for case in cases:
        # A stage that the sampler lacks is refused here, and is not its failure.
        after_further_stages(case, spec)
    shapes, rows = pack_cases(cases)
    body = {"spec": spec.model_dump(), "cases": shapes}
    # A built-in sampler may take minutes to compile its kernels.
    watchdog = Watchdog(spec.call_seconds if is_sampler_file(spec.sampler) else math.inf)
    try:
        result = engine.ask(
            "sampler_check", body, rows, stop=stop, on_update=on_update, watch=watchdog
        )
    except DecodescopeError as error:
        if not watchdog.is_drawing:
            raise
        result = {"verdict": "fail", "message": f"The sampler gave no result. {error}"}
    return SamplerCheckResult.model_validate(asked | result) if result else None


class Watchdog:
    """Reads the engine's messages, and raises once a call of the sampler has taken too long."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._heard = seconds, time.monotonic()
        # A hang or a crash is the sampler's fault only while it is being called.
        self.is_drawing = self.timed_out = False
        # A solution's Trace record needs it even if the solution hangs or ends the process.
        self.environment: dict[str, Any] = {}

    def __call__(self, message: Message | None) -> None:
        if message:
            self._heard = time.monotonic()
            if message.kind == "environment":
                self.environment = message.body
            elif message.kind in ("drawing", "judging", "end"):
                self.is_drawing = message.kind == "drawing"
        elif self.is_drawing and time.monotonic() - self._heard > self._seconds:
            self.timed_out = True
            raise DecodescopeError(f"It did not return within {self._seconds:g} s, so it hangs.")
