import math
import re
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from decodescope.analysis.report import session_report
from decodescope.analysis.requests.outputs import request_reports
from decodescope.analysis.tokens.strategy import strategy_report
from decodescope.session.records import GrammarCheck
from decodescope.spec.groups.sampling import Sampling
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.grammars.cursor import Cursor
from decodescope.worker.grammars.protocols import Matcher
from decodescope.worker.requests.position import positions_of
from decodescope.worker.requests.request import RunningRequest
from decodescope.worker.sampling.masks import Masks
from decodescope.worker.sampling.stage import Sampler
from decodescope.worker.sampling.strategies import FullMaskReplay, make_strategy
from decodescope.worker.tokenization.encoding import Encoded
from decodescope.worker.tokenization.vocabulary import Vocabulary
from in_process import run_here

LAZY = ["sample-first", "truncate-first"]
CLOCK = SimpleNamespace(host=nullcontext, device=lambda *_: nullcontext(), wait=lambda: None)
DRAWS = 4000


class Forbids(Matcher):
    """A matcher that counts its full masks."""

    def __init__(self, tokens, width):
        self.allowed, self.masks = ~np.isin(np.arange(width), tokens), 0

    def fill_mask(self, mask):
        self.masks += 1
        bits = np.packbits(self.allowed, bitorder="little")
        mask.view(np.uint8)[: len(bits)] = bits

    def allows(self, tokens):
        return self.allowed[tokens].tolist()

    def rollback(self, count):
        pass

    def is_complete(self):
        return False


def set_up(name, probabilities, forbidden, **sampling):
    vocabulary = Vocabulary([b"x"] * len(probabilities), frozenset(), ())
    matcher, spec = Forbids(forbidden, len(vocabulary)), RunSpec(sampling=Sampling(**sampling))
    requests = [
        RunningRequest(
            n,
            spec,
            n,
            Encoded(np.zeros(1, int)),
            vocabulary,
            None,
            Cursor(matcher, vocabulary, True),
        )
        for n in range(DRAWS)
    ]
    masks = Masks(None, vocabulary, DRAWS, host := torch.device("cpu"))
    logits = torch.tensor(probabilities).log().expand(DRAWS, -1)
    return (
        make_strategy(name, Sampler(spec, None, host, host), masks),
        logits,
        positions_of(requests),
        matcher,
    )


@pytest.mark.parametrize(
    ("name", "forbidden", "expected", "miss_rate", "shift"),
    [
        ("mask-first", [0], [0, 0.6, 0.4, 0], 1, 0),
        ("sample-first", [0], [0, 27 / 35, 8 / 35, 0], 4 / 7, 6 / 35),
        ("truncate-first", [0], [0, 1, 0, 0], 0, 0.4),
        ("truncate-first", [0, 1], [0, 0, 2 / 3, 1 / 3], 1, 0),
    ],
)
def test_each_draws_from_the_distribution_on_paper(name, forbidden, expected, miss_rate, shift):
    strategy, logits, places, matcher = set_up(name, [0.4, 0.3, 0.2, 0.1], forbidden, top_k=2)
    counts = strategy(logits, places, CLOCK).tokens.bincount(minlength=4).tolist()
    for count, p in zip([*counts, matcher.masks], [*expected, miss_rate], strict=True):
        assert abs(count - DRAWS * p) <= 5 * math.sqrt(DRAWS * p * (1 - p))
    places[0].request.prompt = Encoded(np.zeros(1, int), forced=np.array([2]))
    later = FullMaskReplay(strategy)(logits[:1], places[:1], CLOCK)
    assert later.draw.distribution.probabilities[0].tolist() == pytest.approx(expected, abs=1e-6)
    assert later.shift.item() == pytest.approx(shift, abs=1e-6)


def test_too_many_survivors_are_checked_by_the_full_mask():
    weights = np.linspace(2, 1, 600).tolist()
    strategy, logits, places, _ = set_up("truncate-first", weights, range(200), top_k=300)
    assert set(strategy(logits, places, CLOCK).tokens.tolist()) == set(range(200, 300))
    assert {place.check for place in places} == {GrammarCheck.TOO_MANY}


@pytest.mark.parametrize("strategy", LAZY)
def test_greedy_runs_equal_mask_first_and_are_filled_in_afterwards(run, engine_name, strategy):
    grammar = {"format": "json", "text": '{"type": "string"}', "engine": engine_name}
    common = {"prompts": ["a", "bb", "ccc"], "batch_size": 2, "sampling": {"temperature": 0}}
    masked, lazy = (
        run(grammar=grammar | {"strategy": name}, **common) for name in ("mask-first", strategy)
    )
    assert lazy.tokens["id"].tolist() == masked.tokens["id"].tolist()
    live = lazy.tables["probes"]
    assert (live["allowed_count"] == -1).all() and np.isnan(live["allowed_logprob"]).all()
    assert lazy.probes["allowed_count"].tolist() == masked.probes["allowed_count"].tolist()
    assert lazy.probes["allowed_logprob"] == pytest.approx(masked.probes["allowed_logprob"])
    # A greedy miss is a token that was not the model's first choice.
    report = strategy_report(lazy)
    assert 0 < report.misses == (masked.probes["rank"] > 1).sum() < len(lazy.tokens)
    assert report.shift_max == 0 and report.mask_first_ms > 0


@pytest.mark.parametrize("strategy", LAZY)
def test_no_full_mask_is_computed_on_the_clock_but_for_a_miss(
    monkeypatch, tiny_spec, device, strategy
):
    compute, masked = Masks.compute, []
    monkeypatch.setattr(
        Masks, "compute", lambda self, them: (masked.extend(them), compute(self, them))
    )
    grammar = {"format": "regex", "text": "[ -~]{20}", "strategy": strategy}
    spec = tiny_spec(grammar=grammar, sampling={"top_k": 2}, detail="timing", device=device)
    session = run_here(spec)
    assert re.fullmatch("[ -~]{20}", request_reports(session)[0].text)
    figures = session_report(session)["grammar"]
    timed = sum(place.request.spec.grammar.text == spec.grammar.text for place in masked)
    assert 0 < timed == figures["strategy"]["misses"] < 21
    assert figures["strategy"]["saved_ms"] is figures["distortion"] is None


def test_a_stage_that_most_steps_skip_is_averaged_over_all_on_every_clock(run):
    grammar = {"format": "regex", "text": "[ -~]{20}", "strategy": "sample-first"}
    session = run(grammar=grammar)
    wall = session.steps["mask_apply_wall_ms"][1:]
    assert 0 < np.isnan(wall).sum() < len(wall)
    figures = session_report(session)["stages"]["mask_apply"]
    assert figures["wall_mean_ms"] == pytest.approx(np.nansum(wall) / len(wall))
