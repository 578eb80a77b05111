"""What a run is: everything that the user chooses."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from decodescope.spec.declaration import LOCAL_ONLY, Requires, Setting, Settings, UserText
from decodescope.spec.grammar import Grammar
from decodescope.spec.prompts import MAX_PROMPTS, Fim, Prompt, Stops
from decodescope.spec.sampling import Sampling
from decodescope.spec.slo import SLO, SLO_PRESETS, from_preset
from decodescope.spec.speculation import Speculation
from decodescope.spec.tensorrt import with_speculation

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_BATCH_SIZE = 256

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
RuntimeName = Literal["auto", "compiled", "static", "eager"]


def _known_device(device: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", device):
        raise ValueError("should be auto, cpu, mps, cuda or cuda:N")
    return device


def _bare(prompt: Any) -> Any:
    return {"text": prompt} if isinstance(prompt, str) else prompt


Device = Annotated[str, AfterValidator(_known_device)]


def _has_no_conversation(spec: "RunSpec") -> bool:
    return not any(prompt.messages for prompt in spec.prompts)


def _is_all_text(spec: "RunSpec") -> bool:
    return all(prompt.text is not None or prompt.messages for prompt in spec.all_prompts)


def _lacks_a_system_message(spec: "RunSpec") -> bool:
    return not all(
        prompt.messages and prompt.messages[0].role == "system" for prompt in spec.all_prompts
    )


class RunSpec(Settings):
    """The settings of a run. `decodescope run --help` explains each."""

    model: Annotated[
        str,
        Field(min_length=1),
        Setting("Model", "A hub id, a folder or a .gguf file.", chooses="model"),
    ] = DEFAULT_MODEL
    device: Annotated[
        Device,
        Setting(
            "Device",
            "cpu, mps, cuda or cuda:N. auto is CUDA, else MPS, else the CPU.",
            "model",
            suggestions=("auto", "cuda", "mps", "cpu"),
            backends=LOCAL_ONLY,
        ),
    ] = "auto"
    dtype: Annotated[
        Dtype, Setting("Dtype", "auto is the checkpoint's.", "model", backends=LOCAL_ONLY)
    ] = "auto"
    revision: Annotated[
        str | None,
        Setting(
            "Revision",
            "A hub model's branch, tag or commit.",
            "model",
            width=2,
            unset="latest",
            belongs_to="model",
            chooses="model",
            backends=LOCAL_ONLY,
        ),
    ] = None
    trust_remote_code: Annotated[
        bool,
        Setting(
            "Run its own code",
            "Runs the Python code that ships with a model that you name, with your rights.",
            "model",
            width=2,
            options=("--trust-remote-code",),
            backends=LOCAL_ONLY,
        ),
    ] = False
    random_weights: Annotated[
        bool,
        Setting(
            "Random weights",
            "Times the model's shape from its config, with no download of weights.",
            "model",
            width=2,
            options=("--random-weights/--real-weights",),
            backends=LOCAL_ONLY,
        ),
    ] = False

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
            "A .jsonl, .json, .csv, .tsv, .parquet or .txt file of prompts.",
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
            "The column that holds the prompts, if the file does not show it.",
            belongs_to="prompts",
            chooses="prompt",
        ),
        Requires(
            lambda spec: False,
            "applies only to a file of prompts. Name one with --prompts.",
            switch="prompt",
        ),
    ] = None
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
        Setting("Raw", "Skips the chat template.", excludes=("chat",), chooses="prompt"),
        Requires(
            _has_no_conversation,
            "cannot apply to conversations, which need the chat template. Leave it out.",
        ),
    ] = False
    prefix: Annotated[
        UserText | None,
        Setting(
            "Prefix",
            "The code before a gap to fill in.",
            excludes=("prompt", "prompts"),
            chooses="prompt",
        ),
    ] = None
    suffix: Annotated[
        UserText | None,
        Setting(
            "Suffix", "The code after the gap.", excludes=("prompt", "prompts"), chooses="prompt"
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

    grammar: Annotated[
        Grammar | None,
        Setting(
            "Grammar",
            "A .json (JSON Schema), .gbnf, .lark or .regex file, or none.",
            from_file=True,
        ),
    ] = None
    sampling: Sampling = Sampling()
    max_tokens: Annotated[
        int,
        Field(ge=1, le=10_000_000),
        Setting("Token limit", "The most tokens to generate.", "decoding"),
    ] = 256
    min_tokens: Annotated[
        int,
        Field(ge=0, le=10_000_000),
        Setting(
            "Min tokens",
            "Suppresses EOS for so many tokens, which changes the outputs.",
            "decoding",
            options=("--min-tokens", "--min-new-tokens"),
        ),
    ] = 0
    stop: Annotated[
        Stops,
        Setting(
            "Stop strings",
            "A string that ends the output, and is cut from it.",
            "decoding",
            width=4,
        ),
    ] = ()
    speculation: Speculation | None = None

    batch_size: Annotated[
        int | None,
        Field(ge=1, le=MAX_BATCH_SIZE),
        Setting(
            "Batch size",
            "The requests that are decoded at once. A single prompt is copied to fill the "
            "batch. auto "
            "is the concurrency, or as many as a rate needs, or else 1.",
            "requests",
            unset="auto",
            backends=LOCAL_ONLY,
        ),
    ] = None
    concurrency: Annotated[
        int | None,
        Field(ge=1, le=MAX_PROMPTS),
        Setting(
            "Concurrency",
            "Keeps so many requests under way: one arrives whenever one ends.",
            "requests",
            unset="all",
            excludes=("rate",),
        ),
        Requires(
            lambda spec: spec.prompts or spec.concurrency <= spec.slots,
            "is over the batch size, which is how many copies of a single prompt run. "
            "Raise that, or give a set of prompts.",
        ),
    ] = None
    rate: Annotated[
        float | None,
        Field(ge=0.001),
        Setting(
            "Rate",
            "The requests arrive as a Poisson process of this rate.",
            "requests",
            width=2,
            unit="requests/s",
            unset="all at once",
            excludes=("concurrency",),
        ),
        Requires(
            lambda spec: len(spec.all_prompts) > 1,
            "needs more than one request. Give a set of prompts, or a batch size to copy this one.",
        ),
    ] = None
    chat: Annotated[
        bool,
        Setting(
            "Chat template for every prompt",
            "Applies the chat template even to a column, such as input, that is otherwise taken "
            "to be templated already.",
            "requests",
            width=4,
            excludes=("raw",),
            chooses="prompt",
        ),
        Requires(_is_all_text, "cannot apply to token ids or to an infill. Leave it out."),
    ] = False
    limits: Annotated[
        SLO,
        BeforeValidator(from_preset),
        Setting(
            "MLPerf's limits",
            f"Sets both limits to MLPerf's for {', '.join(SLO_PRESETS)}.",
            "limits",
            width=2,
            suggestions=tuple(SLO_PRESETS),
        ),
    ] = SLO()

    runtime: Annotated[
        RuntimeName,
        Setting(
            "Runtime",
            "auto uses CUDA graphs on a GPU, and a static cache for a batch. compiled adds "
            "torch.compile, static has no graphs, and eager uses the model's own cache.",
            "runtime",
            backends=LOCAL_ONLY,
        ),
    ] = "auto"
    detail: Annotated[
        Literal["full", "timing"],
        Setting(
            "Record",
            "timing leaves out the distribution probe, and so every probability.",
            "runtime",
        ),
    ] = "full"
    threads: Annotated[
        int | None,
        Field(ge=1, le=1024),
        Setting(
            "Threads", "The CPU threads for torch.", "runtime", unset="auto", backends=LOCAL_ONLY
        ),
    ] = None
    keep_logits: Annotated[
        tuple[Annotated[int, Field(ge=0)], ...],
        Field(max_length=1000),
        Setting(
            "Keep logits",
            "Positions in the first output whose full logits are saved, beside 0, 4, 16 and 64.",
            "runtime",
            backends=LOCAL_ONLY,
        ),
        Requires(
            lambda spec: spec.detail == "full" and max(spec.keep_logits) < spec.max_tokens,
            "needs the detail full, and positions under the token limit.",
            switch="detail",
        ),
    ] = ()

    @model_validator(mode="before")
    @classmethod
    def _read_tensorrt(cls, settings: Any) -> Any:
        return with_speculation(settings) if isinstance(settings, dict) else settings

    @property
    def automatic_batch_size(self) -> int:
        if self.rate and self.prompts:
            # Open-loop arrivals must not wait for a slot. The engine lowers this to what fits.
            return MAX_BATCH_SIZE
        return min(self.concurrency or 1, MAX_BATCH_SIZE)

    @property
    def slots(self) -> int:
        """How many requests are decoded at once."""
        batch_size = self.batch_size or self.automatic_batch_size
        return min(batch_size, len(self.prompts) or batch_size)

    @property
    def is_infill(self) -> bool:
        return self.all_prompts[0].prefix is not None

    @property
    def all_prompts(self) -> tuple[Prompt, ...]:
        """One for each request. A single prompt fills the batch with copies of itself."""
        if self.prompts:
            return self.prompts
        if self.prefix is None and self.suffix is None:
            return (Prompt(text=self.prompt),) * self.slots
        return (Prompt(prefix=self.prefix or "", suffix=self.suffix or ""),) * self.slots
