"""One request while it is being decoded: its state, and when it ends."""

import math
from dataclasses import dataclass, field

import numpy as np

from decodescope.grammar.structural_tags import parse_structural_tags
from decodescope.grammar.validity import Validity, validate_output
from decodescope.sampling.filters import next_mu
from decodescope.sampling.params import History
from decodescope.sampling.stages import active_stages
from decodescope.session.records import FinishReason, Table, make_rows
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.grammars.cursor import Cursor
from decodescope.worker.kernels.sampler import NO_TOKEN
from decodescope.worker.tokenization.encoding import Encoded
from decodescope.worker.tokenization.vocabulary import Vocabulary

# For an id from a sampler that is out of range, or masked.
ILLEGAL_TOKEN = -2


@dataclass
class RunningRequest:
    """Its tokens, grammar cursor and random numbers. `append` decides when it has ended."""

    index: int
    # The run's, with this request's own settings.
    spec: RunSpec
    seed: int
    prompt: Encoded
    vocabulary: Vocabulary
    context_length: int | None
    cursor: Cursor | None = None
    arrival_ms: float = 0
    compile_ms: float = math.nan
    token_ids: list[int] = field(default_factory=list)
    text: bytearray = field(default_factory=bytearray)
    finish_reason: FinishReason | None = None
    error: str = ""
    # Of the round under way.
    drafts: list[int] = field(default_factory=list)
    drafts_are_copied: bool = False
    # Whether a thinking span is open, after so many tokens of the prompt and the output.
    is_thinking: bool = False
    searched_for_thinking: int = 0
    # Mirostat's bound, and the ids, weights and total that it left for the next token.
    mirostat_mu: float | None = None
    drawn_from: tuple[Table, Table, float] | None = None

    def __post_init__(self) -> None:
        self.prompt_ids: list[int] = self.prompt.ids.tolist()
        # Its own stream, so that its draws do not depend on which requests share its batch.
        self._random = np.random.default_rng(self.seed)
        self._uniforms = np.empty((0, 4))
        self._xtc_draws = np.empty(0)
        # The prompt and the output as an array, of which so many tokens are filled in.
        self._history, self._filled = np.empty(0, np.int64), 0
        self.params = self.spec.sampling.params
        self.chain_params = self.spec.sampling.chain_params
        self.stages = active_stages(self.chain_params, self.spec.sampling.stage_order)
        forced = self.prompt.forced
        self._limit = (
            self.spec.max_tokens if forced is None else min(len(forced), self.spec.max_tokens)
        )

    @property
    def room(self) -> int:
        """How many more tokens it may have. A drafter must not learn where a forced text ends."""
        fitting = self.context_length and self.context_length - len(self.prompt_ids)
        return min(self.spec.max_tokens, fitting or self.spec.max_tokens) - len(self.token_ids)

    def tokens_from(self, start: int) -> list[int]:
        """Counts through the prompt and the output together."""
        return self.prompt_ids[start:] + self.token_ids[max(0, start - len(self.prompt_ids)) :]

    def uniforms(self, position: int) -> Table:
        """A position has the same ones however the rounds fall, so drafts do not move the draws."""
        if position >= len(self._uniforms):
            more = self._random.random((position + 16, 4))
            self._uniforms = np.concatenate([self._uniforms, more])
        uniforms: Table = self._uniforms[position]
        return uniforms

    def history(self, depth: int) -> History:
        """Includes so many of its drafts, and holds until the next round."""
        length = len(self.prompt_ids) + len(self.token_ids)
        if length + depth > len(self._history):
            self._history = np.resize(self._history, 2 * (length + depth))
        unfilled = self.tokens_from(self._filled) + self.drafts[:depth]
        self._history[self._filled : length + depth], self._filled = unfilled, length
        return History(
            self._history[: length + depth],
            len(self.prompt_ids),
            self.vocabulary.pieces.__getitem__,
            self.xtc_draw(len(self.token_ids) + depth),
            self.mirostat_mu,
        )

    def xtc_draw(self, position: int) -> float:
        """From a stream apart, so that a seed gives the same uniforms with XTC and without."""
        if not self.chain_params.xtc_probability:
            return math.nan
        if position >= len(self._xtc_draws):
            self._xtc_draws = np.random.default_rng([self.seed, 1]).random(2 * position + 256)
        return float(self._xtc_draws[position])

    def forced_token(self, position: int) -> int:
        forced = self.prompt.forced
        return int(forced[position]) if forced is not None and position < len(forced) else NO_TOKEN

    def fail(self, error: str) -> None:
        self.error, self.finish_reason = self.error or error, "error"

    def append(self, token: int, error: str = "") -> None:
        if error:
            self.fail(error)
        elif token == NO_TOKEN and any(
            bias == -math.inf for _, bias in self.chain_params.logit_bias
        ):
            self.fail(
                f"At token {len(self.token_ids)} the logit bias bans every token that is allowed, "
                "unless the model's logits hold NaN or infinity. Ban fewer tokens."
            )
        elif token == NO_TOKEN:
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
        if self.drawn_from:
            self._learn_surprise(token, *self.drawn_from)
        if token in self.vocabulary.eos_ids:
            self.finish_reason = "eos"
        elif self._add_text(self.vocabulary.pieces[token]):
            self.finish_reason = "stop"
        elif len(self.token_ids) >= self._limit:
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
            first_id=self.token_ids[0] if self.token_ids else -1,
            token_count=len(self.token_ids),
            valid=-1 if verdict.valid is None else verdict.valid,
            problem=(self.error or verdict.problem).encode(errors="replace"),
        )

    def _learn_surprise(self, token: int, ids: Table, weights: Table, total: float) -> None:
        assert self.mirostat_mu is not None
        probability = float(weights[ids == token].sum()) / total if total else 0
        self.mirostat_mu = next_mu(self.mirostat_mu, probability, self.chain_params)

    def _add_text(self, piece: bytes) -> bool:
        """Whether a stop string ended it. One may begin in an earlier token."""
        old_length = len(self.text)
        self.text += piece
        # As in vLLM, one counts only if it ends after the minimum length.
        if len(self.token_ids) <= self.spec.min_tokens:
            return False
        stops = [stop.encode() for stop in self.prompt.stop]
        matches = [self.text.find(stop, max(0, old_length - len(stop) + 1)) for stop in stops]
        if starts := [start for start in matches if start >= 0]:
            del self.text[min(starts) :]
        return bool(starts)

    def _verdict(self) -> Validity:
        grammar = self.spec.grammar
        if not grammar or not self.cursor or self.finish_reason == "error":
            return Validity(None)
        if (start := grammar.start_in(output := bytes(self.text))) is None:
            return Validity(None)
        if self.finish_reason != "eos" and not self.cursor.matcher.is_complete():
            if self.finish_reason == "stop":
                return Validity(False, "a stop string ended it before the grammar was complete")
            return Validity(None)
        if grammar.format == "json":
            return validate_output(grammar.text, output[start:])
        if grammar.format == "structural_tag":
            return parse_structural_tags(grammar.text).judge(output[start:])
        # The engine has read the stop string too, which the output lacks.
        return Validity(None if self.finish_reason == "stop" else True)
