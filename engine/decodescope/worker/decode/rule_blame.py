"""After a run whose GBNF was costly, finds the rules to blame by timing rewrites of them."""

from contextlib import suppress

from decodescope.analysis.findings.speed import grammar_cost_findings
from decodescope.errors import DecodescopeError
from decodescope.grammar.gbnf.active_rules import rule_lines
from decodescope.session.records import partial_rows, rows_of
from decodescope.session.session import Session
from decodescope.spec.own_settings import request_grammars
from decodescope.spec.run_spec import RunSpec
from decodescope.studies.grammar_bench.contract import GrammarBenchSpec, KeptRewrite
from decodescope.studies.grammar_bench.own_run import own_run
from decodescope.worker.job import EngineJob
from decodescope.worker.studies.grammar_bench.optimising import optimise
from decodescope.worker.tokenization.vocabulary import Vocabulary


def can_blame_rules(spec: RunSpec) -> bool:
    is_gbnf = bool(spec.grammar and spec.grammar.format == "gbnf")
    return is_gbnf and spec.detail == "full" and list(request_grammars(spec)) == [spec.grammar]


def blame_rules(session: Session, vocabulary: Vocabulary, job: EngineJob) -> None:
    """It is the optimiser's own search, so that what is advised is what the optimiser finds."""
    grammar = session.info.spec.grammar
    assert grammar
    if not any(grammar_cost_findings(session)) or not (run := own_run(session, grammar)):
        return
    spec = GrammarBenchSpec(
        grammar=grammar, tokenizer=session.info.spec.model, own_run=run, optimize=True
    )
    # A grammar that cannot be optimised has still run.
    with suppress(DecodescopeError):
        rewrites = optimise(spec, vocabulary, job, checks_result=False).rewrites
        lines = rule_lines(grammar.text)
        records = [
            {
                "kind": rewrite.kind,
                "rule": rule,
                "line": lines[rule][0] if rule else -1,
                "saved_share": rewrite.saved_share,
            }
            for rewrite in rewrites
            if rewrite.saved_share
            for rule in _users_rules(rewrite, lines) or [""]
        ]
        job.record(
            {"rewrites": rows_of("rewrites", records) if records else partial_rows("rewrites")}
        )


def _users_rules(rewrite: KeptRewrite, lines: dict[str, tuple[int, int]]) -> list[str]:
    """A rule that an earlier rewrite added is named after the user's rule that it serves."""
    owners = []
    for name in rewrite.rules if rewrite.needs_each_rule else ():
        owner = name
        while owner not in lines:
            owner = owner.rpartition("-")[0]
        owners.append(owner)
    return list(dict.fromkeys(owners))
