"""Finds the keywords for which an engine refuses a schema, by compiling it without them."""

from threading import Event

from decodescope.grammar.patches.keywords import drop, drop_advice, holds_fields, keywords_of
from decodescope.grammar.patches.parts import Schema
from decodescope.spec.groups.grammar import Grammar
from decodescope.studies.grammar_bench.result import Blame, Culprit
from decodescope.studies.grammar_bench.spec import ResourceLimits
from decodescope.worker.studies.grammar_bench.budget import Budget
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox
from decodescope.worker.studies.grammar_bench.trial import Task
from decodescope.worker.tokenization.vocabulary import Vocabulary

QUICK_LOOK = ResourceLimits(seconds=3)
_NAMED = 3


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
