"""The facts of a run that are not rows: where it ran, and how it ended."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

from decodescope.spec.run_spec import RunSpec

RunStatus = Literal["running", "finished", "stopped", "failed", "interrupted"]
# The kinds of prompt check that fail their requests.
UNRUNNABLE = ("too_long", "unusable")


class Facts(BaseModel):
    model_config = ConfigDict(frozen=True)


class LoadedModelInfo(Facts):
    revision: str | None
    architecture: str
    parameters: int
    device: str
    dtype: str
    context_length: int | None
    eos_ids: tuple[int, ...]


class Hardware(Facts):
    system: str
    cpu: str
    cpu_cores: int
    cpu_threads: int
    memory_bytes: int
    accelerator: str | None


class SetupTimes(Facts):
    """Work before the request arrives. None where an earlier run had done it, or none was due."""

    load_ms: float | None
    runtime_ms: float | None
    grammar_engine_ms: float | None
    warm_up_ms: float


class PromptCheck(Facts):
    """Something wrong with these requests' prompts. The message tells of the first."""

    kind: str
    requests: tuple[int, ...]
    message: str


class DraftInfo(Facts):
    length: int
    # A draft model's.
    revision: str | None


class RunInfo(Facts):
    started: datetime
    spec: RunSpec
    model: LoadedModelInfo
    runtime: str
    grammar_engine: str | None
    draft: DraftInfo | None
    clock: str
    hardware: Hardware
    versions: dict[str, str]
    setup: SetupTimes
    # The grammar is compiled once, as the first request arrives.
    compile_ms: float | None
    checks: tuple[PromptCheck, ...]
    # What a reader must know in order to read the figures rightly.
    notes: tuple[str, ...]

    def spec_to_repeat(self) -> RunSpec:
        """The spec, held to the revision that ran. A file cannot opt its reader in to code."""
        changes: dict[str, object] = {"revision": self.model.revision, "trust_remote_code": False}
        if self.draft and (speculation := self.spec.speculation):
            changes["speculation"] = speculation.model_copy(
                update={"revision": self.draft.revision}
            )
        return self.spec.model_copy(update=changes)


class Outcome(Facts):
    status: RunStatus
    message: str = ""


class Progress(Facts):
    """Set-up work under way. `fraction` is None where its length is unknown."""

    text: str
    fraction: float | None = None
