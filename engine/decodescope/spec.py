"""What a run is: everything that the user chooses."""

import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from decodescope.errors import DecodescopeError
from decodescope.samplers import OURS, Knobs, Rule, check_name, is_file, parse_order, rule_of

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TEXT_LENGTH = 4_000_000
MAX_BATCH_SIZE = 256
MAX_PROMPTS = 100_000

GrammarFormat = Literal["json", "gbnf", "lark", "regex"]
EngineName = Literal["llguidance", "xgrammar", "outlines", "llama.cpp"]
GrammarEngineName = Literal["auto", "llguidance", "xgrammar", "outlines", "llama.cpp"]
StrategyName = Literal["mask-first", "sample-first", "truncate-first"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
RuntimeName = Literal["auto", "compiled", "static", "eager"]
Detail = Literal["full", "timing"]
Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]

GRAMMAR_FORMATS: dict[GrammarFormat, str] = {
    "json": "JSON Schema",
    "gbnf": "GBNF",
    "lark": "Lark",
    "regex": "Regex",
}


def _known_device(device: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", device):
        raise ValueError("should be auto, cpu, mps, cuda or cuda:N")
    return device


def _known_order(order: str) -> str:
    parse_order(order)
    return order


Device = Annotated[str, AfterValidator(_known_device)]
Order = Annotated[str, AfterValidator(_known_order)]
SamplerName = Annotated[str, AfterValidator(check_name)]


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
    def knobs(self) -> Knobs:
        return Knobs(self.temperature, self.top_k, self.top_p, self.min_p)

    @property
    def rule(self) -> Rule:
        return rule_of(self.sampler, self.order)


class Grammar(Settings):
    format: GrammarFormat
    text: Text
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
    prompt: Text = ""
    prompts: tuple[Text, ...] = Field(default=(), max_length=MAX_PROMPTS)
    batch_size: int = Field(default=1, ge=1, le=MAX_BATCH_SIZE)
    system: Text = ""
    raw: bool = False
    max_tokens: int = Field(default=256, ge=1, le=10_000_000)
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    sampling: Sampling = Sampling()
    grammar: Grammar | None = None

    @property
    def slots(self) -> int:
        """How many requests are decoded at once."""
        return min(self.batch_size, len(self.prompts) or self.batch_size)

    @property
    def first_prompt(self) -> str:
        return self.prompts[0] if self.prompts else self.prompt


def validated(kind: type[S], settings: dict[str, Any]) -> S:
    """Names the first setting that is wrong, in one plain sentence."""
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        raise DecodescopeError(_explain(error)) from error


def make_spec(settings: dict[str, Any]) -> RunSpec:
    spec = validated(RunSpec, settings)
    if spec.prompt and spec.prompts:
        raise DecodescopeError("Both a prompt and a set of prompts were given. Keep one.")
    if "prompt" not in settings and not spec.prompts:
        raise DecodescopeError("No prompt was given. Set one and run again.")
    sampler = spec.sampling.sampler
    if spec.sampling.order and sampler != OURS and not is_file(sampler):
        raise DecodescopeError(f"The sampler {sampler} has an order of its own. Clear the order.")
    if spec.grammar and spec.grammar.strategy == "truncate-first" and sampler != OURS:
        raise DecodescopeError(
            f"truncate-first must see the survivors, which only the sampler {OURS} shows. "
            "Choose that sampler, or another strategy."
        )
    return spec


def _explain(error: ValidationError) -> str:
    problem = min(error.errors(), key=lambda each: each["type"] == "missing")
    name = next(part for part in reversed(problem["loc"]) if isinstance(part, str))
    if problem["type"] == "missing":
        return f"No {name} was given. Set one and run again."
    if problem["type"] == "extra_forbidden":
        where = ".".join(map(str, problem["loc"]))
        return f"There is no setting named {where}. Check its spelling and place."
    rule = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
    return f"The setting {name} is {problem['input']!r:.60}; it {_as_clause(rule)}."


def _as_clause(rule: str) -> str:
    _, should, rest = rule.partition("should")
    return should + rest if should else f"is not valid: {rule}"
