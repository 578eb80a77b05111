"""One request's prompt, and the settings that make a run's prompts."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from decodescope.grammar.tools import AUTO, REQUIRED, as_openai_tool
from decodescope.protocols.known import protocol_at
from decodescope.spec.declaration import (
    LOCAL_ONLY,
    Changes,
    Requires,
    Setting,
    Settings,
    TokenName,
    UserText,
)

MAX_PROMPTS = 100_000
# A run has a prompt if any of these is given.
PROMPT_KEYS = frozenset(("prompt", "prompts", "prefix", "suffix"))
# For a run whose single prompt gives way to a set.
NO_SINGLE_PROMPT: Changes = {"prompt": "", "prefix": None, "suffix": None}
NOT_SENT = "It was not sent"
_WORDS = {"true": "true", "false": "false", "none": "null", "null": "null"}
FimOrder = Literal["PSM", "SPM", "PS", "SP", "joined"]
Stops = tuple[Annotated[str, Field(min_length=1)], ...]
TokenIds = tuple[Annotated[int, Field(ge=0, lt=2**31)], ...]


def _of_a_protocol(route: str) -> str:
    if not protocol_at(route):
        raise ValueError("should be the route of a known protocol")
    return route


class Turn(Settings):
    role: str
    content: UserText
    # As chat templates take them, with each call's arguments as an object.
    tool_calls: tuple[dict[str, Any], ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: UserText | None = None


class Recorded(Settings):
    """How an application sent a request, so that it can be sent so again."""

    # A session is a file from anyone, so this can lead nowhere but to a protocol's route.
    route: Annotated[str, Field(pattern=r"^(/[\w-][\w.:-]*)+$"), AfterValidator(_of_a_protocol)]
    is_streamed: bool = True
    # How many requests earlier the turn before it is, if it has one.
    turns_back: int = Field(default=0, ge=0)
    body: str = ""
    # The session's. The body keeps its own unless the run names another.
    model: str = ""


class Prompt(Settings):
    """One request: a text, a conversation, token ids, or the code around a gap."""

    text: UserText | None = None
    # Whether the text has been through a chat template already.
    templated: bool = False
    messages: tuple[Turn, ...] = ()
    # Whether it is the next turn of the prompt before it, and so goes on from that one's answer.
    follows: bool = False
    # The first words of the answer to those.
    answer_start: UserText = ""
    ids: TokenIds = ()
    prefix: UserText | None = None
    suffix: UserText = ""
    # The expected output, or only its length in tokens, EOS included.
    reference: UserText | None = None
    reference_length: int | None = Field(default=None, ge=0, lt=2**31)
    stop: Stops = ()
    # Tokens to put out in place of those drawn, so that two runs time the same text.
    forced: TokenIds = ()
    # When it arrived in the trace that it is from.
    timestamp_ms: float | None = None
    # Why that trace cannot be replayed. It matters only to a run that would replay it.
    timestamp_problem: str = Field(default="", exclude=True)
    recorded: Recorded | None = None
    # Those that it has in place of the run's, by their dotted keys.
    settings: Changes = Field(default_factory=dict)
    # The columns of its file that had no use, each named by the first prompt that has it.
    unused: tuple[str, ...] = ()
    # Where it stands in its file, and the id that the file gives it.
    place: str = ""
    name: str = ""

    def title(self, request: int) -> str:
        """To begin a sentence with."""
        return f"The prompt of request {request}" + (f" ({self.place})" if self.place else "")

    @property
    def turns_back(self) -> int:
        return self.recorded.turns_back if self.recorded else int(self.follows)

    @property
    def turns(self) -> tuple[Turn, ...]:
        """As a chat, without any turns that it follows."""
        return self.messages or (Turn(role="user", content=self.text or ""),)

    @property
    def excerpt(self) -> str:
        shown = self.messages[-1].content if self.messages else self.text or self.prefix
        return f"{len(self.ids):,} token ids" if shown is None and self.ids else shown or ""


def why_no_next_turn(has_failed: bool, calls_a_tool: bool = False) -> str:
    """The problem of each later turn, after a turn that ended so. Empty if they can go on."""
    if has_failed:
        return f"{NOT_SENT}, since an earlier turn of its conversation failed."
    if calls_a_tool:
        return f"{NOT_SENT}, since an earlier turn called a tool, whose result is not known."
    return ""


def with_timestamps(prompts: list[Prompt], times_ms: Sequence[float | None]) -> list[Prompt]:
    return [
        prompt.model_copy(update={"timestamp_ms": time_ms, "timestamp_problem": ""})
        for prompt, time_ms in zip(prompts, times_ms, strict=True)
    ]


def _fim_token(role: str) -> Setting:
    return Setting(
        f"{role.title()} token",
        f"The text or id of the {role} token, in place of the one that was found.",
        "infill",
        unset="detected",
        options=(f"--fim-{role}-token",),
        backends=LOCAL_ONLY,
        chooses="prompt",
    )


class Fim(Settings):
    """Overrides what was found of a model's fill-in-the-middle."""

    prefix_token: Annotated[TokenName | None, _fim_token("prefix")] = None
    suffix_token: Annotated[TokenName | None, _fim_token("suffix")] = None
    middle_token: Annotated[TokenName | None, _fim_token("middle")] = None
    order: Annotated[
        FimOrder | None,
        Setting(
            "Order",
            "PSM is prefix, suffix, middle token. joined is CodeLlama's suffix-first form.",
            "infill",
            unset="detected",
            options=("--fim-order",),
            backends=LOCAL_ONLY,
            chooses="prompt",
        ),
    ] = None
    end_tokens: Annotated[
        tuple[TokenName, ...],
        Setting(
            "More end tokens",
            "The text or id of a token that also ends an infill.",
            "infill",
            width=4,
            example='"<file_sep>"',
            options=("--fim-end-token",),
            backends=LOCAL_ONLY,
            chooses="prompt",
        ),
    ] = ()


