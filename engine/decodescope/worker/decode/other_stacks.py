"""After a run, times its masks with the engines of other stacks."""

import numpy as np

from decodescope.analysis.tokens.stack_costs import COMPARED_STACKS
from decodescope.grammar.engines import why_engine_missing
from decodescope.session.records import RowsByRequest, Table, make_rows
from decodescope.spec.own_settings import request_grammars
from decodescope.spec.run_spec import RunSpec
from decodescope.stacks.facts import engine_of
from decodescope.studies.grammar_bench.contract import ResourceLimits
from decodescope.worker.job import EngineJob
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox
from decodescope.worker.studies.grammar_bench.trial import Task
from decodescope.worker.tokenization.vocabulary import Vocabulary

_LIMITS = ResourceLimits(seconds=3)
_MOST_TOKENS = 2000


def times_other_stacks(spec: RunSpec, is_on_llama_cpp: bool) -> bool:
    if not spec.grammar or spec.grammar.other_stacks == "off":
        return False
    return spec.grammar.other_stacks == "on" or (is_on_llama_cpp and spec.detail == "full")


def time_other_stacks(spec: RunSpec, vocabulary: Vocabulary, tokens: Table, job: EngineJob) -> None:
    """Each engine runs in a process of its own, since a hard grammar can hang it."""
    if not (grammar := spec.grammar) or list(request_grammars(spec)) != [grammar]:
        return
    outputs, room = [], _MOST_TOKENS
    for rows in RowsByRequest(tokens, len(spec.all_prompts)):
        # The engine is also asked for the mask after the last token that it is fed.
        if len(rows) and room > 0:
            outputs.append(tokens["id"][rows][:room].tolist()[:-1])
            room -= len(rows)
    engines = (engine_of(stack, grammar.format, grammar.text) for stack in COMPARED_STACKS)
    for engine in dict.fromkeys(filter(None, engines)):
        if why_engine_missing(engine):
            continue
        job.progress(f"Timing the same masks on {engine}")
        with Sandbox(engine, vocabulary, _LIMITS, job.stop) as sandbox:
            times = np.array(sandbox.run(Task(grammar, tuple(outputs))).mask_us or [np.nan]) / 1000
        job.record(
            {"other_masks": make_rows("other_masks", len(times), engine=engine, mask_ms=times)}
        )
