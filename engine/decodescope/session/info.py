"""The facts of a run that are not rows: where it ran, and how it ended."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from decodescope.spec.declaration import Changes
from decodescope.spec.groups.model import LLAMA_CPP
from decodescope.spec.like import stack_of, without_stack
from decodescope.spec.resolving import without_idle_settings
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import SETTINGS, with_values
from decodescope.stacks.facts import STACKS, StackName

RunStatus = Literal["running", "finished", "stopped", "failed", "interrupted"]
# The kinds of prompt check that fail their requests.
UNRUNNABLE = ("too_long", "unusable")


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class LoadedModelInfo(FrozenModel):
    revision: str | None
    # Each is None where a server does not tell it.
    architecture: str | None
    parameters: int | None
    device: str | None
    dtype: str | None
    context_length: int | None
    eos_ids: tuple[int, ...]
    # The sampler settings that its files recommend, by their dotted keys.
    recommended: dict[str, int | float] = Field(default_factory=dict)


class Hardware(FrozenModel):
    system: str
    cpu: str
    cpu_cores: int
    cpu_threads: int
    memory_bytes: int
    accelerator: str | None
    # Whether it has instructions for that type. None where that is not known.
    cpu_has_bfloat16: bool | None = None


class SetupTimes(FrozenModel):
    """Work before the request arrives. None where an earlier run had done it, or none was due."""

    load_ms: float | None
    runtime_ms: float | None
    grammar_engine_ms: float | None
    warm_up_ms: float
    # Our own checks of the grammars.
    grammar_check_ms: float | None = None


class PromptCheck(FrozenModel):
    """Something wrong with these requests' prompts. The message tells of the first."""

    kind: str
    requests: tuple[int, ...]
    message: str


class DraftInfo(FrozenModel):
    length: int
    # A draft model's.
    revision: str | None


class Observed(FrozenModel):
    """What the back end could see. Distributions and drafts show by their own tables."""

    stage_times: bool = True
    # Without them, the vocabulary is the session's own list of the pieces of text that arrived,
    # and a prompt has only its length.
    token_ids: bool = True
    # Without them, a row of `tokens` is a chunk of a stream, which may hold several tokens. Only a
    # request's result then says how many it had.
    token_counts: bool = True
    # Without them there are only the likeliest few tokens, and only for some of the output.
    whole_distributions: bool = True
    # A step is one pass of the engine, for any number of requests. It is marked as a prefill if it
    # read any prompt. Without them, a step is one delivery of a stream to one request.
    engine_steps: bool = True
    # Why each token came out: how it got past the grammar, where a minimum length kept the model
    # from ending, which tokens were drafted, and what rejected them.
    decisions: bool = True
    # Without it, the prompts are empty, and each piece of an output is the same placeholder.
    text: bool = True

    @model_validator(mode="before")
    @classmethod
    def _follow_the_stage_times(cls, given: Any) -> Any:
        """Sessions of formats 1 and 2 lack the last two, and had them wherever they had stages."""
        if not isinstance(given, dict):
            return given
        is_timed = given.get("stage_times", True)
        return {"engine_steps": is_timed, "decisions": is_timed} | given


class ServerInfo(FrozenModel):
    kind: str
    title: str
    # Without any password or query.
    url: str
    version: str | None = None
    # How many requests it decodes at once, and whether it drafts tokens, if it tells.
    slots: int | None = None
    speculates: bool | None = None
    has_chat_template: bool | None = None
    # Whether it holds a grammar back until the reasoning has ended.
    parses_reasoning: bool | None = None
    # Its own limit on an output's tokens, for a request that gives none.
    token_limit: int | None = None
    # The name of its only model, if it answers to any and a recorded application gave another.
    only_model: str | None = None
    # Where in its sampler it takes them. It goes on from "The probabilities are".
    logprobs: str = ""
    # Whether its prompt cache is known to have held nothing of the run's prompts at the start.
    starts_cold: bool = False
    # What it did before the first timed request: loading the model, and compiling the grammars.
    load_ms: float | None = None
    compile_ms: float | None = None


class RunInfo(FrozenModel):
    started: datetime
    # What the requests share. Their prompts are in the session's tables.
    spec: RunSpec
    model: LoadedModelInfo
    runtime: str
    grammar_engine: str | None
    draft: DraftInfo | None
    clock: str
    observed: Observed = Observed()
    # A run has a server, or else the hardware and the set-up times of our own engine.
    server: ServerInfo | None = None
    # Where requests that were not ours were taken in: at the proxy's URL, or inside the server.
    recorded_at: str | None = None
    hardware: Hardware | None
    versions: dict[str, str]
    setup: SetupTimes | None
    # The run's grammar is compiled once, as the first request arrives. A prompt's own has its time
    # in the table of starts.
    compile_ms: float | None
    checks: tuple[PromptCheck, ...]
    # What a reader must know in order to read the figures rightly.
    notes: tuple[str, ...]

    @property
    def is_inside_a_server(self) -> bool:
        return bool(self.server) and self.observed.engine_steps

    @property
    def stack(self) -> StackName | None:
        """The one that the run was on, or was like."""
        if self.server:
            return next((name for name in STACKS if name == self.server.kind), None)
        return stack_of(self.spec, self.runtime == LLAMA_CPP)

    def to_repeat(self, spec: RunSpec) -> RunSpec:
        """The spec, held to the revision that ran. A file cannot opt its reader in to code."""
        values: Changes = {"revision": self.model.revision, "trust_remote_code": False}
        if self.server:
            # Another server has other defaults.
            left = (key for key in spec.left_to_stack if key in SETTINGS)
            values |= {key: SETTINGS[key].default for key in left}
        if spec.batch_size == spec.automatic_batch_size:
            values["batch_size"] = None
        is_gguf = spec.model.lower().endswith(".gguf")
        if is_gguf and spec.runtime == "auto" and self.runtime != LLAMA_CPP and not self.server:
            # In format 1, that was the only way to run one.
            values["runtime"] = "transformers"
        if self.draft and spec.speculation:
            values |= {
                "speculation.revision": self.draft.revision,
                "speculation.trust_remote_code": None,
            }
        return without_idle_settings(with_values(without_stack(spec, self.stack), values))


class Outcome(FrozenModel):
    status: RunStatus
    message: str = ""


class Progress(FrozenModel):
    """Set-up work under way. `fraction` is None where its length is unknown."""

    text: str
    fraction: float | None = None
