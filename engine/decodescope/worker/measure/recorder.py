"""Turns each step into rows, and sends them on."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from decodescope.sampling.stages import STAGES
from decodescope.session.records import ACCEPTED, GrammarCheck, Rows, Table, make_rows, rows_of
from decodescope.session.stages import stages_of_a_run
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.device import upload, used_memory
from decodescope.worker.measure.observation import Observation
from decodescope.worker.models.runtime import Runtime
from decodescope.worker.requests.position import Position
from decodescope.worker.requests.request import RunningRequest
from decodescope.worker.sampling.strategies import Selection
from decodescope.worker.timing.clock import StepTimes
from decodescope.worker.timing.stopwatch import timed

# Asking for memory use costs as much as the rest of a record.
_MEMORY_EVERY_MS = 250
_NO_STAGE_TIMES = {f"{stage}_ms": math.nan for stage in STAGES}
ALWAYS_SAVED = (0, 4, 16, 64)


class _Step(NamedTuple):
    """What is needed to record a step after the next one has begun."""

    requests: list[RunningRequest]
    ended: list[RunningRequest]
    emitted: list[Position]
    prefill: bool
    times: StepTimes
    cached_tokens: int
    observation: Observation | None
    # The rows that had to be made at once.
    rows: Rows


class StepRecorder:
    """`record` only notes a step. The work is in `flush`, which a GPU's next step can hide."""

    def __init__(
        self, spec: RunSpec, runtime: Runtime, send: Callable[[Rows], None], prompt_tokens: int
    ) -> None:
        """`prompt_tokens` are in the session already."""
        self._prompt_tokens = prompt_tokens
        self._spec = spec
        self._runtime = runtime
        self._send = send
        stages = stages_of_a_run(bool(spec.grammar), bool(spec.speculation))
        self._stage_columns = [f"{stage}_ms" for stage in stages]
        self._logit_positions = {*ALWAYS_SAVED, *spec.keep_logits}
        self._observation: Observation | None = None
        self._noted: _Step | None = None
        self._step = self._token = 0
        self._memory_due_ms = -math.inf

    def probe(self, logits: Tensor, selection: Selection, positions: list[Position]) -> None:
        self._observation = Observation(
            self._spec, logits, selection, positions, self._logit_positions
        )

    def probe_rows(
        self, logits: Tensor, selection: Selection, positions: list[Position], rows: list[int]
    ) -> None:
        """For the positions that have been given their tokens, which are these rows."""
        has_minimum = any(position.request.spec.min_tokens for position in positions)
        if rows and (self._spec.detail == "full" or has_minimum):
            chosen, tokens = upload(np.array([rows, _tokens(positions)]), logits.device)
            self.probe(logits[chosen], selection.rows(chosen, tokens), positions)

    def record(
        self,
        requests: list[RunningRequest],
        emitted: list[Position],
        prefill: bool,
        times: StepTimes,
        is_last: bool,
        later_turns: list[RunningRequest],
    ) -> None:
        rows = self._rounds(requests, emitted) if self._spec.speculation and not prefill else {}
        if is_last or times.end_ms >= self._memory_due_ms:
            self._memory_due_ms = times.end_ms + _MEMORY_EVERY_MS
            rows |= self._memory()
        if later_turns:
            rows |= self._prompts_of([turn for turn in later_turns if not turn.error])
        ended = [request for request in requests + later_turns if request.finish_reason]
        cached_tokens = self._runtime.cached_tokens
        self._noted = _Step(
            requests.copy(), ended, emitted, prefill, times, cached_tokens, self._observation, rows
        )
        self._observation = None

    def flush(self) -> None:
        """Sends the step that was last recorded, unless that has been done."""
        if not self._noted:
            return
        step, self._noted = self._noted, None
        requests, emitted, prefill = step.requests, step.emitted, step.prefill
        times, end_ms = step.times.columns(), step.times.end_ms
        for column in self._stage_columns:
            # A stage that this step did not need took no time.
            if math.isnan(times[column]):
                times[column] = 0
        times |= {
            "prefill": prefill,
            "batch": len(requests),
            "cached_tokens": step.cached_tokens,
        }
        tokens = [
            {
                "request": position.request.index,
                "step": self._step,
                "id": position.request.token_ids[position.index],
                "time_ms": end_ms,
                "mask_ms": position.mask_us / 1000 if self._spec.grammar else math.nan,
                "check": GrammarCheck.FREE if position.is_free else position.check,
                "origin": position.origin,
            }
            for position in emitted
        ]
        rows = {"steps": rows_of("steps", [times]), "tokens": rows_of("tokens", tokens)} | step.rows
        if prefill:
            (request,) = requests
            rows["starts"] = make_rows(
                "starts",
                request=request.index,
                step=self._step,
                arrival_ms=request.arrival_ms,
                compile_ms=request.compile_ms,
            )
        if emitted and step.observation:
            rows |= step.observation.rows(emitted, self._step, self._token)
        if emitted and emitted[0].trace:
            rows["sampler_stages"] = self._stage_rows(emitted)
        if step.ended:
            rows["results"] = np.concatenate([request.result(self._step) for request in step.ended])
        self._send(rows)
        self._step += 1
        self._token += len(emitted)

    def _prompts_of(self, turns: list[RunningRequest]) -> Rows:
        lengths = np.array([len(turn.prompt_ids) for turn in turns], int)
        starts = self._prompt_tokens + lengths.cumsum() - lengths
        ids = [token for turn in turns for token in turn.prompt_ids]
        self._prompt_tokens += len(ids)
        return {
            "prompts": make_rows("prompts", len(ids), id=ids),
            "later_prompts": make_rows(
                "later_prompts",
                len(turns),
                request=[turn.index for turn in turns],
                prompt_start=starts,
                prompt_length=lengths,
            ),
        }

    def _rounds(self, requests: list[RunningRequest], emitted: list[Position]) -> Rows:
        accepted = Counter(
            position.request.index for position in emitted if position.origin in ACCEPTED
        )
        drafts = [token for request in requests for token in request.drafts]
        return {
            "rounds": make_rows(
                "rounds",
                len(requests),
                request=[request.index for request in requests],
                step=self._step,
                drafted=[len(request.drafts) for request in requests],
                accepted=[accepted[request.index] for request in requests],
                copied=[request.drafts_are_copied for request in requests],
            ),
            "drafts": make_rows("drafts", len(drafts), id=drafts),
        }

    def _stage_rows(self, emitted: list[Position]) -> Table:
        records = []
        for at, (position, token) in enumerate(zip(emitted, _tokens(emitted), strict=True)):
            if trace := position.trace:
                mu = trace.history.mirostat_mu
                facts = {
                    "token": self._token + at,
                    "logit": trace.logits[token],
                    "xtc_draw": trace.history.xtc_draw,
                    "mirostat_mu": math.nan if mu is None else mu,
                }
                times = {f"{stage}_ms": time / 1e6 for stage, time in trace.times_ns.items()}
                records.append(_NO_STAGE_TIMES | times | facts)
        return rows_of("sampler_stages", records)

    def _memory(self) -> Rows:
        used, reserved = self._runtime.cache_bytes()
        sample = make_rows(
            "memory",
            step=self._step,
            used_bytes=used_memory(self._runtime.device),
            cache_bytes=used,
            cache_reserved_bytes=reserved,
            pace_ms=min(timed(lambda: sum(range(1000)))[1] for _ in range(2)),
        )
        return {"memory": sample}


def _tokens(emitted: list[Position]) -> list[int]:
    return [position.request.token_ids[position.index] for position in emitted]
