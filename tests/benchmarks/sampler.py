"""Our sampler against others, the verifier's own cost, and how often it fails a perfect sampler."""

import time

import numpy as np
import torch

from benchmarks.common import Row, alternate, ratio
from decodescope.sampling.order import full_order
from decodescope.sampling.samplers import (
    OURS,
    SAMPLER_STAGES,
    SamplingParams,
    rule_of,
    why_sampler_missing,
)
from decodescope.sampling.stages import ChainParams, History
from decodescope.studies.sampler_check.cases import after_further_stages, make_case
from decodescope.studies.sampler_check.contract import SamplerCheckSpec
from decodescope.studies.sampler_check.judging.independence import CLASSES, dependences
from decodescope.studies.sampler_check.judging.judge import Judge
from decodescope.studies.sampler_check.suite import built_in_cases
from decodescope.worker.device import synchronise
from decodescope.worker.sampling.function import load_sampler
from decodescope.worker.studies.sampler_check.check import check_sampler
from in_process import LocalJob
from reference_chain import probabilities

_SETTINGS = {
    "top-k 50, top-p 0.9": (SamplingParams(1, 50, 0.9), 10),
    "top-p 0.9": (SamplingParams(top_p=0.9), 3),
}
_RUNS = 20_000
_DEFAULT_RUNS = 3000


def rows(device):
    rival = "transformers" if device == "cpu" else "flashinfer"
    for name, (params, target) in {} if why_sampler_missing(rival) else _SETTINGS.items():
        for width in (49_152, 128_256):
            for batch in (1, 64):
                gain = _against(rival, torch.device(device), params, batch, width)
                least = target if device == "cpu" else 1
                figure = f"Our sampler against {rival}: {name}, {width // 1000}k, batch {batch}"
                yield Row(figure, f"at least {least}×", gain.times(), gain.within(low=least))
    wide = make_case(
        [""] * 4, 3 * np.random.default_rng(0).normal(size=(4, 49_152)), {"top_p": [0.9]}
    )
    for name, cases in (
        ("the built-in rows", built_in_cases({})),
        ("four rows of 49k, for 20 s", [wide]),
    ):
        job = LocalJob()
        job.send = lambda *_: None
        found = check_sampler(SamplerCheckSpec(device=device, seconds=20), cases, job)
        share = found["counting_and_judging_ms"] / found["sampler_ms"]
        yield Row(
            f"Counting and judging against sampling: {name}",
            "under 10%",
            f"{share:.1%}",
            share < 0.1,
        )
    yield from _false_alarms()
    yield from _false_alarms_by_default()


def _against(rival, device, params, batch, width):
    logits = 3 * torch.randn(batch, width, device=device)
    settings = params._asdict() | {"generator": torch.Generator(device)}

    def timer(name):
        sample, calls = load_sampler(name, SAMPLER_STAGES, device), 10 if batch == 1 else 1

        def seconds():
            start = time.perf_counter()
            for _ in range(calls):
                sample(logits, **settings)
            synchronise(device)
            return time.perf_counter() - start

        return seconds

    return ratio(*alternate(timer(rival), timer(OURS), pairs=9))


def _false_alarms():
    """numpy's multinomial is the perfect sampler. Each run has new rows and a new seed."""
    failed = 0
    for seed in range(_RUNS):
        random = np.random.default_rng(seed)
        draws, width = random.choice([2000, 50_000, 500_000]), random.choice([5, 50, 5000])
        failures = []
        for spread in (0.1, 1, 3, 6):
            logits = random.normal(0, spread, width).astype(np.float32)
            p = np.exp(logits.astype(float))
            judge = Judge(logits, SamplingParams(), rule_of(OURS), row_count=4)
            failures += judge.row("", random.multinomial(draws, p / p.sum())).failures
        failed += bool(failures)
    figure = "False alarms: four rows of 5 to 5,000 tokens, 2,000 to 500,000 draws"
    yield Row(figure, "at most 1 in 1,000", f"{failed} in {_RUNS:,} runs", failed <= _RUNS / 1000)


def _false_alarms_by_default(runs=_DEFAULT_RUNS):
    """Every row of the built-in checks, and the tests of independence."""
    spec = SamplerCheckSpec()
    cases = [after_further_stages(case, spec) for case in built_in_cases({})]
    row_count = sum(len(case.logits) for case in cases)
    judged = [
        (
            Judge(logits, params, spec.rule, row_count),
            probabilities(logits, ChainParams(*params), full_order(None), History()),
            case.spot_draws,
        )
        for case in cases
        for logits, params in zip(case.logits, case.params, strict=True)
    ]
    failed = 0
    for seed in range(runs):
        random = np.random.default_rng(seed)
        draws = random.choice([8000, 50_000, 500_000])
        grids = [random.integers(CLASSES, size=shape) for shape in ((512, 16), (4, 4500))]
        failed += bool(dependences(grids)) or any(
            judge.row("", random.multinomial(spot_draws or draws, p)).failures
            for judge, p, spot_draws in judged
        )
    figure = "False alarms: the built-in checks"
    yield Row(figure, "at most 1 in 1,000", f"{failed} in {runs:,} runs", failed <= runs / 1000)