def _bare(prompt: Any) -> Any:
    return {"text": prompt} if isinstance(prompt, str) else prompt


def _has_no_conversation(spec: "PromptSettings") -> bool:
    return not any(prompt.messages for prompt in spec.prompts)


def _lacks_a_system_message(spec: "PromptSettings") -> bool:
    return not all(
        prompt.follows or (prompt.messages and prompt.messages[0].role == "system")
        for prompt in spec.distinct_prompts
    )


def _is_a_chat(spec: "PromptSettings") -> bool:
    return not spec.raw and any(
        prompt.messages or prompt.text is not None for prompt in spec.distinct_prompts
    )


def _as_assignments(arguments: Any) -> Any:
    if not isinstance(arguments, dict):
        return arguments
    return [f"{name}={json.dumps(value, default=str)}" for name, value in arguments.items()]


def _assignment(text: str) -> str:
    name, equals, _ = text.partition("=")
    if not equals or not name.strip().isidentifier():
        raise ValueError("should be KEY=VALUE, as in enable_thinking=false")
    return text


def _literal(text: str) -> Any:
    """To a template, the text "False" would be true."""
    word = text.strip().lower()
    try:
        return json.loads(_WORDS.get(word, text))
    except ValueError:
        return text


_FOR_THE_TEMPLATE = Requires(
    _is_a_chat, "needs the chat template, which these prompts skip. Leave it out.", switch="raw"
)


