"""What a run is: everything that the user chooses."""

import re
import reprlib
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH
from decodescope.grammar.formats import GrammarFormat
from decodescope.sampling.samplers import (
    OURS,
    SamplerRule,
    SamplingParams,
    check_sampler_name,
    is_sampler_file,
    parse_order,
    rule_of,
)
from decodescope.spec.tensorrt import with_speculation

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_BATCH_SIZE = 256
MAX_PROMPTS = 100_000
MAX_DRAFT_LENGTH = 32

GrammarEngineName = Literal["auto", "llguidance", "xgrammar", "outlines", "llama.cpp"]
StrategyName = Literal["mask-first", "sample-first", "truncate-first"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
RuntimeName = Literal["auto", "compiled", "static", "eager"]
Detail = Literal["full", "timing"]
FimOrder = Literal["PSM", "SPM", "PS", "SP", "joined"]
UserText = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]
# Settings by their dotted names, such as "grammar.engine".
Changes = dict[str, Any]
Stops = tuple[Annotated[str, Field(min_length=1)], ...]
TokenIds = tuple[Annotated[int, Field(ge=0, lt=2**31)], ...]


def _known_device(device: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", device):
        raise ValueError("should be auto, cpu, mps, cuda or cuda:N")
    return device


def _known_order(order: str) -> str:
    parse_order(order)
    return order


def _plain_drafter(name: str) -> str:
    return name.lower() if name.lower() in ("ngram", "mtp") else name


DraftLength = Annotated[int, Field(ge=0, le=MAX_DRAFT_LENGTH)]
Device = Annotated[str, AfterValidator(_known_device)]
Order = Annotated[str, AfterValidator(_known_order)]
SamplerName = Annotated[str, AfterValidator(check_sampler_name)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


S = TypeVar("S", bound=Settings)


class Sampling(Settings):
    """The defaults leave the model's distribution as it is."""

    temperature: float = Field(default=1.0, ge=0, le=100)
    top_k: int = Field(default=0, ge=0, lt=2**31)
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    seed: int = Field(default=0, ge=0, lt=2**64)
    sampler: SamplerName = OURS
    # The order that our sampler follows, or that a sampler file is said to follow.
    order: Order | None = None

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(self.temperature, self.top_k, self.top_p, self.min_p)

    def seed_of(self, request: int) -> int:
        return (self.seed + request) % 2**64

    @property
    def rule(self) -> SamplerRule:
        return rule_of(self.sampler, self.order)


class Grammar(Settings):
    format: GrammarFormat
    text: UserText
    engine: GrammarEngineName = "auto"
    strategy: StrategyName = "mask-first"
    # Between two JSON tokens. Unbounded, a small model can emit blanks until the token limit.
    max_blanks: int = Field(default=20, ge=1, le=1000)

    @property
    def chosen_engine(self) -> str:
        if self.engine != "auto":
            return self.engine
        # llguidance's greedy lexer changes what some GBNF means, and xgrammar silently ignores
        # schema keywords that llguidance either enforces or refuses.
        return "xgrammar" if self.format == "gbnf" else "llguidance"


class Speculation(Settings):
    # "ngram", "mtp", or a draft model.
    draft: Annotated[str, Field(min_length=1), AfterValidator(_plain_drafter)]
    revision: str | None = None
    max_draft_len: DraftLength | None = None
    num_nextn_predict_layers: DraftLength | None = None
    # The shortest earlier match of the text's end whose continuation is copied as the draft.
    suffix_threshold: int | None = Field(default=None, ge=1)
    relaxed: bool = False
    relaxed_topk: int = Field(default=1, ge=1)
    relaxed_delta: float = Field(default=0, ge=0, le=1)
    thinking_start: str | int = "<think>"
    thinking_end: str | int = "</think>"
    # Whether the same tokens are timed again without drafts, after the run.
    baseline: bool = True
    # Settings of TensorRT-LLM that were given, and mean nothing here.
    ignored: tuple[str, ...] = ()

    def draft_length(self, checkpoint_heads: int | None) -> int:
        """An explicit 0 is a length like any other."""
        usual = 8 if self.draft == "ngram" else 4
        lengths = (self.max_draft_len, self.num_nextn_predict_layers, checkpoint_heads, usual)
        return next(length for length in lengths if length is not None)

    @property
    def min_ngram(self) -> int | None:
        return self.suffix_threshold or (2 if self.draft == "ngram" else None)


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


class Fim(Settings):
    """Overrides what was found of a model's fill-in-the-middle. A token is its text or its id."""

    prefix_token: str | int | None = None
    suffix_token: str | int | None = None
    middle_token: str | int | None = None
    end_tokens: tuple[str | int, ...] = ()
    order: FimOrder | None = None


class SLO(Settings):
    """At the 99th percentile."""

    ttft_ms: float | None = Field(default=None, gt=0)
    tpot_ms: float | None = Field(default=None, gt=0)


# MLPerf Inference's, for its server and interactive scenarios.
SLO_PRESETS = {
    name: SLO(ttft_ms=ttft_ms, tpot_ms=tpot_ms)
    for name, ttft_ms, tpot_ms in (
        ("llama2-70b", 2000, 200),
        ("llama2-70b-interactive", 450, 40),
        ("mixtral-8x7b", 2000, 200),
        ("llama3.1-8b", 2000, 100),
        ("llama3.1-8b-interactive", 500, 30),
        ("llama3.1-405b", 6000, 175),
        ("llama3.1-405b-interactive", 4500, 80),
        ("deepseek-r1", 2000, 80),
        ("deepseek-r1-interactive", 1500, 15),
    )
}


def _preset(limits: Any) -> Any:
    if isinstance(limits, str) and limits.lower() not in SLO_PRESETS:
        raise ValueError(f"should be one of {', '.join(SLO_PRESETS)}")
    return SLO_PRESETS[limits.lower()] if isinstance(limits, str) else limits


def _bare(prompt: Any) -> Any:
    return {"text": prompt} if isinstance(prompt, str) else prompt


class RunSpec(Settings):
    model: str = Field(default=DEFAULT_MODEL, min_length=1)
    revision: str | None = None
    device: Device = "auto"
    dtype: Dtype = "auto"
    trust_remote_code: bool = False
    random_weights: bool = False
    runtime: RuntimeName = "auto"
    threads: int | None = Field(default=None, ge=1, le=1024)
    detail: Detail = "full"
    # Places in the first request's output whose full logits are kept, beside a few that always are.
    keep_logits: tuple[Annotated[int, Field(ge=0)], ...] = Field(default=(), max_length=1000)
    prompt: UserText = ""
    prompts: tuple[Annotated[Prompt, BeforeValidator(_bare)], ...] = Field(
        default=(), max_length=MAX_PROMPTS
    )
    prefix: UserText | None = None
    suffix: UserText | None = None
    fim: Fim = Fim()
    # With neither, the requests all arrive at once. The rate is in requests a second.
    concurrency: int | None = Field(default=None, ge=1, le=MAX_PROMPTS)
    rate: float | None = Field(default=None, ge=0.001)
    limits: Annotated[SLO, BeforeValidator(_preset)] = SLO()
    batch_size: int = Field(default=1, ge=1, le=MAX_BATCH_SIZE)
    system: UserText = ""
    raw: bool = False
    max_tokens: int = Field(default=256, ge=1, le=10_000_000)
    min_tokens: int = Field(default=0, ge=0, le=10_000_000)
    stop: Stops = ()
    sampling: Sampling = Sampling()
    grammar: Grammar | None = None
    speculation: Speculation | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_tensorrt(cls, settings: Any) -> Any:
        return with_speculation(settings) if isinstance(settings, dict) else settings

    @property
    def slots(self) -> int:
        """How many requests are decoded at once."""
        return min(self.batch_size, len(self.prompts) or self.batch_size)

    @property
    def all_prompts(self) -> tuple[Prompt, ...]:
        """One for each request. A single prompt fills the batch with copies of itself."""
        if self.prompts:
            return self.prompts
        if self.prefix is None and self.suffix is None:
            return (Prompt(text=self.prompt),) * self.slots
        return (Prompt(prefix=self.prefix or "", suffix=self.suffix or ""),) * self.slots


def validated(kind: type[S], settings: dict[str, Any]) -> S:
    """Names the first setting that is wrong, in one plain sentence."""
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        raise DecodescopeError(_explain(error)) from error


def make_spec(settings: dict[str, Any]) -> RunSpec:
    spec = validated(RunSpec, settings)
    kinds = {
        "a prompt": spec.prompt,
        "a set of prompts": spec.prompts,
        "a prefix or suffix": (spec.prefix, spec.suffix) != (None, None),
    }
    if len(given := [kind for kind, value in kinds.items() if value]) > 1:
        raise DecodescopeError(f"Both {given[0]} and {given[1]} were given. Keep one.")
    if "prompt" not in settings and not given:
        raise DecodescopeError("No prompt was given. Set one and run again.")
    if spec.concurrency and spec.rate:
        raise DecodescopeError("Both a concurrency and a rate were given. Keep one.")
    if spec.min_tokens > spec.max_tokens:
        raise DecodescopeError(
            f"The minimum of {spec.min_tokens:,} tokens is over the limit of {spec.max_tokens:,}."
        )
    if spec.concurrency and "batch_size" not in settings:
        spec = spec.model_copy(update={"batch_size": min(spec.concurrency, MAX_BATCH_SIZE)})
    sampler = spec.sampling.sampler
    if spec.sampling.order and sampler != OURS and not is_sampler_file(sampler):
        raise DecodescopeError(f"The sampler {sampler} has an order of its own. Clear the order.")
    if spec.grammar and spec.grammar.strategy == "truncate-first" and sampler != OURS:
        raise DecodescopeError(
            f"truncate-first must see the survivors, which only the sampler {OURS} shows. "
            "Choose that sampler, or another strategy."
        )
    return spec


def changed(spec: RunSpec, changes: Changes) -> RunSpec:
    settings = dict(spec)
    for name, value in changes.items():
        group, _, inner = name.partition(".")
        settings[group] = dict(settings.get(group) or {}) | {inner: value} if inner else value
    return make_spec(settings)


def _explain(error: ValidationError) -> str:
    problem = min(error.errors(), key=lambda each: each["type"] == "missing")
    name = next(part for part in reversed(problem["loc"]) if isinstance(part, str))
    if problem["type"] == "missing":
        return f"No {name} was given. Set one and run again."
    if problem["type"] == "extra_forbidden":
        where = ".".join(map(str, problem["loc"]))
        return f"There is no setting named {where}. Check its spelling and place."
    rule = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
    return f"The setting {name} is {reprlib.repr(problem['input']):.60}; it {_as_clause(rule)}."


def _as_clause(rule: str) -> str:
    _, should, rest = rule.partition("should")
    return should + rest if should else f"is not valid: {rule}"
