"""The settings of speculative decoding."""

from typing import Annotated

from pydantic import AfterValidator, Field

from decodescope.sampling.params import MAX_DRAFT_LENGTH
from decodescope.spec.declaration import LOCAL_ONLY, Requires, Setting, Settings, TokenName

_BUILT_IN_DRAFTERS = ("ngram", "mtp")
_WHEN_RELAXED = Requires(
    lambda speculation: speculation.relaxed,
    "applies only to relaxed acceptance. Turn that on, or leave the setting out.",
    switch="speculation.relaxed",
)


def _plain_drafter(name: str) -> str:
    return name.lower() if name.lower() in _BUILT_IN_DRAFTERS else name


class Speculation(Settings):
    draft: Annotated[
        str,
        Field(min_length=1),
        AfterValidator(_plain_drafter),
        Setting(
            "Drafter",
            "The drafter for speculative decoding: ngram (prompt lookup), mtp (the checkpoint's "
            "multi-token prediction heads), a smaller model with the same vocabulary, or none.",
            "speculation",
            width=3,
            unset="none",
            suggestions=_BUILT_IN_DRAFTERS,
            backends=LOCAL_ONLY,
        ),
    ]
    max_draft_len: Annotated[
        int | None,
        Field(ge=0, le=MAX_DRAFT_LENGTH),
        Setting(
            "Draft length",
            "The number of tokens to draft in each round.",
            "speculation",
            unset="auto",
        ),
    ] = None
    suffix_threshold: Annotated[
        int | None,
        Field(ge=1),
        Setting(
            "Min n-gram",
            "Copies the draft from earlier in the text when at least this many of the last tokens "
            "match there.",
            "speculation",
            unset="auto",
        ),
    ] = None
    num_nextn_predict_layers: Annotated[
        int | None,
        Field(ge=0, le=MAX_DRAFT_LENGTH),
        Setting(
            "MTP layers",
            "TensorRT-LLM's older name for the draft length.",
            "speculation",
            unset="auto",
        ),
        Requires(
            lambda speculation: (
                speculation.max_draft_len in (None, speculation.num_nextn_predict_layers)
            ),
            "has no effect beside another max_draft_len. Keep one.",
            switch="speculation.max_draft_len",
        ),
    ] = None
    revision: Annotated[
        str | None,
        Setting(
            "Revision",
            "A draft model's branch, tag or commit on the hub.",
            "speculation",
            width=2,
            unset="latest",
            options=("--draft-revision",),
            belongs_to="speculation.draft",
        ),
        Requires(
            lambda speculation: speculation.has_draft_model,
            "applies only to a draft model. Leave it out.",
        ),
    ] = None
    baseline: Annotated[
        bool,
        Setting(
            "Time a baseline",
            "After the run, times the same tokens without speculation, to measure the speed-up.",
            "speculation",
            width=2,
        ),
    ] = True
    relaxed: Annotated[
        bool,
        Setting(
            "Relaxed acceptance",
            "Accepts more draft tokens while the model is thinking, which changes the output.",
            "speculation",
            width=2,
            options=("--relaxed/--exact",),
        ),
    ] = False
    relaxed_topk: Annotated[
        int,
        Field(ge=1),
        Setting(
            "Relaxed top-k",
            "Under relaxed acceptance, a draft token must be among this many top tokens.",
            "speculation",
        ),
        _WHEN_RELAXED,
    ] = 1
    relaxed_delta: Annotated[
        float,
        Field(ge=0, le=1),
        Setting(
            "Relaxed delta",
            "Under relaxed acceptance, a draft token's probability must be within this much of "
            "the top token's.",
            "speculation",
        ),
        _WHEN_RELAXED,
    ] = 0
    thinking_start: Annotated[
        TokenName,
        Setting(
            "Thinking starts with",
            "The token that begins a thinking span, as its text or id.",
            "speculation",
        ),
        _WHEN_RELAXED,
    ] = "<think>"
    thinking_end: Annotated[
        TokenName,
        Setting(
            "Thinking ends with",
            "The token that ends a thinking span, as its text or id.",
            "speculation",
        ),
        _WHEN_RELAXED,
    ] = "</think>"
    # Whether the draft model's own code may run. None follows the target's; see `Trust`.
    trust_remote_code: bool | None = None
    # Keys of TensorRT-LLM's block that were given, and mean nothing here.
    ignored: tuple[str, ...] = ()

    @property
    def has_draft_model(self) -> bool:
        return self.draft not in _BUILT_IN_DRAFTERS

    def draft_length(self, checkpoint_heads: int | None) -> int:
        """An explicit 0 is a length like any other."""
        usual = 8 if self.draft == "ngram" else 4
        lengths = (self.max_draft_len, self.num_nextn_predict_layers, checkpoint_heads, usual)
        return next(length for length in lengths if length is not None)

    @property
    def min_ngram(self) -> int | None:
        return self.suffix_threshold or (2 if self.draft == "ngram" else None)
