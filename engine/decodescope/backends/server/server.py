"""The back end that profiles a running server."""

import time
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from threading import Event

from decodescope import __version__
from decodescope.backends.backend import Backend, Begin, Record, Save
from decodescope.backends.server.dialects.dialect import Dialect
from decodescope.backends.server.dialects.recognition import (
    Recognised,
    choose_model,
    model_or_any,
    recognise,
)
from decodescope.backends.server.distributions import distribution_rows
from decodescope.backends.server.link.address import Address
from decodescope.backends.server.link.link import Link
from decodescope.backends.server.metrics import read_metrics
from decodescope.backends.server.recorder import EOS_ID, StreamRecorder
from decodescope.backends.server.requests import make_workload
from decodescope.backends.server.stream import Stream
from decodescope.backends.server.streams import Streams
from decodescope.backends.server.warm_up import compile_grammars
from decodescope.errors import DecodescopeError, StoppedError
from decodescope.formatting import listed
from decodescope.session.info import Observed, Outcome, Progress, RunInfo
from decodescope.session.records import Table, partial_rows
from decodescope.session.request_records import with_records
from decodescope.spec.arrivals import arrival_times
from decodescope.spec.declaration import SERVER_BACKEND, Changes
from decodescope.spec.own_settings import with_defaults
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import with_values
from decodescope.stacks.request_fields import STANDARD_READS

# So many of the first requests are sent again for their logprobs.
REPEATED_REQUESTS = 8
TOP_LOGPROBS = 20
_OBSERVED = Observed(stage_times=False, token_ids=False, whole_distributions=False)


