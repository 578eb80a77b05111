"""The decode loop."""

from collections.abc import Callable
from itertools import count
from threading import Event

from torch import Tensor

from decodescope.errors import DecodescopeError, GrammarError
from decodescope.records import Rows, make_rows
from decodescope.worker.clock import Clock
from decodescope.worker.probe import probe
from decodescope.worker.request import Request
from decodescope.worker.runtimes import Runtime
from decodescope.worker.sampler import NO_TOKEN


def decode(
    runtime: Runtime, request: Request, clock: Clock, record: Callable[[Rows], None], stop: Event
) -> None:
    """Generate until the request ends or `stop` is set. Step 0 is the prefill."""
    constraint = request.constraint
    unseen_ids = request.prompt_ids
    bias = None
    for step in count():
        if stop.is_set():
            return
        if constraint:
            with clock["grammar_mask"]:
                constraint.compute_mask()
        with clock["forward"]:
            # Logits past the vocabulary are padding that no token stands for.
            masked = logits = runtime.forward(unseen_ids)[:, : len(request.vocabulary)]
        if constraint:
            with clock["mask_apply"]:
                bias = constraint.bias()[:, : logits.shape[-1]]
                masked = logits + bias
        with clock["sampling"]:
            draw = request.sampler(masked)
            token = int(draw.tokens)
        if token == NO_TOKEN:
            raise _why_no_token(request, bias)
        if constraint:
            with clock["grammar_advance"]:
                constraint.advance(token)
        with clock["probe"]:
            facts = probe(logits, bias, draw)
        request.append(token)
        times = clock.end_step()

        # A step cannot hold the cost of sending its own time, so the next one does.
        with clock["probe"]:
            end_ms = times["start_ms"] + times["total_ms"]
            rows = {
                "steps": make_rows("steps", prefill=step == 0, **times),
                "tokens": make_rows(
                    "tokens", request=0, step=step, id=token, time_ms=end_ms, **facts
                ),
                "distributions": make_rows("distributions", **facts),
            }
            record(rows)
        if request.finish_reason:
            record({"results": request.result()})
            return
        unseen_ids = [token]


def _why_no_token(request: Request, bias: Tensor | None) -> DecodescopeError:
    where = f"at token {request.token_count}"
    if bias is not None and not (bias == 0).any():
        return GrammarError(
            f"The grammar reached a dead end {where}: it is not complete, and no token of this "
            "model continues it. Check the rules that follow the text so far."
        )
    return DecodescopeError(
        f"The model's logits {where} hold NaN or infinity, or rule out every allowed token. "
        "Try the dtype float32 or bfloat16."
    )
