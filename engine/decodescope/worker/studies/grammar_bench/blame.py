"""Finds a schema's costly keywords by experiment: drop one, and time it again."""

import copy
import json
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from decodescope.formatting import format_duration
from decodescope.studies.grammar_bench.result import Blame, Culprit
from decodescope.worker.models.progress import OnProgress
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox, Trial
from decodescope.worker.studies.grammar_bench.trial import Task

# Dropping one of these only widens the schema, so the same tokens still fit. Likely ones first.
_KEYWORDS = (
    *("pattern", "maxLength", "format", "minLength", "maxItems", "minItems", "enum"),
    *("patternProperties", "propertyNames", "multipleOf", "minimum", "maximum"),
    *("exclusiveMinimum", "exclusiveMaximum", "oneOf", "anyOf", "allOf", "properties"),
)
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_NESTED_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
# Smaller savings are within the noise of a busy machine.
_MIN_SHARE = 0.4
_MIN_MS = 2.0
_CONFIRMATIONS = 2
_SLOW_MS = 3000


def keyword_paths(schema: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], str]]:
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from keyword_paths(item, (*path, index))
    if not isinstance(schema, dict):
        return
    yield from ((path, keyword) for keyword in _KEYWORDS if keyword in schema)
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            for name, item in value.items():
                yield from keyword_paths(item, (*path, keyword, name))
        elif keyword in _NESTED_SCHEMAS:
            yield from keyword_paths(value, (*path, keyword))


def relaxed(schema: Any, path: tuple[Any, ...], keyword: str) -> Any:
    node = schema = copy.deepcopy(schema)
    for part in path:
        node = node[part]
    del node[keyword]
    if keyword in ("properties", "patternProperties"):
        node.pop("additionalProperties", None)
    return schema


class Costs(NamedTuple):
    compile: float
    mask: float
    mask_count: int


def blame(sandbox: Sandbox, task: Task, first: Trial, seconds: float, report: OnProgress) -> Blame:
    """`first` is the whole schema's trial. New experiments are begun for `seconds`."""
    schema, deadline = json.loads(task.grammar.text), time.monotonic() + seconds
    task = task._replace(keep_masks=False, time_states=False)
    keywords = sorted(keyword_paths(schema), key=lambda entry: _KEYWORDS.index(entry[1]))
    whole = _costs(first)
    culprits: list[Culprit] = []
    tried = 0
    for path, keyword in keywords:
        if time.monotonic() > deadline:
            break
        tried += 1
        pointer = "/" + "/".join(str(part).replace("~", "~0").replace("/", "~1") for part in path)
        # A container is blamed only where nothing inside it is.
        if any(
            f"{culprit.path}/".startswith(f"{pointer.rstrip('/')}/{keyword}/")
            for culprit in culprits
        ):
            continue
        report(f"{sandbox.name}: without {keyword} at {pointer}", tried / len(keywords))
        text = json.dumps(relaxed(schema, path, keyword))
        variant = task._replace(grammar=task.grammar.model_copy(update={"text": text}))
        # Where the whole schema was cut off, most of these will be too.
        without = _costs(sandbox.run(variant, seconds if whole else seconds / 4))
        if without and not whole:
            culprits.append(_past_the_limit(keyword, pointer, without))
        elif without and whole:
            # A machine's speed drifts, so a saving counts only if it comes back in turns.
            for _ in range(_CONFIRMATIONS if whole.compile + whole.mask < _SLOW_MS else 0):
                if _savings(whole, without):
                    whole = _least(whole, _costs(sandbox.run(task, seconds)))
                    without = _least(without, _costs(sandbox.run(variant, seconds)))
            culprits += (_costly(keyword, pointer, *saving) for saving in _savings(whole, without))
    culprits.sort(key=lambda culprit: -(culprit.saved_ms or 0))
    return Blame(culprits=culprits, tried=tried, keywords=len(keywords))


def _costs(trial: Trial) -> Costs | None:
    if trial.status != "ok" or trial.compile_ms is None:
        return None
    return Costs(trial.compile_ms, sum(trial.mask_us) / 1000, len(trial.mask_us))


def _least(costs: Costs, again: Costs | None) -> Costs:
    again = again or costs
    return Costs(min(costs.compile, again.compile), min(costs.mask, again.mask), costs.mask_count)


def _savings(whole: Costs, without: Costs) -> list[tuple[str, float, float]]:
    """Each cost that fell clearly, with the milliseconds and the share saved."""
    costs = {"compile": (whole.compile, without.compile)}
    # An engine that now rejects the text earlier has only computed fewer masks.
    if without.mask_count >= whole.mask_count:
        costs["mask"] = whole.mask, without.mask
    return [
        (cost, before - after, 1 - after / before)
        for cost, (before, after) in costs.items()
        if before - after >= max(_MIN_MS, _MIN_SHARE * before)
    ]


def _costly(keyword: str, path: str, cost: str, saved_ms: float, share: float) -> Culprit:
    message = f"`{keyword}` at `{path}` is {share:.0%} of {cost} time: {format_duration(saved_ms)}."
    return Culprit(
        keyword=keyword, path=path, cost=cost, share=share, saved_ms=saved_ms, message=message
    )


def _past_the_limit(keyword: str, path: str, without: Costs) -> Culprit:
    message = (
        f"`{keyword}` at `{path}` is why it was cut off. Without it, the compile takes "
        f"{format_duration(without.compile)}."
    )
    return Culprit(keyword=keyword, path=path, cost="limit", message=message)
