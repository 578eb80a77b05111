"""Finds a schema's costly or refused keywords by experiment: drop them, and try it again.

The schema is timed alternately with and without a keyword. The saving must hold between the best
times, and in most rounds. If time runs out before that, only a very large saving is named. Any
schema is cheap without its fields, so a keyword that holds fields is never dropped.
"""

import time
from collections import Counter
from threading import Event
from typing import NamedTuple

from decodescope.formatting import format_duration
from decodescope.grammar.patches.keywords import (
    Keyword,
    drop,
    drop_advice,
    holds_fields,
    keywords_of,
)
from decodescope.grammar.patches.parts import Schema
from decodescope.spec.groups.grammar import Grammar
from decodescope.studies.grammar_bench.contract import Blame, Culprit, ResourceLimits
from decodescope.worker.models.progress import OnProgress
from decodescope.worker.studies.grammar_bench.budget import Budget
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox, Trial
from decodescope.worker.studies.grammar_bench.trial import Task
from decodescope.worker.tokenization.vocabulary import Vocabulary

# Smaller savings are within the noise of a busy machine.
_MIN_SHARE = 0.4
_MIN_MS = 2.0
# A suspect is timed in turns with the whole schema: at least so often, and then for so long.
_MIN_ROUNDS, _MAX_ROUNDS, _ROUNDS_SECONDS = 2, 12, 4
_WINS = 0.75
_SECOND_LOOKS, _SHORT_MS = 3, 250
# A saving this large stands even if no time is left to confirm it.
_SURE_SHARE, _SURE_MS = 0.75, 500
QUICK_LOOK = ResourceLimits(seconds=3)
_NAMED = 3


class Costs(NamedTuple):
    compile: float
    mask: float
    mask_count: int


class Saving(NamedTuple):
    cost: str
    saved_ms: float
    share: float


def blame(sandbox: Sandbox, task: Task, first: Trial, seconds: float, report: OnProgress) -> Blame:
    """`first` is the whole schema's trial. The experiments take at most `seconds` in all."""
    if first.status == "refused":
        return refused_keywords(sandbox, task.grammar, seconds)
    budget, count = Budget(seconds), len(_suspects(Schema(task.grammar.text)))
    task = task._replace(keep_masks=False, time_states=False)
    whole = _costs(first)
    culprits: list[Culprit] = []
    tried = 0
    while tried < count and not budget.is_spent:
        schema = Schema(task.grammar.text)
        keyword = _suspects(schema)[tried]
        name, path, advice = keyword.name, schema.pointer(keyword.part), drop_advice(keyword)
        tried += 1
        # A container is blamed only where nothing inside it is.
        if any(
            f"{culprit.path}/".startswith(f"{path.rstrip('/')}/{name}/") for culprit in culprits
        ):
            continue
        report(f"{sandbox.name}: without {name} at {path}", tried / count)
        drop(keyword)
        patched = schema.patched_text()
        variant = task._replace(grammar=task.grammar.model_copy(update={"text": patched}))
        # Where the whole schema was cut off, most of these will be too.
        without = _costs(budget.run(sandbox, variant, seconds if whole else seconds / 4))
        if not without and budget.is_spent:
            tried -= 1
        if without and not whole and not culprits:
            # It may have been cut off only because the machine was busy then.
            whole = _costs(budget.run(sandbox, task))
        if without and not whole:
            culprits.append(_past_the_limit(name, path, patched, advice, without))
        elif without and whole:
            whole, savings = _confirm(sandbox, task, variant, whole, without, budget)
            culprits += (_costly(name, path, patched, advice, saving) for saving in savings)
    culprits.sort(key=lambda culprit: -(culprit.saved_ms or 0))
    return Blame(culprits=culprits, tried=tried, keywords=count)


def _suspects(schema: Schema) -> list[Keyword]:
    return [keyword for keyword in keywords_of(schema) if not holds_fields(keyword)]


def _confirm(
    sandbox: Sandbox, task: Task, variant: Task, whole: Costs, without: Costs, budget: Budget
) -> tuple[Costs, list[Saving]]:
    """The whole schema's best costs so far, and the savings that noise cannot explain.

    Noise only adds time, so each side is judged by its best. As a control against drift, the
    whole schema runs before and after the variant, and in most rounds must be slower both times.
    """
    # One wait for a core would hide the saving of a short trial.
    for _ in range(_SECOND_LOOKS if whole.compile + whole.mask < _SHORT_MS else 0):
        if not _savings(whole, without) and max(whole.compile, whole.mask) >= _MIN_MS:
            without = _least(without, _costs(budget.run(sandbox, variant)) or without)
    deadline, rounds = time.monotonic() + _ROUNDS_SECONDS, 0
    savings, wins = _savings(whole, without), Counter[str]()
    before = _costs(budget.run(sandbox, task)) if savings else None
    while savings and rounds < (_MAX_ROUNDS if time.monotonic() < deadline else _MIN_ROUNDS):
        between, after = (_costs(budget.run(sandbox, one)) for one in (variant, task))
        if not (before and between and after):
            return whole, list(filter(_is_sure, savings)) if budget.is_spent else []
        around = _least(before, after)
        whole, without = _least(whole, around), _least(without, between)
        savings = _savings(whole, without)
        wins.update(cost for cost, *_ in savings if getattr(between, cost) < getattr(around, cost))
        before, rounds = after, rounds + 1
    return whole, [saving for saving in savings if wins[saving.cost] >= _WINS * rounds]


