"""Blame on simulated timings, and on an engine's real refusals."""

import json
from threading import Event

import numpy as np
import pytest

import tiny
from decodescope.spec.groups.grammar import Grammar
from decodescope.studies.grammar_bench.contract import ResourceLimits
from decodescope.worker.studies.grammar_bench.blame import blame
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox, Trial
from decodescope.worker.studies.grammar_bench.trial import Fed, Task
from decodescope.worker.tokenization.vocabulary import Vocabulary

INNOCENT = {name: {"type": "string", "maxLength": 5} for name in "abcdef"}
SCHEMA = {"properties": INNOCENT | {"name": {"type": "string", "pattern": "^[ab]+$"}}}


class Simulated:
    name = "simulated"

    def __init__(self, compile_ms):
        self.compile_ms = compile_ms

    def run(self, task, seconds):
        fed = Fed(None, np.array([1000.0]), None)
        return Trial(compile_ms=self.compile_ms(task.grammar.text), fed=[fed])


def culprits(sandbox, schema=SCHEMA, first=None):
    task = Task(Grammar(format="json", text=json.dumps(schema)))
    return blame(sandbox, task, first or sandbox.run(task, 99), 99, lambda *_: None).culprits


def test_it_gives_the_share_and_the_patch_and_is_not_fooled_by_a_slow_first_trial():
    priced = Simulated(lambda text: 100 if "[ab]" in text else 3)
    (culprit,) = culprits(priced, first=Trial(compile_ms=300))
    assert culprit.message.startswith(
        "`pattern` at `/properties/name` is 97% of compile time: 97.0"
    )
    assert json.loads(culprit.patched) == {"properties": INNOCENT | {"name": {"type": "string"}}}


@pytest.mark.parametrize(("pattern_ms", "expected"), [(0, []), (20, ["pattern"])])
def test_a_busy_machine_neither_makes_a_culprit_nor_hides_one(pattern_ms, expected):
    for seed in range(100):
        random = np.random.default_rng(seed)

        def compile_ms(text, random=random):
            # Half of all trials wait for a core, for several times their own length.
            return (
                3 + pattern_ms * ("[ab]" in text) + (random.random() < 0.5) * random.uniform(4, 16)
            )

        assert [culprit.keyword for culprit in culprits(Simulated(compile_ms))] == expected


def test_a_trial_that_was_cut_off_by_chance_blames_nothing():
    assert culprits(Simulated(lambda text: 3), first=Trial("timeout")) == []


def test_a_refusal_is_traced_to_all_its_keywords():
    tags = {"type": "array", "maxItems": 3}
    refused = {"tags": tags | {"uniqueItems": True}, "id": {"not": {"const": 1}}}
    vocabulary = Vocabulary.of(tiny.make_tokenizer(), (tiny.EOS,))
    with Sandbox("llguidance", vocabulary, ResourceLimits(), Event()) as sandbox:
        blamed = culprits(sandbox, {"properties": INNOCENT | refused})
        assert culprits(sandbox, {"properties": INNOCENT, "type": "thing"}) == []
    assert [(one.keyword, one.path, one.cost) for one in blamed] == [
        ("uniqueItems", "/properties/tags", "refused"),
        ("not", "/properties/id", "refused"),
    ]
    assert json.loads(blamed[0].patched) == {"properties": INNOCENT | {"tags": tags, "id": {}}}


PET = {"type": "object", "properties": {"name": {"type": "string"}}}


@pytest.mark.parametrize(
    "schema",
    [
        PET,
        {"anyOf": [PET, {"type": "null"}]},
        {"allOf": [{"$ref": "#/$defs/Pet"}], "$defs": {"Pet": PET}},
    ],
)
def test_a_schema_is_not_blamed_for_having_fields(schema):
    whole = json.dumps(schema)
    assert culprits(Simulated(lambda text: 100 if text == whole else 3), schema) == []


def test_the_patch_for_one_of_keeps_its_branches():
    (culprit,) = culprits(Simulated(lambda text: 100 if "oneOf" in text else 3), {"oneOf": [PET]})
    assert json.loads(culprit.patched) == {"anyOf": [PET]} and "`anyOf` in its" in culprit.message
