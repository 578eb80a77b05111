"""After a run, times its masks with the engines of other stacks."""

import numpy as np

from decodescope.analysis.tokens.stack_costs import COMPARED_STACKS
from decodescope.grammar.engines import why_engine_missing
from decodescope.session.records import RowsByRequest, Table, make_rows
from decodescope.spec.own_settings import request_grammars
from decodescope.spec.run_spec import RunSpec
from decodescope.stacks.facts import engine_of
from decodescope.studies.grammar_bench.spec import ResourceLimits
from decodescope.worker.job import Job
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox
from decodescope.worker.studies.grammar_bench.trial import Task
from decodescope.worker.tokenization.vocabulary import Vocabulary

_LIMITS = ResourceLimits(seconds=3)
_MOST_TOKENS = 2000


def time_other_stacks(spec: RunSpec, vocabulary: Vocabulary, tokens: Table, job: Job) -> None:
    """Each engine runs in a process of its own, since a hard grammar can hang it."""
    if not (grammar := spec.grammar) or list(request_grammars(spec)) != [grammar]:
        return
    outputs, room = [], _MOST_TOKENS
    for own in RowsByRequest(tokens, len(spec.all_prompts)):
        # The engine is also asked for the mask after the last token that it is fed.
        if len(own) and room > 0:
            outputs.append(tokens["id"][own][:room].tolist()[:-1])
            room -= len(own)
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
