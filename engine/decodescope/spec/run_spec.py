"""What a run is: everything that the user chooses."""

from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from decodescope.formatting import listed
from decodescope.grammar.formats import GRAMMAR_FILES
from decodescope.spec.declaration import LOCAL_ONLY, SERVER_ONLY, Requires, Setting, Switch
from decodescope.spec.groups.grammar import Grammar
from decodescope.spec.groups.model import LLAMA_CPP, ModelSettings
from decodescope.spec.groups.prompts import MAX_PROMPTS, Prompt, PromptSettings, Stops
from decodescope.spec.groups.sampling import Sampling
from decodescope.spec.groups.slo import SLO, SLO_PRESETS, from_preset
from decodescope.spec.groups.speculation import Speculation
from decodescope.spec.groups.written import WrittenField
from decodescope.spec.timestamps import is_timestamp_column
from decodescope.stacks.facts import StackName
from decodescope.stacks.request_fields import Api
from decodescope.stacks.tensorrt import with_speculation

MAX_BATCH_SIZE = 256
MAX_TOKENS = 10_000_000

RuntimeName = Literal["auto", "llama.cpp", "transformers", "compiled", "static", "eager"]
CacheType = Literal["f16", "f32", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
_ON_LLAMA_CPP = Requires(
    lambda spec: spec.runtime in ("auto", LLAMA_CPP),
    "applies only to the runtime llama.cpp. Leave it out.",
)


def _is_all_text(spec: "RunSpec") -> bool:
    return all(prompt.text is not None or prompt.messages for prompt in spec.all_prompts)


class RunSpec(PromptSettings, ModelSettings):
    """The settings of a run. `decodescope run --help` explains each."""

    grammar: Annotated[
        Grammar | None,
        Setting(
            "Grammar",
            f"{GRAMMAR_FILES} none turns the grammar off.",
            from_file=True,
        ),
    ] = None
    like: Annotated[
        StackName | None,
        Setting(
            "Behave like",
            "Uses the grammar engine, grammar strategy, sampler order and default values of this "
            "serving stack. Settings that you give still apply.",
            "model",
            width=2,
            unset="none",
            backends=LOCAL_ONLY,
        ),
    ] = None
    # The sampler's settings that the user did not give. A server, or `like`, chooses them.
    left_to_stack: tuple[str, ...] = ()
    sampling: Sampling = Sampling()
    max_tokens: Annotated[
        int,
        Field(ge=1, le=MAX_TOKENS),
        Setting(
            "Max tokens", "The maximum number of tokens to generate.", "decoding", per_request=True
        ),
    ] = 256
    min_tokens: Annotated[
        int,
        Field(ge=0, le=MAX_TOKENS),
        Setting(
            "Min tokens",
            "Suppresses EOS for this many tokens, which changes the outputs.",
            "decoding",
            options=("--min-tokens", "--min-new-tokens"),
            per_request=True,
        ),
    ] = 0
    stop: Annotated[
        Stops,
        Setting(
            "Stop strings",
            "A string that ends the output, and is cut from it.",
            "decoding",
            width=4,
            example=r'"\n\n", "END"',
        ),
    ] = ()
    speculation: Speculation | None = None

    batch_size: Annotated[
        int | None,
        Field(ge=1, le=MAX_BATCH_SIZE),
        Setting(
            "Batch size",
            "The number of requests that are decoded together. A single prompt is copied to fill "
            "the batch. auto is the concurrency, or as many as the arrival rate needs, or else 1.",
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
            "Keeps this many requests in flight: a new one is sent whenever one finishes.",
            "requests",
            unset="all",
            excludes=("rate", "replay"),
        ),
        Requires(
            lambda spec: spec.prompts or spec.concurrency <= spec.slots,
            "is over the batch size, which is how many copies of a single prompt run. "
            "Raise that, or give a set of prompts or a number of requests.",
        ),
    ] = None
    rate: Annotated[
        float | None,
        Field(ge=0.001),
        Setting(
            "Rate",
            "Sends the requests at random (Poisson) times, at this mean rate.",
            "requests",
            width=2,
            unit="requests/s",
            unset="all at once",
            excludes=("concurrency",),
        ),
        Requires(
            lambda spec: len(spec.all_prompts) > 1,
            "needs more than one request. Give a set of prompts, or a number of requests.",
        ),
    ] = None
    replay: Annotated[
        bool,
        Setting(
            "Replay the timestamps",
            "Sends the requests at the timestamps in the prompts file. A rate speeds them up or "
            "slows them down.",
            "requests",
            width=4,
            excludes=("concurrency",),
        ),
        Requires(
            lambda spec: all(prompt.timestamp_ms is not None for prompt in spec.distinct_prompts),
            "needs a timestamp for every prompt. Give a file that has them, or leave it out.",
        ),
    ] = False
    speed: Annotated[
        float,
        Field(ge=0.001, le=100_000),
        Setting(
            "Replay speed",
            "Replays the timestamps this many times as fast.",
            "requests",
            width=2,
            unit="×",
        ),
        Requires(
            lambda spec: spec.replay and not spec.rate,
            "applies only to a replay of timestamps that has no rate. Leave it out.",
            switch="replay",
        ),
    ] = 1
    # It is used up when the set of prompts is made.
    requests: Annotated[
        int | None,
        Field(ge=1, le=MAX_PROMPTS, exclude=True),
        Setting(
            "Requests",
            "How many requests to send. The list of prompts is repeated or shortened to match.",
            "requests",
            width=2,
            unset="one for each prompt",
            chooses="prompt",
        ),
    ] = None
    protocol: Annotated[
        Literal["chat", "responses", "messages"] | None,
        Setting(
            "Protocol",
            "The API in which the requests are sent: OpenAI's Chat Completions or Responses, or "
            "Anthropic's Messages. auto is the one in which the server tells most.",
            "requests",
            width=2,
            unset="auto",
            backends=SERVER_ONLY,
        ),
    ] = None
    timeout: Annotated[
        float,
        Field(gt=0, le=86_400),
        Setting(
            "Time-out",
            "A request fails when the server has sent no token for this long.",
            "requests",
            width=2,
            unit="s",
            backends=SERVER_ONLY,
        ),
    ] = 120
    keep_cache: Annotated[
        bool,
        Setting(
            "Keep the server's prompt cache",
            "Lets the server reuse cached prompts. Otherwise every prompt is timed as a new one.",
            "requests",
            width=4,
            backends=SERVER_ONLY,
        ),
    ] = False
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
            f"Uses the TTFT and TPOT limits of an MLPerf benchmark: {', '.join(SLO_PRESETS)}. As "
            "in MLPerf, a pass then needs at least 459 requests.",
            "limits",
            width=2,
            unset="none",
            suggestions=tuple(SLO_PRESETS),
        ),
    ] = SLO()

    runtime: Annotated[
        RuntimeName,
        Setting(
            "Runtime",
            "auto is llama.cpp for a GGUF, and transformers for the rest. transformers uses "
            "CUDA graphs on a GPU, and a static cache for a batch. compiled adds "
            "torch.compile, static has no graphs, and eager uses the model's own cache.",
            "runtime",
            backends=LOCAL_ONLY,
        ),
    ] = "auto"
    gpu_layers: Annotated[
        int | None,
        Field(ge=0, le=100_000),
        Setting(
            "GPU layers",
            "How many of a GGUF's layers llama.cpp puts on the GPU.",
            "runtime",
            unset="all",
            backends=LOCAL_ONLY,
        ),
        _ON_LLAMA_CPP,
    ] = None
    flash_attention: Annotated[
        Switch,
        Setting(
            "Flash attention",
            "Whether llama.cpp uses flash attention.",
            "runtime",
            backends=LOCAL_ONLY,
        ),
        _ON_LLAMA_CPP,
    ] = "auto"
    kv_cache_type: Annotated[
        CacheType,
        Setting(
            "KV cache",
            "The type of llama.cpp's cached keys and values.",
            "runtime",
            backends=LOCAL_ONLY,
        ),
        _ON_LLAMA_CPP,
    ] = "f16"
    detail: Annotated[
        Literal["full", "timing"],
        Setting(
            "Record",
            "full records token probabilities and times. timing records only times, with less "
            "overhead.",
            "runtime",
        ),
    ] = "full"
    threads: Annotated[
        int | None,
        Field(ge=1, le=1024),
        Setting(
            "Threads",
            "The number of CPU threads that run the model.",
            "runtime",
            unset="auto",
            backends=LOCAL_ONLY,
        ),
    ] = None
    keep_logits: Annotated[
        tuple[Annotated[int, Field(ge=0)], ...],
        Field(max_length=1000),
        Setting(
            "Keep logits",
            "Positions in the first output whose full logits are saved, in addition to 0, 4, 16 "
            "and 64.",
            "runtime",
            example="5, 17",
            backends=LOCAL_ONLY,
        ),
        Requires(
            lambda spec: spec.detail == "full" and max(spec.keep_logits) < spec.max_tokens,
            "needs --detail full, and positions under the token limit.",
            switch="detail",
        ),
    ] = ()

    # Options of TensorRT-LLM that were given, and mean nothing here.
    ignored: tuple[str, ...] = ()
    # Of a request that was pasted for a server: the routes that it is for, and its own fields.
    pasted_api: Api | None = None
    as_written: tuple[WrittenField, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _read_tensorrt(cls, settings: Any) -> Any:
        return with_speculation(settings) if isinstance(settings, dict) else settings

    def skips_template(self, prompt: Prompt) -> bool:
        """Whether a prompt's text goes to the model as it is."""
        return (prompt.templated or self.raw) and not self.chat

    @property
    def is_open_loop(self) -> bool:
        """Whether each request arrives at a time of its own, however the others fare."""
        return bool(self.rate or self.replay)

    @property
    def notes_on_columns(self) -> list[str]:
        names = dict.fromkeys(name for prompt in self.prompts for name in prompt.unused)
        unused = [name for name in names if not (self.replay and is_timestamp_column(name))]
        if not unused:
            return []
        return [f"In the file of prompts, these were not used: {listed(unused, 40)}."]

    @property
    def automatic_batch_size(self) -> int:
        if self.is_open_loop and self.prompts:
            # Open-loop arrivals must not wait for a slot. The engine lowers this to what fits.
            return MAX_BATCH_SIZE
        return min(self.concurrency or 1, MAX_BATCH_SIZE)

    @property
    def slots(self) -> int:
        """How many requests are decoded at once."""
        batch_size = self.batch_size or self.automatic_batch_size
        # A conversation has one request under way at a time.
        firsts = (prompt for prompt in self.prompts if not prompt.follows)
        return len(list(islice(firsts, batch_size))) or batch_size

    @property
    def all_prompts(self) -> tuple[Prompt, ...]:
        """One for each request. A single prompt fills the batch with copies of itself."""
        return self.prompts or self.distinct_prompts * self.slots
