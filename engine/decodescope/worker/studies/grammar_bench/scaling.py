"""How an engine's costs grow with the vocabulary and with the grammar."""

import json
import random
from collections.abc import Callable
from string import ascii_lowercase

import numpy as np

from decodescope.spec.groups.grammar import Grammar
from decodescope.studies.grammar_bench.contract import ScalingCurve, ScalingPoint
from decodescope.worker.studies.grammar_bench.budget import Budget
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox, Trial
from decodescope.worker.studies.grammar_bench.trial import Task
from decodescope.worker.tokenization.vocabulary import Vocabulary

_ALTERNATIVES = (30, 100, 300, 1000, 3000, 10_000)
_TEXT_BYTES = 160
_POINT_SECONDS = 5


def over_vocabulary(
    open_sandbox: Callable[[Vocabulary], Sandbox],
    grammar: Grammar,
    text: bytes,
    whole: Vocabulary,
    budget: Budget,
) -> ScalingCurve:
    """The user's grammar, on the first eighth, quarter and half of the tokens, and on all."""
    points = []
    for size in sorted({max(300, len(whole) // part) for part in (8, 4, 2, 1)}):
        vocabulary = whole.shrunk(size)
        task = Task(grammar, (vocabulary.longest_matches(text[:_TEXT_BYTES]),), time_states=True)
        with open_sandbox(vocabulary) as sandbox:
            points.append(_point(len(vocabulary), budget.run(sandbox, task, _POINT_SECONDS)))
        if points[-1].status != "ok":
            break
    return _curve(points)


def over_grammar(
    sandbox: Sandbox, like: Grammar, vocabulary: Vocabulary, budget: Budget
) -> ScalingCurve:
    """A choice among ever more words, in the format of the user's grammar."""
    chance, points = random.Random(0), []
    for count in _ALTERNATIVES:
        words = ["".join(chance.choices(ascii_lowercase, k=8)) for _ in range(count)]
        quoted = " | ".join(map(json.dumps, words))
        schema = {"enum": [f" {word}" for word in words]}
        tag = {"begin": "<w>", "schema": schema, "end": "</w>"}
        tags = {"type": "structural_tag", "structures": [tag], "triggers": ["<w>"]}
        text, sentence = {
            "json": (json.dumps(schema), f'" {words[0]}"'),
            "structural_tag": (json.dumps(tags), f'<w>" {words[0]}"</w>'),
            "gbnf": (f'root ::= " " ({quoted})', f" {words[0]}"),
            "lark": (f'start: " " WORD\nWORD: {quoted}', f" {words[0]}"),
            "regex": (f" ({'|'.join(words)})", f" {words[0]}"),
        }[like.format]
        # Byte by byte, so that a state is copied while every word is still open.
        tokens = [
            token
            for byte in sentence.encode()
            for token in vocabulary.longest_matches(bytes([byte]))
        ]
        task = Task(like.model_copy(update={"text": text}), (tokens,), time_states=True)
        points.append(_point(count, budget.run(sandbox, task, _POINT_SECONDS)))
        if points[-1].status != "ok":
            break
    return _curve(points)


def _point(size: int, trial: Trial) -> ScalingPoint:
    def mean(times: list[float]) -> float | None:
        return float(np.mean(times)) if times and trial.status == "ok" else None

    return ScalingPoint(
        size=size,
        status=trial.status,
        compile_ms=trial.compile_ms,
        mask_us=mean(trial.mask_us),
        fork_us=mean(trial.states["fork"]),
    )


def _curve(points: list[ScalingPoint]) -> ScalingCurve:
    def exponent(cost: str) -> float | None:
        """The slope on log axes over the largest three sizes, where fixed costs matter least."""
        known = [(point.size, value) for point in points if (value := getattr(point, cost))][-3:]
        if len(known) < 3:
            return None
        sizes, costs = np.log(known).T
        return float(np.polyfit(sizes, costs, 1)[0])

    return ScalingCurve(
        points=points, mask_exponent=exponent("mask_us"), fork_exponent=exponent("fork_us")
    )
