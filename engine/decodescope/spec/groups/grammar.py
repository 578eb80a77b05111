"""The settings of the grammar."""

from typing import Annotated, Literal

from pydantic import Field

from decodescope.grammar.engines import EngineName
from decodescope.grammar.formats import JSON_FORMATS, GrammarFormat
from decodescope.spec.declaration import LOCAL_ONLY, Requires, Setting, Settings, Switch, UserText
from decodescope.stacks.facts import StackName, engine_of

StrategyName = Literal["auto", "mask-first", "sample-first", "truncate-first"]


class Grammar(Settings):
    format: GrammarFormat
    text: UserText
    # The run has no grammar of its own. It has these settings for those that its prompts bring.
    per_prompt: bool = False
    # The stack whose engine `auto` is. The engine process sets it.
    stack: StackName | None = None
    engine: Annotated[
        Literal["auto", EngineName],
        Setting(
            "Engine",
            "The library that computes the token masks. auto follows the stack, and is llama.cpp "
            "for a GGUF. Otherwise it is xgrammar for GBNF and structural tags, and llguidance for "
            "the rest.",
            "grammar",
            options=("--grammar-engine",),
            backends=LOCAL_ONLY,
        ),
    ] = "auto"
    strategy: Annotated[
        StrategyName,
        Setting(
            "Strategy",
            "mask-first computes a full mask at every token, as vLLM does. sample-first checks "
            "only the sampled token, as llama.cpp does, and truncate-first checks the tokens left "
            "by top-k, top-p and min-p; both compute a full mask only if that check fails. auto "
            "follows the stack, and is sample-first for a GGUF and otherwise mask-first.",
            "grammar",
            options=("--grammar-strategy",),
            backends=LOCAL_ONLY,
        ),
    ] = "auto"
    # Unbounded, a small model can put out whitespace until the token limit.
    max_blanks: Annotated[
        int,
        Field(ge=1, le=1000),
        Setting(
            "Max whitespace",
            "The maximum number of whitespace characters between two JSON tokens.",
            "grammar",
            backends=LOCAL_ONLY,
        ),
        Requires(
            lambda grammar: grammar.format in JSON_FORMATS or grammar.per_prompt,
            "applies only to a JSON Schema. Leave it at its default.",
        ),
    ] = 20

    other_stacks: Annotated[
        Switch,
        Setting(
            "Time Ollama and vLLM too",
            "After the run, times the same masks as Ollama and vLLM would compute them. auto is "
            "on for a GGUF on llama.cpp, unless only timing is recorded.",
            "grammar",
            backends=LOCAL_ONLY,
        ),
    ] = "auto"
    after: Annotated[
        str,
        Field(max_length=200),
        Setting(
            "Start after this text",
            "Applies the grammar only after the model has written this text, such as </think>.",
            "grammar",
            width=4,
            example=r'</think> or "</think>\n\n"',
            keeps_whitespace=True,
            options=("--grammar-after",),
            backends=LOCAL_ONLY,
        ),
    ] = ""

    def start_in(self, output: bytes) -> int | None:
        """The byte from which the grammar holds. None if the text that it waits for never came."""
        awaited = self.after.encode()
        return output.index(awaited) + len(awaited) if awaited in output else None

    @property
    def chosen_engine(self) -> str:
        if self.engine != "auto":
            return self.engine
        if self.stack and (engine := engine_of(self.stack, self.format, self.text)):
            return engine
        # llguidance's greedy lexer changes what some GBNF means, and xgrammar silently ignores
        # schema keywords that llguidance either enforces or refuses.
        return "xgrammar" if self.format in ("gbnf", "structural_tag") else "llguidance"
