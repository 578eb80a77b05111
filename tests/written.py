"""Sessions on paper whose one output is a given text, under a given grammar."""

import json
import re
from dataclasses import replace

import numpy as np

from decodescope.analysis.findings import findings
from decodescope.spec.resolving import changed
from paper import paper_session

# A patch changes what may be generated, and its advice must say how.
PATCH_EFFECTS = (
    "then accepts fewer",
    "Only the declared keys",
    "to allow longer strings",
    "generated in the new order",
    "can now enforce it",
    "match what the engine enforces",
)


def written(text, grammar=None, finish="eos", wanted=None, **changes):
    """`grammar` is a schema, or a format and a text. `text` may be a list of its tokens.

    `wanted` gives the token that the model preferred, by position. Without it there are no probes.
    """
    pieces = re.findall(r" ?[^\W\d]+|.", text, re.DOTALL) if isinstance(text, str) else text
    extra = list((wanted or {}).values())
    whole = paper_session([piece.encode() for piece in pieces + extra])
    session = paper_session([piece.encode() for piece in pieces], finish=finish, grammar=True)
    for table in ("vocabulary", "vocabulary_bytes"):
        session.tables[table] = whole.tables[table]
    for position, token in zip(wanted or (), whole.tokens["id"][len(pieces) :], strict=True):
        session.probes["wanted_id"][position] = token
        session.probes["best_logprob"][position] = np.log(0.7)
    if wanted is None:
        session.tables["probes"] = session.tables["probes"][:0]
    if isinstance(grammar, dict):
        grammar = "json", json.dumps(grammar)
    own = grammar and {"format": grammar[0], "text": grammar[1]}
    spec = changed(session.info.spec, {"grammar": own} | changes)
    return replace(session, info=session.info.model_copy(update={"spec": spec}))


def kinds(session):
    return [finding.kind for finding in findings(session)]


def only_finding(session, kind):
    assert kinds(session) == [kind]
    (finding,) = findings(session)
    if finding.patched:
        # The first variant is the patch, and it applies.
        tried = changed(session.info.spec, next(iter(finding.variants.values())))
        assert tried.grammar.text == finding.patched != session.info.spec.grammar.text
        assert finding.changes_text and any(effect in finding.advice for effect in PATCH_EFFECTS)
    return finding
