"""One request's prompt, and the settings of an infill."""

from typing import Annotated, Literal

from pydantic import Field

from decodescope.spec.declaration import Setting, Settings, TokenName, UserText

MAX_PROMPTS = 100_000
FimOrder = Literal["PSM", "SPM", "PS", "SP", "joined"]
Stops = tuple[Annotated[str, Field(min_length=1)], ...]
TokenIds = tuple[Annotated[int, Field(ge=0, lt=2**31)], ...]


class Turn(Settings):
    role: str
    content: UserText


class Prompt(Settings):
    """One request: a text, a conversation, token ids, or the code around a gap."""

    text: UserText | None = None
    # Whether the text has been through a chat template already.
    templated: bool = False
    messages: tuple[Turn, ...] = ()
    ids: TokenIds = ()
    prefix: UserText | None = None
    suffix: UserText = ""
    # The expected output, or only its length in tokens, EOS included.
    reference: UserText | None = None
    reference_length: int | None = Field(default=None, ge=0, lt=2**31)
    stop: Stops = ()
    # Tokens to put out in place of those drawn, so that two runs time the same text.
    forced: TokenIds = ()
    # Where it stands in its file, and the id that the file gives it.
    place: str = ""
    name: str = ""

    @property
    def excerpt(self) -> str:
        shown = self.messages[-1].content if self.messages else self.text or self.prefix
        return f"{len(self.ids):,} token ids" if shown is None and self.ids else shown or ""


def _fim_token(role: str) -> Setting:
    return Setting(
        role.title(),
        f"The text or id of the {role} token, in place of the one that was found.",
        "infill",
        unset="detected",
        options=(f"--fim-{role}-token",),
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
            options=("--fim-end-token",),
            chooses="prompt",
        ),
    ] = ()