class PromptSettings(Settings):
    prompt: Annotated[
        UserText,
        Setting(
            "Prompt",
            "The user's message.",
            excludes=("prompts", "prefix", "suffix"),
            chooses="prompt",
        ),
    ] = ""
    prompts: Annotated[
        tuple[Annotated[Prompt, BeforeValidator(_bare)], ...],
        Field(max_length=MAX_PROMPTS),
        Setting(
            "Set",
            "A .jsonl, .json, .csv, .tsv, .xlsx, .parquet or .txt file of prompts.",
            from_file=True,
            excludes=("prompt", "prefix", "suffix"),
            chooses="prompt",
        ),
    ] = ()
    # It is used up when the file is read.
    prompt_column: Annotated[
        str | None,
        Field(exclude=True),
        Setting(
            "Prompt column",
            "The column that holds the prompts, if it is not detected.",
            belongs_to="prompts",
            chooses="prompt",
        ),
        Requires(
            lambda spec: False,
            "applies only to a file of prompts. Name one with --prompts.",
            switch="prompt",
        ),
    ] = None
    turns: Annotated[
        Literal["auto", "all", "one"],
        Setting(
            "Turns",
            "all plays every conversation turn by turn, on the model's own answers. one sends a "
            "single request for each row. auto plays the rows that have no answers in between.",
            "requests",
            width=2,
            chooses="prompt",
        ),
        Requires(
            lambda spec: spec.prompts,
            "applies only to a file of prompts. Name one with --prompts.",
            switch="prompt",
        ),
    ] = "auto"
    think_time: Annotated[
        float,
        Field(ge=0, le=86_400),
        Setting(
            "Think time",
            "The pause between an answer's end and the next turn of its conversation.",
            "requests",
            width=2,
            unit="s",
        ),
        Requires(
            lambda spec: any(prompt.follows for prompt in spec.prompts),
            "needs conversations that are played turn by turn. Give a file that has some, with "
            "--turns all if it holds their answers.",
            switch="turns",
        ),
    ] = 0
    system: Annotated[
        UserText,
        Setting(
            "System",
            "A system message, for each prompt that has none of its own.",
            chooses="prompt",
        ),
        Requires(
            _lacks_a_system_message,
            "has no effect, since every prompt has a system message of its own. Leave it out.",
        ),
    ] = ""
    raw: Annotated[
        bool,
        Setting(
            "No chat template",
            "Sends the prompt as it is, without the chat template.",
            excludes=("chat",),
            chooses="prompt",
            per_request=True,
        ),
        Requires(
            _has_no_conversation,
            "cannot apply to conversations, which need the chat template. Leave it out, or send "
            "only the first of several turns, with --turns one.",
        ),
    ] = False
    prefix: Annotated[
        UserText | None,
        Setting(
            "Prefix",
            "For fill-in-the-middle, the code before the gap.",
            excludes=("prompt", "prompts"),
            chooses="prompt",
        ),
    ] = None
    suffix: Annotated[
        UserText | None,
        Setting(
            "Suffix",
            "For fill-in-the-middle, the code after the gap.",
            excludes=("prompt", "prompts"),
            chooses="prompt",
        ),
    ] = None
    fim: Annotated[
        Fim,
        Requires(
            lambda spec: spec.is_infill,
            "applies only to an infill. Give a prefix and a suffix, or leave it out.",
            switch="prompt",
        ),
    ] = Fim()

    tools: Annotated[
        tuple[Annotated[dict[str, Any], AfterValidator(as_openai_tool)], ...],
        Setting(
            "Tools",
            "A JSON or YAML file of tool definitions, in OpenAI's, Anthropic's or MCP's "
            "form, for the chat template.",
            from_file=True,
            chooses="prompt",
            per_request=True,
        ),
        _FOR_THE_TEMPLATE,
    ] = ()
    tool_choice: Annotated[
        UserText,
        Setting(
            "Tool choice",
            "Constrains tool calls to the tools' schemas. With auto the model may also answer in "
            "text, with required it must call a tool, and with a tool's name it must call that "
            "tool.",
            "template",
            width=4,
            unset="calls are not constrained",
            suggestions=(AUTO, REQUIRED),
            per_request=True,
        ),
        Requires(
            lambda spec: spec.tools or any("tools" in prompt.settings for prompt in spec.prompts),
            "needs tools to choose from. Add --tools FILE, or leave it out.",
            switch="tools",
        ),
    ] = ""
    template_args: Annotated[
        tuple[Annotated[UserText, AfterValidator(_assignment)], ...],
        BeforeValidator(_as_assignments),
        Setting(
            "Template arguments",
            "KEY=VALUE for the chat template, as in enable_thinking=false.",
            "template",
            width=4,
            example='"enable_thinking=false"',
            options=("--template-arg",),
            chooses="prompt",
            per_request=True,
        ),
        _FOR_THE_TEMPLATE,
    ] = ()
    ollama_template: Annotated[
        UserText,
        Setting(
            "Ollama template",
            "A Modelfile's TEMPLATE, in place of the model's chat template. Ollama must be "
            "installed, since it renders the prompt.",
            "template",
            width=4,
            unset="the model's own",
            keeps_whitespace=True,
            chooses="prompt",
            backends=LOCAL_ONLY,
        ),
        _FOR_THE_TEMPLATE,
    ] = ""

    @property
    def template_values(self) -> dict[str, Any]:
        """Each is read as JSON, or else as text."""
        pairs = (argument.partition("=") for argument in self.template_args)
        return {name.strip(): _literal(value) for name, _, value in pairs}

    @property
    def chooses_tools(self) -> bool:
        """Whether the run, or any of its prompts, has a tool choice."""
        return bool(
            self.tool_choice or any(prompt.settings.get("tool_choice") for prompt in self.prompts)
        )

    @property
    def is_a_recording(self) -> bool:
        return any(prompt.recorded for prompt in self.prompts)

    @property
    def is_infill(self) -> bool:
        return self.distinct_prompts[0].prefix is not None

    @property
    def distinct_prompts(self) -> tuple[Prompt, ...]:
        """The set, or the single prompt."""
        if self.prompts:
            return self.prompts
        if self.prefix is None and self.suffix is None:
            return (Prompt(text=self.prompt),)
        return (Prompt(prefix=self.prefix or "", suffix=self.suffix or ""),)
