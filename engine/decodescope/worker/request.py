"""One request while it is being decoded: its state, and when it ends."""

from dataclasses import dataclass, field

from decodescope.records import FinishReason, Table, make_rows
from decodescope.spec import RunSpec
from decodescope.worker.grammars.constraint import Constraint
from decodescope.worker.grammars.schema import Verdict, judge_output
from decodescope.worker.sampler import Sampler
from decodescope.worker.vocabulary import Vocabulary


@dataclass
class Request:
    spec: RunSpec
    prompt_ids: list[int]
    vocabulary: Vocabulary
    context_length: int | None
    sampler: Sampler
    constraint: Constraint | None
    token_count: int = 0
    text: bytearray = field(default_factory=bytearray)
    finish_reason: FinishReason | None = None

    def append(self, token: int) -> None:
        self.token_count += 1
        if token in self.vocabulary.eos_ids:
            self.finish_reason = "eos"
            return
        old_length = len(self.text)
        self.text += self.vocabulary.pieces[token]
        # A stop string may begin in an earlier token and end inside this one.
        stops = [stop.encode() for stop in self.spec.stop]
        found = [self.text.find(stop, max(0, old_length - len(stop) + 1)) for stop in stops]
        if starts := [start for start in found if start >= 0]:
            del self.text[min(starts) :]
            self.finish_reason = "stop"
        elif self.token_count >= self.spec.max_tokens:
            self.finish_reason = "length"
        elif len(self.prompt_ids) + self.token_count == self.context_length:
            self.finish_reason = "context"

    def result(self) -> Table:
        verdict = self._verdict()
        return make_rows(
            "results",
            request=0,
            finish_reason=self.finish_reason,
            text_length=len(self.text),
            valid=-1 if verdict.valid is None else verdict.valid,
            problem=verdict.problem.encode(errors="replace"),
        )

    def _verdict(self) -> Verdict:
        grammar = self.spec.grammar
        if not grammar or not self.constraint or self.finish_reason not in ("eos", "stop"):
            return Verdict(None)
        if self.finish_reason == "stop" and not self.constraint.is_complete():
            return Verdict(False, "a stop string ended it before the grammar was complete")
        if grammar.format == "json":
            return judge_output(grammar.text, bytes(self.text))
        return Verdict(None)