class Server(Backend):
    """llama-server, Ollama, vLLM, SGLang, trtllm-serve, or any other with OpenAI's API."""

    name = SERVER_BACKEND

    def __init__(self, url: str, api_key: str | None = None) -> None:
        """Nothing is sent until it is used."""
        self.link = Link(Address(url, api_key))
        self.url = self.link.address.url
        # Those that it listed when it was last asked.
        self.models: list[str] = []
        # The sampler settings that it uses unless it is sent others, as far as it tells.
        self.defaults: Changes = {}
        self._compiled: set[object] = set()

    def close(self) -> None:
        self.link.close()

    def recognise(self, stop: Event) -> Recognised:
        server = recognise(self.link, partial(self.link.ask, stop=stop))
        self.models = [model.id for model in server.models]
        return server

    def describe(self, model: str | None, stop: Event) -> str:
        """It also learns the defaults for that model, or for the only one, without loading it."""
        server = self.recognise(stop)
        if server.problem:
            raise DecodescopeError(f"{self.url} lists no models. {server.problem}")
        with suppress(DecodescopeError):
            chosen = choose_model(server, self.url, model)
            self._read_facts(server.dialect(self.link.address, chosen, RunSpec()), stop)
        return f"{server.dialect.title}, with these models: {listed(self.models)}."

    def connect(self, spec: RunSpec, stop: Event) -> Dialect:
        """With the model that the spec names, or else with the server's only one, loaded."""
        server = self.recognise(stop)
        name = spec.model if "model" in spec.model_fields_set else None
        is_recorded = _has_the_recorded_model(spec)
        model = (
            model_or_any(server, spec.model)
            if is_recorded
            else choose_model(server, self.url, name)
        )
        dialect = server.dialect(self.link.address, model, spec)
        if spec.is_a_recording:
            # Its bodies cannot be salted, and decide for themselves how a model is loaded.
            self._read_facts(dialect, stop)
            return dialect
        ask = partial(self.link.ask, stop=stop)
        facts: dict[str, object] = {"starts_cold": spec.keep_cache and dialect.start_cold(ask)}
        if loader := dialect.loader(spec):
            began = time.perf_counter()
            if (reply := ask(*loader, seconds=spec.timeout)).status != 200:
                raise DecodescopeError(f"The model did not load. {self.link.explain(reply)}")
            facts["load_ms"] = 1000 * (time.perf_counter() - began)
        dialect.info = dialect.info.model_copy(update=facts)
        self._read_facts(dialect, stop)
        return dialect

    def _read_facts(self, dialect: Dialect, stop: Event) -> None:
        dialect.read_facts(partial(self.link.ask, stop=stop))
        self.defaults = dict(dialect.model_info.recommended)

    def records(self, spec: RunSpec, stop: Event) -> Generator[Record]:
        yield Progress(text=f"Waiting for {self.url} and its model")
        named = self.link.address.protocol
        if named and named.name in STANDARD_READS and not spec.protocol:
            spec = with_values(spec, {"protocol": named.name})
        if spec.protocol and spec.is_a_recording:
            translated = (prompt.model_copy(update={"recorded": None}) for prompt in spec.prompts)
            spec = with_values(spec, {"prompts": tuple(translated)})
        try:
            dialect = self.connect(spec, stop)
            # Unasked, a set is not thrown at someone's server all at once.
            concurrency = spec.concurrency or (None if spec.is_open_loop else 1)
            model = spec.model if _has_the_recorded_model(spec) else dialect.model.id
            spec = with_values(spec, {"model": model, "concurrency": concurrency})
            workload = make_workload(spec, dialect)
            streams = Streams(self.link, dialect, workload.requests)
            if workload.clears_the_cache:
                streams.clear_the_cache_between()
            compile_ms = yield from compile_grammars(
                self.link, dialect, workload.requests, self._compiled, stop
            )
        except StoppedError:
            yield Outcome(status="stopped")
            return
        recorder = StreamRecorder(REPEATED_REQUESTS)
        requests = partial_rows(
            "requests",
            len(workload.requests),
            seed=[request.seed or 0 for request in workload.requests],
            is_unseeded=[request.seed is None for request in workload.requests],
            prompt_start=0,
            protocol=[dialect.protocol_of(request).name for request in workload.requests],
        )
        dialect.info = dialect.info.model_copy(update={"compile_ms": compile_ms})
        info = describe_run(spec, dialect, dialect.counts_as_it_goes and not spec.is_a_recording)
        remarks = {"checks": tuple(workload.checks), "notes": tuple(workload.notes)}
        info, rows = with_records(info.model_copy(update=remarks), requests, recorder.texts)
        yield Begin(info, recorder.pieces.new_rows() | rows)
        yield from self._run(spec, dialect, streams, recorder, stop)

    def _run(
        self,
        spec: RunSpec,
        dialect: Dialect,
        streams: Streams,
        recorder: StreamRecorder,
        stop: Event,
    ) -> Generator[Record]:
        count = len(spec.all_prompts)
        arrivals = spec.concurrency or arrival_times(spec).tolist()
        metrics: list[Table] = []
        firsts: list[Stream] = []
        problems: list[str] = []
        deliver, ended = recorder.deliveries.append, 0
        for update in streams.follow(arrivals, stop, deliver, polls_metrics=bool(dialect.metrics)):
            metrics += (
                read_metrics(reply.body.decode(errors="replace"), dialect.metrics, time_ms)
                for time_ms, reply in update.polled
                if reply.status == 200
            )
            ended += len(update.ended)
            problems += (stream.problem for stream in update.ended if stream.problem)
            firsts += (
                stream
                for stream in update.ended
                if stream.number < REPEATED_REQUESTS and stream.pieces and not stream.problem
            )
            yield recorder.rows(update, metrics) or None
            if any(stream.request.spec.grammar for stream in update.ended):
                yield Save()
            if update.ended:
                yield recorder.endings(update.ended, stop)
        if len(problems) == count:
            whose = "The request" if count == 1 else f"All {count:,} requests"
            yield Outcome(status="failed", message=f"{whose} failed. {problems[0]}")
            return
        message = ""
        if spec.detail == "full" and firsts and not stop.is_set():
            message = yield from self._add_distributions(dialect, firsts, recorder, stop)
        is_cut_short = ended < count or (stop.is_set() and spec.detail == "full")
        yield Outcome(status="stopped" if is_cut_short else "finished", message=message)

    def _add_distributions(
        self, dialect: Dialect, timed: list[Stream], recorder: StreamRecorder, stop: Event
    ) -> Generator[Record, None, str]:
        """Logprobs slow a server down, so they are asked for apart. Returns why there are none."""
        reasons = [dialect.why_no_logprobs(stream.request) for stream in timed]
        timed = [stream for stream, reason in zip(timed, reasons, strict=True) if not reason]
        again = yield from self._repeat(dialect, timed, False, stop)
        sampled = [
            stream
            for stream in timed
            if dialect.samples_first
            and stream.request.spec.grammar
            and dialect.in_effect(stream.request).sampling.temperature
        ]
        survivors = yield from self._repeat(dialect, sampled, True, stop)
        attached = 0
        for stream in timed:
            if second := again.get(stream.number):
                rows = distribution_rows(
                    stream,
                    second,
                    survivors.get(stream.number),
                    recorder.token_rows(stream.number),
                    recorder.pieces,
                    dialect,
                )
                attached += len(rows["revisions"])
                yield recorder.pieces.new_rows() | rows
        tokens = sum(len(stream.pieces) for stream in timed)
        if not stop.is_set() and any(_was_drawn_anew(one, again.get(one.number)) for one in timed):
            return (
                f"{attached:,} of {tokens:,} tokens have probabilities, since the server sampled "
                "another text when it was asked for them. Give a seed to get them all, though a "
                "seed slows some servers down."
            )
        if attached or stop.is_set():
            return ""
        if problem := next((stream.problem for stream in again.values() if stream.problem), None):
            return f"There are no probabilities, since the request for them failed. {problem}"
        if any(stream.logprobs for stream in again.values()):
            reasons = ["the server wrote another text when it was asked for them"]
        reason = next(filter(None, reasons), "the server sent no logprobs")
        return f"There are no probabilities, since {reason}."

    def _repeat(
        self, dialect: Dialect, timed: list[Stream], after_sampling: bool, stop: Event
    ) -> Generator[Record, None, dict[int, Stream]]:
        """By the numbers of the timed requests."""
        if not timed or stop.is_set():
            return {}
        requests = [
            replace(stream.request, top_logprobs=TOP_LOGPROBS, after_sampling=after_sampling)
            for stream in timed
        ]
        streams = Streams(self.link, dialect, requests)
        again: dict[int, Stream] = {}
        concurrency = requests[0].spec.concurrency or 1
        what = "Counting the grammar's rejections" if after_sampling else "Asking for the logprobs"
        pieces: list[bytes] = []
        total = sum(len(stream.pieces) for stream in timed)
        for update in streams.follow(concurrency, stop, lambda chunk: pieces.extend(chunk.pieces)):
            again |= {timed[stream.number].number: stream for stream in update.ended}
            yield Progress(
                text=f"{what}, in a pass that is not timed", fraction=min(1, len(pieces) / total)
            )
        return again


def _has_the_recorded_model(spec: RunSpec) -> bool:
    return any(prompt.recorded and prompt.recorded.model == spec.model for prompt in spec.prompts)


def _was_drawn_anew(timed: Stream, again: Stream | None) -> bool:
    is_random = timed.request.seed is None and timed.request.spec.sampling.temperature
    return bool(is_random and again and again.logprobs and again.answer != timed.answer)


def describe_run(spec: RunSpec, dialect: Dialect, counts_tokens: bool) -> RunInfo:
    return RunInfo(
        started=datetime.now(UTC),
        spec=with_defaults(spec, dialect.model_info.recommended),
        model=dialect.model_info.model_copy(update={"eos_ids": (EOS_ID,)}),
        runtime=dialect.title,
        grammar_engine=None,
        draft=None,
        clock="the arrival of each chunk",
        observed=_OBSERVED.model_copy(update={"token_counts": counts_tokens}),
        server=dialect.info,
        hardware=None,
        versions={"decodescope": __version__},
        setup=None,
        compile_ms=None,
        checks=(),
        notes=(),
    )
