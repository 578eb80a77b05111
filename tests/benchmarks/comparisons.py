"""Whether a comparison says "no difference" when that is so, and finds one that was planted."""

from unittest import mock

import numpy as np

import tiny
from benchmarks.common import ENDLESS, SCRATCH, Row, spec_for
from decodescope.backends.local.engine import Engine
from decodescope.spec.trust import Trust
from decodescope.studies.experiment import plans, trials
from decodescope.studies.experiment.ratios import compare_sessions
from decodescope.studies.experiment.trials import run_experiment

PAIRS = 20
# Both take the same path, and one then waits a tenth as long again.
_SAMPLERS = """
import time
import torch

def _sample(logits, generator, more):
    start = time.perf_counter()
    for _ in range(40):
        probabilities = logits.sort().values.softmax(-1).cumsum(-1)
    tokens = torch.multinomial(logits.softmax(-1), 1, generator=generator)[:, 0]
    tokens.tolist()
    end = start + (time.perf_counter() - start) * (1 + more)
    while time.perf_counter() < end:
        pass
    return tokens

def usual(logits, *, generator, **_):
    return _sample(logits, generator, 0)

def slowed(logits, *, generator, **_):
    return _sample(logits, generator, 0.1)
"""
_REGRESSED = """
import time

last = 0

def usual(logits, **_):
    return logits.argmax(-1)

def slowed(logits, **_):
    global last
    now = time.perf_counter()
    end = now + 0.14 * (now - last) * (now - last < 0.02)
    while (last := time.perf_counter()) < end:
        pass
    return logits.argmax(-1)
"""


def _claims(contrast):
    variant = contrast.variants[0]
    return any(
        it.verdict in ("slower", "faster") for it in (variant.metrics | variant.stages).values()
    )


def _power(engine, device, model):
    """A wait of 14% of a step slows it by about 20%, as the forward pass then starts colder."""
    (path := SCRATCH / "regressed.py").write_text(_REGRESSED)
    usual = spec_for(
        device, model=model, random_weights=False, sampling={"sampler": f"{path}:usual"}
    )
    session, trust = engine.run(usual, SCRATCH / "power.h5"), Trust((f"{path}:usual",))
    plan = plans.vary(session, {"slowed": {"sampling.sampler": f"{path}:slowed"}}, trust=trust)
    # Less time can only lower the power.
    with mock.patch.multiple(trials, SECONDS=6, SECONDS_IF_NOISY=18):
        found = [run_experiment(engine, plan).variants[0].metrics["tpot"] for _ in range(10)]
    caught = sum(it.verdict == "slower" for it in found)
    measured = f"{caught}, at a median ratio of {np.median([it.ratio for it in found]):.2f}×"
    figure = "Of 10 paired experiments on a TPOT slowed by 20%, each in a tenth of the default time"
    return Row(f"{figure}, those that catch it", "at least 9", measured, caught >= 9)


def rows(device):
    spec = spec_for(device, model=tiny.save(SCRATCH / "tiny"), random_weights=False, max_tokens=100)
    sessions = []
    for number in range(PAIRS + 1):
        with Engine() as engine:
            sessions.append(engine.run(spec, SCRATCH / f"fresh{number}.h5"))
    singles = [compare_sessions(*sessions[it : it + 2]) for it in range(PAIRS)]
    wrong = sum(map(_claims, singles))
    figure = f"Of {PAIRS} comparisons of fresh runs of one set-up, those that claim a difference"
    yield Row(figure, "at most 1", str(wrong), wrong <= 1)
    logs = [[np.log(it.ratio) for it in each.variants[0].stages.values()] for each in singles]
    drift = float(np.sqrt(np.mean(np.square(logs))))
    yield Row(
        "… the drift between those runs: the root mean square of the log ratios",
        "",
        f"{drift:.2f}",
        None,
    )

    (path := SCRATCH / "samplers.py").write_text(_SAMPLERS)
    with Engine() as engine:
        plan = plans.vary(sessions[0], {"the same": {}})
        wrong = sum(_claims(run_experiment(engine, plan, repeats=6)) for _ in range(PAIRS))
        yield Row(
            "… of as many paired experiments, with 6 repeats", "at most 1", str(wrong), wrong <= 1
        )
        usual = spec_for(
            device,
            model=spec.model,
            random_weights=False,
            max_tokens=100,
            grammar=ENDLESS,
            sampling={"sampler": f"{path}:usual"},
        )
        session, trust = engine.run(usual, SCRATCH / "usual.h5"), Trust((f"{path}:usual",))
        plan = plans.vary(session, {"slowed": {"sampling.sampler": f"{path}:slowed"}}, trust=trust)
        contrast = run_experiment(engine, plan)
        yield _power(engine, device, spec.model)
    found = contrast.variants[0].stages["sampling"]
    low, high = found.interval
    measured = f"{found.ratio:.2f}× ({low:.2f} to {high:.2f}), {contrast.repeats} repeats"
    yield Row(
        "A sampler slowed by 10%, in a paired experiment",
        "slower",
        measured,
        found.verdict == "slower",
    )
