"""One request while it is being decoded: its state, and when it ends."""

from dataclasses import dataclass, field

import numpy as np

from decodescope.records import Check, FinishReason, Table, make_rows
from decodescope.spec import RunSpec
from decodescope.worker.grammars.protocols import Matcher
from decodescope.worker.grammars.schema import Verdict, judge_output
from decodescope.worker.samplers.ours import NO_TOKEN
from decodescope.worker.vocabulary import Vocabulary

# For an id from a sampler that is out of range, or masked.
ILLEGAL_TOKEN = -2


@dataclass
class Request:
    index: int
    spec: RunSpec
    prompt_ids: list[int]
    vocabulary: Vocabulary
    context_length: int | None
    matcher: Matcher | None = None
    token_ids: list[int] = field(default_factory=list)
    # Of the step under way.
    mask_us: float = 0
    check: Check = Check.NONE
    text: bytearray = field(default_factory=bytearray)
    finish_reason: FinishReason | None = None
    error: str = ""

    def __post_init__(self) -> None:
        self.seed = (self.spec.sampling.seed + self.index) % 2**64
        # Its own stream, so that its draws do not depend on which requests share its batch.
        self.random = np.random.default_rng(self.seed)
        penalised = self.spec.sampling.repetition_penalty != 1
        self.seen_ids = np.unique(self.prompt_ids) if penalised else np.empty(0, int)

    def fail(self, error: str) -> None:
        self.error, self.finish_reason = self.error or error, "error"

    def append(self, token: int) -> None:
        if token == NO_TOKEN:
            self.fail(
                f"The model's logits at token {len(self.token_ids)} hold NaN or infinity, or "
                "rule out every allowed token. Try the dtype float32 or bfloat16."
            )
        elif token == ILLEGAL_TOKEN:
            self.fail(
                f"At token {len(self.token_ids)} the sampler returned an id that is out of range "
                "or masked. Check it with `decodescope verify`."
            )
        if self.error:
            return
        self.token_ids.append(token)
        if len(self.seen_ids) and token not in self.seen_ids:
            self.seen_ids = np.append(self.seen_ids, token)
        if token in self.vocabulary.eos_ids:
            self.finish_reason = "eos"
        elif self._add_text(self.vocabulary.pieces[token]):
            self.finish_reason = "stop"
        elif len(self.token_ids) >= self.spec.max_tokens:
            self.finish_reason = "length"
        elif len(self.prompt_ids) + len(self.token_ids) == self.context_length:
            self.finish_reason = "context"

    def result(self, step: int) -> Table:
        verdict = self._verdict()
        return make_rows(
            "results",
            request=self.index,
            step=step,
            finish_reason=self.finish_reason,
            text_length=len(self.text),
            valid=-1 if verdict.valid is None else verdict.valid,
            problem=(self.error or verdict.problem).encode(errors="replace"),
        )

    def _add_text(self, piece: bytes) -> bool:
        """Whether a stop string ended it. One may begin in an earlier token."""
        old_length = len(self.text)
        self.text += piece
        stops = [stop.encode() for stop in self.spec.stop]
        found = [self.text.find(stop, max(0, old_length - len(stop) + 1)) for stop in stops]
        if starts := [start for start in found if start >= 0]:
            del self.text[min(starts) :]
        return bool(starts)

    def _verdict(self) -> Verdict:
        grammar = self.spec.grammar
        if not grammar or not self.matcher or self.finish_reason not in ("eos", "stop"):
            return Verdict(None)
        if self.finish_reason == "stop" and not self.matcher.is_complete():
            return Verdict(False, "a stop string ended it before the grammar was complete")
        if grammar.format == "json":
            return judge_output(grammar.text, bytes(self.text))
        return Verdict(None)
