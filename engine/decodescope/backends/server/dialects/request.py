"""One request, before it is put into a server's own words."""

import json
from dataclasses import dataclass
from typing import Any

from decodescope.spec.groups.prompts import Prompt, Turn
from decodescope.spec.run_spec import RunSpec


@dataclass(frozen=True)
class Request:
    # With the prompt's own settings.
    spec: RunSpec
    prompt: Prompt
    seed: int | None
    # Only requests with the same salt share cached prompts, on a server that takes one.
    salt: str = ""
    # For a server that takes none, but can be told to leave its cache unread.
    reads_the_cache: bool = True
    # Put before the prompt, for a server whose cache cannot be turned off.
    unique_prefix: str = ""
    top_logprobs: int = 0
    # Whether those are to be of the distribution that the sampler left.
    after_sampling: bool = False
    # Of a later turn: the conversation so far, once the turn before it has been answered.
    history: tuple[Turn, ...] = ()

    @property
    def is_streamed(self) -> bool:
        return not self.prompt.recorded or self.prompt.recorded.is_streamed

    @property
    def awaits_an_answer(self) -> bool:
        return self.prompt.follows and not self.history

    def given(self, *names: str) -> dict[str, Any]:
        """Those of the sampler's settings that the user gave. The server chooses the others."""
        return {
            name: getattr(self.spec.sampling, name)
            for name in names
            if f"sampling.{name}" not in self.spec.left_to_stack
        }

    @property
    def is_constrained(self) -> bool:
        return bool(self.spec.grammar or self.spec.tool_choice)

    @property
    def is_infill(self) -> bool:
        return self.prompt.prefix is not None

    @property
    def is_chat(self) -> bool:
        is_text = self.prompt.text is not None and not self.spec.skips_template(self.prompt)
        return not self.is_infill and (is_text or bool(self.prompt.messages))

    @property
    def raw_prompt(self) -> str | list[int]:
        """Of an infill, the code before the gap."""
        text = self.prompt.prefix if self.is_infill else self.prompt.text
        return list(self.prompt.ids) if text is None else self.unique_prefix + text

    @property
    def turns(self) -> list[Turn]:
        turns = [*self.history, *self.prompt.turns]
        if self.spec.system and turns[0].role != "system":
            turns.insert(0, Turn(role="system", content=self.spec.system))
        if self.unique_prefix:
            content = self.unique_prefix + turns[0].content
            turns[0] = turns[0].model_copy(update={"content": content})
        if self.prompt.answer_start:
            turns.append(Turn(role="assistant", content=self.prompt.answer_start))
        return turns

    @property
    def stops(self) -> list[str]:
        return [*self.spec.stop, *self.prompt.stop]

    @property
    def has_fixed_length(self) -> bool:
        return self.spec.min_tokens >= self.spec.max_tokens

    @property
    def ignores_eos(self) -> bool:
        """Never under a grammar, since the tokens after the grammar's end would be free ones."""
        return self.has_fixed_length and not self.is_constrained

    @property
    def schema(self) -> Any:
        assert self.spec.grammar
        schema = json.loads(self.spec.grammar.text)
        # Servers take only an object.
        return {} if schema is True else schema
