"""What a run is: everything that the user chooses."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from decodescope.errors import DecodescopeError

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
    device: str = "auto"
    dtype: Dtype = "auto"
    trust_remote_code: bool = False
    random_weights: bool = False
    runtime: RuntimeName = "auto"
    threads: int | None = Field(default=None, ge=1, le=1024)
    detail: Detail = "full"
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

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if device not in ("auto", "cpu", "mps", "cuda") and not (
            device.startswith("cuda:") and device.removeprefix("cuda:").isdecimal()
        ):
            raise ValueError("should be auto, cpu, mps, cuda or cuda:N")
        return device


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
