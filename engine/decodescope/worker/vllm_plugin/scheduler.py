"""Watches vLLM's scheduler: the requests, each step's batch and tokens, and the grammars."""

import time
from importlib import import_module
from time import perf_counter
from typing import Any

from decodescope.backends.inside.messages import (
    Arrived,
    Compiled,
    Ended,
    EngineReady,
    Note,
    Preempted,
    Step,
)
from decodescope.worker.tokenization.vocabulary import read_pieces
from decodescope.worker.vllm_plugin.hooks import (
    FILL,
    SCHEDULER,
    Around,
    attach,
    nothing,
    tell_of_a_missing,
    wrap,
)
from decodescope.worker.vllm_plugin.log import Log, now_ms

# This attribute of a batch travels with it to the workers. Their warm-up batches lack it.
STEP_TAG = "_decodescope_step"
SAMPLING_FIELDS = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "logit_bias", "logprobs"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("max_tokens", "min_tokens", "ignore_eos", "stop", "stop_token_ids"),
)
# Only whether a request has them is recorded.
NAMED_FIELDS = ("bad_words", "allowed_token_ids")
# With one of these, the same ids may not be the same prompt to the cache.
CACHE_KEYS = {"mm_features": "images", "lora_request": "a LoRA", "cache_salt": "a cache salt"}
GRAMMAR_FIELDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_BYTES_AN_ID = 40


class SchedulerWatch:
    def __init__(self, scheduler: Any, log: Log) -> None:
        self._scheduler, self._log = scheduler, log
        self._count = 0
        # Those that are under way, by number. On a GPU there are two.
        self._steps: dict[int, Step] = {}
        # Since the batch's masks began, by the id of the grammar's object.
        self._fills_ms: dict[int, float] = {}
        self._timed_classes: dict[type, object] = {}
        # While a step's tokens are handed out: that step, and the requests that end with it.
        self._updated: Step | None = None
        self._ended: list[Ended] = []
        log.put(describe_engine(scheduler, log))
        arounds: dict[str, Around] = {
            "arrive": (self._arrive, nothing),
            "schedule": (_started, self._scheduled),
            "update": (self._begin_update, self._finish_update),
            "end": (self._end, nothing),
            "preempt": (self._preempt, nothing),
            "masks": (self._begin_masks, self._finish_masks),
            "prepare_grammar": (_started_for, self._note_compile),
            "compile": (_started_for, self._compiled),
            "advance": (_started_if_constrained, self._advanced),
        }
        attach(SCHEDULER, scheduler, arounds, log)

    def _arrive(self, request: Any, *_: Any, **__: Any) -> None:
        # An embedding has no tokens to record.
        if not (params := request.sampling_params):
            return
        fields, engine = {name: getattr(params, name) for name in SAMPLING_FIELDS}, None
        if asked := params.structured_outputs:
            given = {name: getattr(asked, name) for name in GRAMMAR_FIELDS}
            fields["structured_outputs"] = {
                name: one for name, one in given.items() if one not in (None, False)
            }
            engine = asked._backend
        # It has been in the front end, and in a queue until the last step was over.
        arrival_ms = now_ms() - 1000 * max(0, time.time() - request.arrival_time)
        ids = list(request.prompt_token_ids or ())
        named = [name for name in NAMED_FIELDS if getattr(params, name)]
        named += [name for field, name in CACHE_KEYS.items() if getattr(request, field)]
        arrived = Arrived(request.request_id, arrival_ms, ids, fields, named, engine)
        self._log.put(arrived, _BYTES_AN_ID * len(ids))

    def _scheduled(self, start_ms: float, batch: Any) -> None:
        if not batch.total_num_scheduled_tokens:
            return
        spent_ms, number = now_ms() - start_ms, self._count
        self._count += 1
        setattr(batch, STEP_TAG, (self._log.name, number))
        cached = {new.req_id: int(new.num_computed_tokens) for new in batch.scheduled_new_reqs}
        usage = self._scheduler.kv_cache_manager.usage
        self._steps[number] = Step(
            number, start_ms, spent_ms, batch.num_scheduled_tokens, cached, usage
        )

    def _step_of(self, batch: Any) -> Step | None:
        tag = getattr(batch, STEP_TAG, None)
        return self._steps.get(tag[1]) if tag else None

    def _begin_masks(self, scheduler_output: Any, *_: Any, **__: Any) -> tuple[Any, float]:
        self._fills_ms.clear()
        return scheduler_output, perf_counter()

    def _finish_masks(self, begun: tuple[Any, float], masks: Any) -> None:
        if masks is None or not (step := self._step_of(begun[0])):
            return
        step.mask_ms = 1000 * (perf_counter() - begun[1])
        for name in masks.structured_output_request_ids if self._fills_ms else ():
            grammar = self._scheduler.requests[name].structured_output_request.grammar
            step.masks_ms[name] = self._fills_ms.get(id(grammar), 0.0)

    def _filled(self, begun: tuple[int, float], _: Any) -> None:
        grammar, start = begun
        self._fills_ms[grammar] = self._fills_ms.get(grammar, 0) + 1000 * (perf_counter() - start)

    def _note_compile(self, begun: tuple[str, float], _: Any) -> None:
        self._log.put(Compiled(*begun, now_ms()))

    def _compiled(self, begun: tuple[str, float], grammar: Any) -> None:
        self._note_compile(begun, grammar)
        # Several threads compile, and only one may wrap the class.
        if self._timed_classes.setdefault(type(grammar), claim := object()) is not claim:
            return
        if hasattr(grammar, method := FILL.function.partition(".")[2]):
            wrap(type(grammar), method, (_started_on, self._filled), self._log)
        else:
            tell_of_a_missing(FILL, self._log)

    def _advanced(self, start: float | None, _: Any) -> None:
        if start and self._updated:
            self._updated.advance_ms += 1000 * (perf_counter() - start)

    def _begin_update(
        self, scheduler_output: Any, model_runner_output: Any, *_: Any, **__: Any
    ) -> float:
        self._updated = step = self._step_of(scheduler_output)
        if step and scheduler_output.scheduled_spec_decode_tokens:
            step.drafts = _drafts(scheduler_output, model_runner_output)
        return now_ms()

    def _finish_update(self, start_ms: float, by_client: Any) -> None:
        if not (step := self._updated):
            return
        step.time_ms, self._updated = now_ms(), None
        step.schedule_ms += step.time_ms - start_ms - step.advance_ms
        step.tokens = {
            output.request_id: output.new_token_ids
            for outputs in by_client.values()
            for output in outputs.outputs
        }
        step.running, step.waiting = self._scheduler.get_request_counts()
        self._log.put(self._steps.pop(step.number), 200 * len(step.scheduled))
        for ended in self._ended:
            self._log.put(ended)
        self._ended.clear()

    def _end(self, request: Any, *_: Any, **__: Any) -> None:
        ended = Ended(request.request_id, now_ms(), request.status.name)
        if self._updated:
            self._ended.append(ended)
        else:
            self._log.put(ended)

    def _preempt(self, request: Any, *_: Any, **__: Any) -> None:
        self._log.put(Preempted(request.request_id, now_ms()))


