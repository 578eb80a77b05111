"""What the decode loop needs of a model."""

from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch

from decodescope.session.info import LoadedModelInfo
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.models.progress import OnProgress
from decodescope.worker.tokenization.token_table import TokenTable
from decodescope.worker.tokenization.vocabulary import Vocabulary


class CacheShape(NamedTuple):
    slots: int
    # Tokens in a row.
    capacity: int
    # How many tokens a row may be given at once. Others are padded to the next of these.
    widths: tuple[int, ...] = (1,)
    # Whether a rewind may undo several calls, as a draft model's does.
    rewinds_steps: bool = False
    hidden: bool = False


class Runtime(Protocol):
    """Holds one row a request. Logits are float32 [tokens, vocabulary], until the next call."""

    name: str
    device: torch.device
    # If they are needed, the last layer's states at each token of the last call.
    hidden: torch.Tensor

    @property
    def cached_tokens(self) -> int: ...

    def admit(self, prompt_ids: list[int], rewindable: bool = False) -> torch.Tensor:
        """Read a prompt into a new last row, and give the logits after it."""

    def forward(self, tokens: list[list[int]]) -> torch.Tensor:
        """Give each row its next tokens, and get the logits after every one."""

    def rewind(self, counts: list[int]) -> None:
        """Forget so many of each row's last tokens."""

    def release(self, row: int) -> None:
        """Forget a row. The last row takes its place, so that no gap is computed."""

    def reset(self) -> None:
        """Forget every row."""

    def helper_threads(self) -> list[int]:
        """The native ids of the other threads that compute, if they are few."""

    def cache_bytes(self) -> tuple[int, int]:
        """The bytes of cache in use, and those set aside."""


@runtime_checkable
class LaunchingRuntime(Protocol):
    """A runtime whose logits come to the host, which must so wait for its GPU at each step."""

    # Whether a GPU does all the work of a step.
    leaves_the_host_free: bool
    # Whether a core, and Python's lock, are free during its forward pass.
    leaves_a_core_free: bool

    def launch(self, tokens: list[list[int]]) -> Future[tuple[torch.Tensor, int]]:
        """As `forward`, but the logits come later, with the `perf_counter_ns` at which they did."""


@runtime_checkable
class ChainingRuntime(Protocol):
    """A runtime that takes tokens which the host has not seen, so that nothing waits for them."""

    def forward_one(self, tokens: torch.Tensor) -> torch.Tensor:
        """As `forward`, with one token for each row."""


class LanguageModel(Protocol):
    """What a run needs of a model, whichever library runs it."""

    tokenizer: Any
    table: TokenTable
    vocabulary: Vocabulary
    # How many ids it can read, which may be fewer than its tokenizer has.
    embedding_count: int
    info: LoadedModelInfo
    notes: tuple[str, ...]
    # Where its logits are.
    device: torch.device

    @property
    def accelerator(self) -> str | None:
        """The GPU that it runs on."""

    @property
    def clock_name(self) -> str: ...

    def runtime(
        self, spec: RunSpec, shape: CacheShape, report: OnProgress
    ) -> tuple[Runtime, list[str]]:
        """With notes for the session."""

    def rows_that_fit(self, spec: RunSpec, capacity: int, spare_bytes: int) -> float:
        """In the free memory, and in so many more bytes."""
