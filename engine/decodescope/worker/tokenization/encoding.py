"""From the user's prompts to token ids, noting what is wrong with them."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from decodescope.errors import DecodescopeError
from decodescope.sampling.params import parse_bias
from decodescope.session.info import PromptCheck
from decodescope.session.records import Table
from decodescope.spec.groups.prompts import Prompt, Turn, why_no_next_turn
from decodescope.spec.own_settings import with_own
from decodescope.spec.run_spec import RunSpec
from decodescope.studies.model_info.result import (
    FimTokens,
    Problem,
    add_problems,
    as_checks,
    prompt_name,
)
from decodescope.worker.tokenization.departure import Departures
from decodescope.worker.tokenization.fim import InfillEncoder, find_fim
from decodescope.worker.tokenization.rendering_checks import RenderingChecks
from decodescope.worker.tokenization.template import Chat, ChatMessage, Template, message
from decodescope.worker.tokenization.token_table import TokenTable

_CHAT_MARKER = re.compile(
    r"\[INST\]|<[|\uff5c](im_start|start_header_id|user|User)[|\uff5c]>|<start_of_turn>"
)
# More than any tokenizer puts around a text.
_ADDED_TOKENS = 16
# Enough for a doubled BOS.
_CHECKED_CHARACTERS = 64
_NO_TEMPLATE = "The model has no chat template, so the prompt was sent as raw text."


class Encoded(NamedTuple):
    ids: Table
    stop: tuple[str, ...] = ()
    # In tokens, EOS included; −1 without a reference.
    reference_length: int = -1
    # Why it cannot be run.
    error: str = ""
    # Tokens to put out, in place of those drawn.
    forced: Table | None = None
    # Those that it has in place of the run's.
    settings: Mapping[str, Any] = MappingProxyType({})
    # Whether it waits for the request before it to end.
    follows: bool = False
    # While its ids hold stand-ins for the earlier answers, how many more the real ones may need.
    room: int = 0


class Encoder:
    """A prompt that cannot be run fails alone. Each message goes on from the prompt's name."""

    def __init__(
        self,
        spec: RunSpec,
        tokenizer: Any,
        table: TokenTable,
        context_length: int | None,
        template: Template | None = None,
        embedding_count: int | None = None,
    ) -> None:
        """`template` takes the place of the model's own."""
        self._spec, self._tokenizer, self._table = spec, tokenizer, table
        self._context_length = context_length
        self._id_count = min(len(table.texts), embedding_count or len(table.texts))
        self._template = template or (Template(tokenizer) if table.chat_template else None)
        self._problems: dict[str, str] = {}
        # The latest turn of each conversation that is under way, with all before it.
        self._played: dict[int, Prompt] = {}
        self._needs_all_tokens = True
        self.notes = spec.notes_on_columns
        self.fim: FimTokens | None = None
        infills = [prompt.prefix is not None for prompt in spec.all_prompts]
        if any(infills):
            self.fim = find_fim(table, spec.fim)
            if not all(infills):
                raise DecodescopeError(
                    "The file mixes infills with other prompts. Run them separately."
                )

    def encode(
        self, grammar_problems: Mapping[int, str] = MappingProxyType({})
    ) -> tuple[list[Encoded], list[PromptCheck]]:
        spec = self._spec
        encoded: list[Encoded] = []
        problems: dict[str, Problem] = {}
        for index, (prompt, room) in enumerate(self._with_stand_ins()):
            result = self._encode(prompt, grammar_problems.get(index))
            error = result.error and f"{prompt_name(spec, index)} {result.error}"
            error = error or why_no_next_turn(prompt.follows and bool(encoded[-1].error))
            encoded += [result._replace(error=error, room=room)] * (
                1 if spec.prompts else spec.slots
            )
            add_problems(problems, index, self._problems)
        return encoded, as_checks(spec, problems)

    def check(self, grammar_problems: Mapping[int, str]) -> tuple[Table, dict[str, Problem]]:
        """The first prompt's ids, and the same problems as `encode` finds, in much less time."""
        problems: dict[str, Problem] = {}
        for index, (prompt, _) in enumerate(self._with_stand_ins()):
            # A row's own ids are checked against all the tokens of its text.
            self._needs_all_tokens = index == 0 or bool(prompt.ids)
            result = self._encode(prompt, grammar_problems.get(index))
            if index == 0:
                first_ids = result.ids
            add_problems(problems, index, self._problems)
        self._needs_all_tokens = True
        return first_ids, problems

    def next_turn(self, index: int, answer: str, provisional: Encoded) -> Encoded:
        """Of the request that follows the one which gave this answer."""
        before = self._played.pop(index - 1, None) or self._spec.prompts[index - 1]
        prompt = self._played[index] = _after(before, answer, self._spec.prompts[index])
        result = self._encode(prompt, None)
        error = result.error
        if len(result.ids) > len(provisional.ids) + provisional.room:
            error = (
                error or "has earlier answers that take far more tokens when they are read back."
            )
        return result._replace(error=error and f"{prompt_name(self._spec, index)} {error}")

    def _with_stand_ins(self) -> Iterator[tuple[Prompt, int]]:
        """Each prompt with short answers to its earlier turns, and the room for the real ones."""
        before, room = Prompt(), 0
        for prompt in self._spec.distinct_prompts:
            if prompt.follows and prompt.messages:
                # A text may be read back in more tokens than it was written in.
                room += 16 + before.settings.get("max_tokens", self._spec.max_tokens) * 5 // 4
                before = _after(before, "Yes.", prompt)
            else:
                before, room = prompt, 0
            yield before, room

    def _tokens(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Of a text that is only checked and surely fits the context, just the first few.

        It surely fits if its bytes do, since a token spells at least one.
        """
        if not self._needs_all_tokens:
            most_tokens = len(text.encode(errors="replace")) + _ADDED_TOKENS
            if most_tokens < (self._context_length or math.inf):
                text = text[: len(text) - len(text.lstrip()) + _CHECKED_CHARACTERS]
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def _encode(self, prompt: Prompt, grammar_problem: str | None) -> Encoded:
        self._problems = {}
        length = prompt.reference_length
        if length is None and prompt.reference is not None:
            length = len(self._tokens(prompt.reference)) + 1
        if length is not None and length < 2:
            self._problems["short_reference"] = (
                f"has a reference output of length {length}, EOS included. An output that short "
                "has no TPOT, and often points to a malformed prompt."
            )
        try:
            if grammar_problem:
                raise DecodescopeError(grammar_problem)
            if (most := max(prompt.forced, default=0)) >= self._id_count:
                raise DecodescopeError(
                    f"is to be answered with the id {most}, which the model lacks."
                )
            ids = self._ids(prompt)
            error = self._check(ids)
        except DecodescopeError as refusal:
            ids, error = [], self._problems.setdefault("unusable", str(refusal))
        stop = self._spec.stop + prompt.stop or (self._template.stops if self._template else ())
        forced = np.array(prompt.forced) if prompt.forced else None
        return Encoded(
            np.array(ids, np.int32),
            stop,
            -1 if length is None else length,
            error,
            forced,
            prompt.settings,
            prompt.follows,
        )

    def _check(self, ids: list[int]) -> str:
        if not ids:
            raise DecodescopeError("is empty. Give the model something to continue.")
        if (most := max(ids)) >= self._id_count:
            raise DecodescopeError(
                f"holds the token {self._table.texts[most]}, which the tokenizer has and the "
                "model lacks. Take it out."
            )
        if ids[:2] == [self._table.bos_id] * 2:
            self._problems["doubled_bos"] = (
                f"begins with {self._table.texts[ids[0]]} twice, which changes the output. "
                "Take one out."
            )
        if self._context_length is None or len(ids) < self._context_length:
            return ""
        return self._problems.setdefault(
            "too_long",
            f"is {len(ids):,} tokens long, and the model's context holds "
            f"{self._context_length:,}, output included. Shorten the prompt.",
        )

    def _ids(self, prompt: Prompt) -> list[int]:
        spec = with_own(self._spec, prompt.settings)
        for token, _ in map(parse_bias, spec.sampling.logit_bias):
            if token >= len(self._table.texts):
                raise DecodescopeError(
                    f"has a logit bias that names token {token:,}, but this model's ids end at "
                    f"{len(self._table.texts) - 1:,}. Give one of its ids."
                )
        if spec.chat and not self._template:
            raise DecodescopeError("is to go through a chat template, and the model has none.")
        is_raw = spec.skips_template(prompt) or not self._template
        if spec.system and (is_raw or prompt.ids or self.fim):
            raise DecodescopeError(
                "is raw text, and a system message needs a chat template. "
                "Clear the system message, or put it in the prompt."
            )
        skips_template = not prompt.messages and (is_raw or prompt.text is None)
        if (spec.tools or spec.template_args) and skips_template:
            raise DecodescopeError(
                "is raw text, and tools and template arguments need a chat template. Leave "
                "them out, or send it as a chat."
            )
        if prompt.prefix is not None:
            return self._infill(prompt.prefix, prompt.suffix)
        if prompt.messages:
            return self._chat(list(map(_as_message, prompt.messages)), spec, prompt.answer_start)
        if prompt.text is None:
            if max(prompt.ids, default=0) >= len(self._table.texts):
                raise DecodescopeError(
                    f"holds the id {max(prompt.ids)}, and the model has {len(self._table.texts):,} "
                    "tokens. Use the model that the ids were made for."
                )
            return list(prompt.ids)
        if is_raw:
            return self._raw(prompt.text, prompt, spec)
        if _CHAT_MARKER.search(prompt.text) or self._has_bos(prompt.text):
            self._problems["templated_twice"] = (
                "looks templated already, and went through the chat template again. "
                "Send it as raw text."
            )
        return self._chat([message("user", prompt.text)], spec)

    @cached_property
    def _infill(self) -> InfillEncoder:
        assert self.fim
        return InfillEncoder(self._tokenizer, self._table, self.fim)

    @cached_property
    def _departures(self) -> Departures:
        assert self._template
        return Departures(self._template)

    @cached_property
    def _rendering_checks(self) -> RenderingChecks:
        assert self._template
        return RenderingChecks(self._template)

    def _chat(
        self, messages: list[ChatMessage], spec: RunSpec, answer_start: str = ""
    ) -> list[int]:
        if not self._template:
            raise DecodescopeError("is a conversation, and the model has no chat template.")
        if spec.system and messages[0]["role"] != "system":
            messages = [message("system", spec.system), *messages]
        chat = Chat(messages, spec.tools, spec.template_values)
        text = self._template.apply(chat)
        self._problems |= self._rendering_checks.problems(chat, text)
        needs_bos = self._template.adds_no_bos and not self._has_bos(text)
        ids = self._tokens(text + answer_start, needs_bos)
        # llama-server adds a BOS that the template leaves out, where transformers does not.
        bos = self._table.bos_id
        if self._table.is_of_gguf and self._table.adds_bos and bos is not None and ids[:1] != [bos]:
            return [bos, *ids]
        return ids

    def _raw(self, text: str, prompt: Prompt, spec: RunSpec) -> list[int]:
        if not (prompt.templated or spec.raw or _NO_TEMPLATE in self.notes):
            self.notes.append(_NO_TEMPLATE)
        meant_as_chat = prompt.templated or _CHAT_MARKER.search(text)
        if self._template and meant_as_chat and (difference := self._departures.departure(text)):
            self._problems["template"] = f"departs from the model's chat template: {difference}."
        # Text that was templated elsewhere already begins with its BOS.
        ids = self._tokens(text, add_special_tokens=not self._has_bos(text))
        if not prompt.ids:
            return ids
        if max(prompt.ids) < len(self._table.texts) and self._words(prompt.ids) == self._words(ids):
            return list(prompt.ids)
        self._problems["other_tokenizer"] = (
            "has token ids that do not decode to its text with this model's tokenizer, so the "
            "text was sent."
        )
        return ids

    def _has_bos(self, text: str) -> bool:
        return bool(self._tokenizer.bos_token and text.startswith(self._tokenizer.bos_token))

    def _words(self, ids: tuple[int, ...] | list[int]) -> str:
        return "".join(self._tokenizer.decode(list(ids), skip_special_tokens=True).split())


def _after(before: Prompt, answer: str, prompt: Prompt) -> Prompt:
    messages = (*before.turns, Turn(role="assistant", content=answer), *prompt.messages)
    return prompt.model_copy(update={"messages": messages})


def _as_message(turn: Turn) -> ChatMessage:
    """Templates ask whether a key is there, and expect a list."""
    return turn.model_dump(mode="json", exclude_defaults=True)
