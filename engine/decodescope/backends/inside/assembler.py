"""Turns the plug-in's events into a session's rows."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from decodescope.backends.inside.logs import EngineLog, Logs
from decodescope.backends.inside.messages import Arrived, Dropped, Ended, Pass, Preempted, Step
from decodescope.backends.inside.requests import ServedRequest, known_ids, read_prompt
from decodescope.backends.inside.step_times import StepClock
from decodescope.backends.proxy.parents import Parents
from decodescope.session.records import (
    DTYPES,
    TABLES,
    WITHOUT_THE_SAMPLERS_DISTRIBUTION,
    Origin,
    Rows,
    make_rows,
    partial_rows,
    rows_of,
)
from decodescope.session.request_records import prompt_columns
from decodescope.session.texts import TextWriter
from decodescope.spec.own_settings import SEED_KEY

_METRICS_EVERY_MS = 200
_OF_THE_PROBE = ("probes", "distributions")
_BLANK = {table: partial_rows(table).tobytes() for table in _OF_THE_PROBE}
_ABSENT = {table: {name: one.absent for name, one in TABLES[table].items()} for table in TABLES}
_FELL_BEHIND = "The plug-in's buffer was full, so some of its steps were dropped."
_UNFINISHED = "The recording ended before the request did."


class Assembler:
    """Requests are numbered as they arrive, and steps as they end. Time starts at the first."""

    def __init__(self, logs: Logs, probes: bool) -> None:
        self._logs, self.probes = logs, probes
        self._texts, self._parents = TextWriter(), Parents()
        self._open: dict[EngineLog, dict[str, ServedRequest]] = defaultdict(dict)
        self._clocks: dict[EngineLog, StepClock] = {}
        self._latest: dict[EngineLog, Step] = {}
        self._new: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._new_ids: list[int] = []
        self._new_probes = {table: bytearray() for table in _OF_THE_PROBE}
        self._zero_ms = math.nan
        self._last_ms = self._metrics_due_ms = 0.0
        self._steps = self._prompt_tokens = self._preemptions = 0
        self.count = self.untimed_steps = self.unprobed_tokens = 0
        # vLLM's name for that of the first request with a grammar.
        self.grammar_engine: str | None = None

    @property
    def under_way(self) -> int:
        return sum(map(len, self._open.values()))

    def rows(self, is_last: bool = False) -> Rows:
        for engine, event, seen in self._logs.take():
            requests = self._open[engine]
            match event:
                case Arrived() if event.request not in requests:
                    requests[event.request] = self._arrive(engine, event)
                case Step():
                    self._step(engine, event, seen)
                case Preempted() if event.request in requests:
                    requests[event.request].preempted_ms = event.time_ms
                    self._preemptions += 1
                case Ended() if event.request in requests:
                    self._last_ms = max(self._last_ms, event.time_ms - self._zero_ms)
                    self._end(engine, requests.pop(event.request), event.status)
                case Dropped():
                    self._give_up(engine, "unread", _FELL_BEHIND)
            if not requests and engine in self._clocks:
                self._rest(engine)
        for engine in self._open if is_last else ():
            self._give_up(
                engine, "unread" if self._logs.end else "cancelled", self._logs.end or _UNFINISHED
            )
        return self._new_rows()

    def _rest(self, engine: EngineLog) -> None:
        self._clocks[engine].rest()
        if (latest := self._latest.get(engine)) and (latest.running or latest.waiting):
            # Its last requests were aborted, so no step tells of their end.
            latest.running = latest.waiting = 0
            self._note_the_load(self._last_ms)

    def _new_rows(self) -> Rows:
        rows = {table: rows_of(table, records) for table, records in self._new.items()}
        rows["prompts"] = make_rows("prompts", len(self._new_ids), id=self._new_ids)
        for table, data in self._new_probes.items():
            rows[table] = np.frombuffer(data, DTYPES[table])
        for (table, column), value in WITHOUT_THE_SAMPLERS_DISTRIBUTION.items():
            rows[table][column] = value
        self._new, self._new_ids = defaultdict(list), []
        self._new_probes = {table: bytearray() for table in _OF_THE_PROBE}
        return {table: new for table, new in (rows | self._texts.new_rows()).items() if len(new)}

    def _add(self, table: str, **values: Any) -> None:
        self._new[table].append(_ABSENT[table] | values)

    def _arrive(self, engine: EngineLog, arrived: Arrived) -> ServedRequest:
        if not self.count:
            self._zero_ms = arrived.time_ms
        number, self.count = self.count, self.count + 1
        arrival_ms = max(0, arrived.time_ms - self._zero_ms)
        prompt = read_prompt(arrived, engine.ready).model_copy(update={"timestamp_ms": arrival_ms})
        parent = self._parents.parent_of(number, prompt)
        self.grammar_engine = self.grammar_engine or arrived.grammar_engine
        self._add(
            "requests",
            seed=prompt.settings.get(SEED_KEY, 0),
            is_unseeded=SEED_KEY not in prompt.settings,
            prompt_start=self._prompt_tokens,
            prompt_length=len(arrived.prompt_ids),
            due_ms=arrival_ms,
            parent=-1 if parent is None else parent,
            **prompt_columns(prompt, self._texts),
        )
        self._add("sends", request=number, arrival_ms=arrival_ms)
        self._new_ids += known_ids(arrived, engine.ready)
        self._prompt_tokens += len(arrived.prompt_ids)
        return ServedRequest(number, arrived, prompt)

    def _step(self, engine: EngineLog, step: Step, seen: Pass | None) -> None:
        if engine not in self._clocks:
            self._clocks[engine] = StepClock(engine.ready.speculates, self._logs.absent_stages)
        times, requests = self._clocks[engine].columns(step, seen), self._open[engine]
        # On a GPU, a request may be given one more step after its last token.
        batch = {name: requests[name] for name in step.scheduled if name in requests}
        if not batch:
            return
        times["start_ms"] = max(0, times["start_ms"] - self._zero_ms)
        self._last_ms = end_ms = step.time_ms - self._zero_ms
        is_prefill, context = False, 0
        for name, request in batch.items():
            if request.cached_tokens is None:
                self._start(engine, request, step.cached.get(name, 0), times["start_ms"])
            is_prefill |= self._note_prefill(request, step)
            context += len(request.arrived.prompt_ids) + len(request.output_ids)
            if step.tokens.get(name):
                self._note_tokens(request, step, seen, engine.ready.speculates)
        self._add("steps", prefill=is_prefill, batch=len(batch), cached_tokens=context, **times)
        state = {"engine": engine.lane, "waiting": step.waiting, "kv_usage": step.kv_usage}
        self._add("schedules", step=self._steps, **state)
        self._latest[engine] = step
        if end_ms >= self._metrics_due_ms or not step.running:
            self._note_the_load(end_ms)
        self.untimed_steps += not seen
        self._steps += 1

    def _start(self, engine: EngineLog, request: ServedRequest, cached: int, at_ms: float) -> None:
        request.cached_tokens = cached
        arrival_ms = min(request.prompt.timestamp_ms or 0, at_ms)
        start_ms, end_ms = engine.compiles.pop(request.arrived.request, (math.nan, math.nan))
        compile_ms = np.minimum(end_ms - start_ms, at_ms - arrival_ms)
        times = {"arrival_ms": arrival_ms, "compile_ms": compile_ms}
        self._add("starts", request=request.number, step=self._steps, **times)

    def _note_prefill(self, request: ServedRequest, step: Step) -> bool:
        name, place = request.arrived.request, {"request": request.number, "step": self._steps}
        if request.preempted_ms and request.preempted_ms < step.start_ms + step.schedule_ms:
            self._add("preemptions", since_ms=request.preempted_ms - self._zero_ms, **place)
            request.preempted_ms = None
        if name in step.drafts or (step.scheduled[name] == 1 and request.output_ids):
            return False
        self._add("prefills", tokens=step.scheduled[name], **place)
        return True

    def _note_tokens(
        self, request: ServedRequest, step: Step, seen: Pass | None, speculates: bool
    ) -> None:
        name, place = request.arrived.request, {"request": request.number, "step": self._steps}
        ids, (drafted, accepted) = step.tokens[name], step.drafts.get(name, (0, 0))
        if speculates and request.output_ids:
            self._add("rounds", drafted=drafted, accepted=accepted, **place)
        last = Origin.CORRECTED if accepted < drafted else Origin.PLAIN
        unseen = math.nan if request.arrived.grammar_engine else 0
        mask_ms = step.masks_ms.get(name, unseen) / len(ids)
        self._new["tokens"] += [
            place
            | {"id": token, "time_ms": self._last_ms, "mask_ms": mask_ms, "check": 0}
            | {"origin": Origin.ACCEPTED if at < accepted else last}
            for at, token in enumerate(ids)
        ]
        request.output_ids += ids
        if self.probes:
            self._note_probes(seen, name, len(ids))

    def _note_probes(self, seen: Pass | None, name: str, count: int) -> None:
        first, found = seen.first_rows.get(name) if seen else None, 0
        for table, blank in _BLANK.items():
            data = b""
            if first is not None:
                data = getattr(seen, table)[first * len(blank) : (first + count) * len(blank)]
            found = len(data) // len(blank)
            self._new_probes[table] += data + blank * (count - found)
        self.unprobed_tokens += count - found

    def _note_the_load(self, time_ms: float) -> None:
        self._metrics_due_ms, steps = time_ms + _METRICS_EVERY_MS, self._latest.values()
        self._add(
            "server_metrics",
            time_ms=time_ms,
            running=sum(step.running for step in steps),
            waiting=sum(step.waiting for step in steps),
            kv_usage=max(step.kv_usage for step in steps),
            preemptions=self._preemptions,
        )

    def _end(self, engine: EngineLog, request: ServedRequest, status: str, **known: str) -> None:
        place = {"request": request.number, "step": self._steps - 1}
        result, text = request.result(status, engine.ready)
        self._add("results", **place, **result | known)
        self._add(
            "responses",
            **place,
            ended_ms=self._last_ms,
            prompt_tokens=len(request.arrived.prompt_ids),
            cached_tokens=-1 if request.cached_tokens is None else request.cached_tokens,
            wants_logprobs=request.arrived.fields.get("logprobs") is not None,
        )
        engine.compiles.pop(request.arrived.request, None)
        self._parents.answered(request.number, text.decode(errors="replace"), None)

    def _give_up(self, engine: EngineLog, reason: str, problem: str) -> None:
        for request in self._open[engine].values():
            self._end(engine, request, "FINISHED_ABORTED", finish_reason=reason, problem=problem)
        self._open[engine].clear()
