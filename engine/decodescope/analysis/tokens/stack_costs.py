"""What the masks of one output cost under each stack's engine and strategy."""

from typing import NamedTuple

import numpy as np

from decodescope.analysis.timing.stages import decode_steps
from decodescope.session.session import Session
from decodescope.stacks.facts import STACKS, StackName, engine_of

COMPARED_STACKS: tuple[StackName, ...] = ("llama.cpp", "ollama", "vllm")


class StackCost(NamedTuple):
    stack: StackName
    engine: str
    # How many tokens were timed, and their mean. That is None if the engine failed.
    tokens: int
    mask_ms: float | None
    # Over the median forward pass's time for each token.
    of_forward: float | None


def stack_costs(session: Session) -> list[StackCost]:
    """Sampling first costs what its misses do, so it is known only from a run that did so."""
    grammar, others = session.info.spec.grammar, session.tables["other_masks"]
    if not grammar or not len(others):
        return []
    steps, costs = decode_steps(session), []
    decoded = len(session.tokens) - len(session.tables["starts"])
    forward_ms = np.median(steps["forward_ms"]) * len(steps) / decoded if decoded > 0 else None
    for stack in COMPARED_STACKS:
        if not (engine := engine_of(stack, grammar.format, grammar.text)):
            continue
        times = others["mask_ms"][others["engine"] == engine.encode()]
        if engine == grammar.chosen_engine and STACKS[stack].strategy == grammar.strategy:
            times = session.tokens["mask_ms"]
        elif STACKS[stack].strategy != "mask-first" or not len(times):
            continue
        count = int(np.isfinite(times).sum())
        mean = float(np.nanmean(times)) if count else None
        costs.append(
            StackCost(
                stack,
                engine,
                count,
                mean,
                float(mean / forward_ms) if mean and forward_ms else None,
            )
        )
    return costs