def _started(*_: Any, **__: Any) -> float:
    return now_ms()


def _started_for(request: Any, *_: Any, **__: Any) -> tuple[str, float]:
    return request.request_id, now_ms()


def _started_on(grammar: Any, *_: Any, **__: Any) -> tuple[int, float]:
    return id(grammar), perf_counter()


def _started_if_constrained(request: Any, *_: Any, **__: Any) -> float | None:
    return perf_counter() if request.structured_output_request else None


def _drafts(batch: Any, output: Any) -> dict[str, tuple[int, int]]:
    """As vLLM counts them, which is before a stop cuts a round's tokens short."""
    # On the GPU, only some of the places that were scheduled may be filled and verified.
    verified = getattr(output, "num_verified_tokens_per_req", None)
    invalid = getattr(batch, "num_invalid_spec_tokens", None) or {}
    drafts = {}
    for row, name in enumerate(output.req_ids):
        if places := batch.scheduled_spec_decode_tokens.get(name):
            drafted = verified[row] if verified else len(places) - invalid.get(name, 0)
            drafts[name] = int(drafted), max(0, len(output.sampled_token_ids[row]) - 1)
    return drafts


def describe_engine(scheduler: Any, log: Log) -> EngineReady:
    config, grammars = scheduler.vllm_config, scheduler.structured_output_manager
    model, tokenizer = config.model_config, getattr(grammars, "tokenizer", None)
    pieces: list[bytes] = []
    try:
        pieces, _ = read_pieces(tokenizer)
    except Exception:
        # It may be none, or of any class that a model brings.
        log.put(Note("The tokenizer could not be read, so each token is shown as its id."))
    pieces += [b"<%d>" % token for token in range(len(pieces), model.get_vocab_size())]
    ends = model.try_get_generation_config().get("eos_token_id")
    ends = [*(ends if isinstance(ends, list) else [ends]), getattr(tokenizer, "eos_token_id", None)]
    return EngineReady(
        engine=log.name,
        rank=config.parallel_config.data_parallel_index,
        version=import_module("vllm").__version__,
        model=model.served_model_name,
        architecture=model.architecture,
        dtype=str(model.dtype).removeprefix("torch."),
        context_length=model.max_model_len,
        slots=config.scheduler_config.max_num_seqs,
        speculates=config.speculative_config is not None,
        parses_reasoning=bool(config.structured_outputs_config.reasoning_parser),
        pieces=pieces,
        eos_ids=sorted({token for token in ends if token is not None}),
    )