def _is_sure(saving: Saving) -> bool:
    return saving.share >= _SURE_SHARE and saving.saved_ms >= _SURE_MS


def _costs(trial: Trial) -> Costs | None:
    if trial.status != "ok" or trial.compile_ms is None:
        return None
    return Costs(trial.compile_ms, sum(trial.mask_us) / 1000, len(trial.mask_us))


def _least(costs: Costs, again: Costs) -> Costs:
    return Costs(min(costs.compile, again.compile), min(costs.mask, again.mask), costs.mask_count)


def _savings(whole: Costs, without: Costs) -> list[Saving]:
    """Each cost that fell clearly."""
    costs = {"compile": (whole.compile, without.compile)}
    # An engine that now rejects the text earlier has only computed fewer masks.
    if without.mask_count >= whole.mask_count:
        costs["mask"] = whole.mask, without.mask
    return [
        Saving(cost, before - after, 1 - after / before)
        for cost, (before, after) in costs.items()
        if before - after >= max(_MIN_MS, _MIN_SHARE * before)
    ]


def _costly(keyword: str, path: str, patched: str, advice: str, saving: Saving) -> Culprit:
    message = (
        f"`{keyword}` at `{path}` is {saving.share:.0%} of {saving.cost} time: "
        f"{format_duration(saving.saved_ms)}. {advice}"
    )
    return Culprit(keyword=keyword, path=path, message=message, patched=patched, **saving._asdict())


def _past_the_limit(keyword: str, path: str, patched: str, advice: str, without: Costs) -> Culprit:
    message = (
        f"`{keyword}` at `{path}` is why the engine hit the limit. The compile can take just "
        f"{format_duration(without.compile)}. {advice}"
    )
    return Culprit(keyword=keyword, path=path, cost="limit", message=message, patched=patched)


def why_refused(grammar: Grammar, vocabulary: Vocabulary, stop: Event) -> str:
    """For a run whose engine has refused the grammar. Empty if no keyword is to blame."""
    if grammar.format != "json":
        return ""
    with Sandbox(grammar.chosen_engine, vocabulary, QUICK_LOOK, stop) as sandbox:
        culprits = refused_keywords(sandbox, grammar, QUICK_LOOK.seconds).culprits
    if not culprits:
        return ""
    named = [f"`{culprit.keyword}` at `{culprit.path}`" for culprit in culprits[:_NAMED]]
    named += [f"{len(culprits) - _NAMED:,} more"] if len(culprits) > _NAMED else []
    how = " `decodescope grammar FILE --blame --json` gives that schema."
    return (
        f"It compiles the schema without {' and '.join(named)}, but that schema accepts more "
        f"values.{how if culprits[0].patched else ''}"
    )


def refused_keywords(sandbox: Sandbox, grammar: Grammar, seconds: float) -> Blame:
    """Each culprit's patch lacks all the culprits, since the engine takes no other."""
    schema, budget = Schema(grammar.text), Budget(seconds)
    keywords = keywords_of(schema)

    def text_without(indices: list[int]) -> str:
        patched = Schema(grammar.text)
        droppable = keywords_of(patched)
        for index in indices:
            drop(droppable[index])
        return patched.patched_text()

    def compiles_without(indices: list[int]) -> bool:
        task = Task(grammar.model_copy(update={"text": text_without(indices)}))
        status = budget.run(sandbox, task).status
        if status == "timeout":
            raise TimeoutError
        return status == "ok"

    def needed(gone: list[int], suspects: list[int]) -> list[int]:
        """The fewest suspects that must go too, by halving. It compiles without all of both."""
        if compiles_without(gone):
            return []
        if len(suspects) == 1:
            return suspects
        # Containers come last, and are put back first: one is blamed only if nothing in it is.
        inner, outer = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        outer = needed(gone + inner, outer)
        return needed(gone + outer, inner) + outer

    try:
        everything = list(range(len(keywords)))
        can_mend = bool(keywords) and compiles_without(everything)
        guilty = needed([], everything) if can_mend else []
    except TimeoutError:
        return Blame(culprits=[], tried=0, keywords=len(keywords))
    deletes_fields = any(holds_fields(keywords[index]) for index in guilty)
    patched, culprits = None if deletes_fields else text_without(guilty), []
    for keyword in (keywords[index] for index in guilty):
        name, path = keyword.name, schema.pointer(keyword.part)
        message = f"`{name}` at `{path}` is not supported. {drop_advice(keyword)}"
        culprits.append(
            Culprit(keyword=name, path=path, cost="refused", message=message, patched=patched)
        )
    return Blame(culprits=culprits, tried=len(keywords), keywords=len(keywords))
