"""What the plug-in writes to its logs. Each of vLLM's processes has a log of its own.

A moment is in milliseconds since 1970, so that the logs of several hosts fit together. A request is
named by vLLM's id for it.
"""

import struct
from typing import Any, TypeAlias

import msgspec

FOLDER_VARIABLE, DETAIL_VARIABLE = "DECODESCOPE_RECORD_TO", "DECODESCOPE_DETAIL"
# A log begins with this, the plug-in's version and a line break. Each message has a length first.
GREETING = b"decodescope plug-in "
LENGTH = struct.Struct("<I")


class _Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class EngineReady(_Message):
    """The first message of a scheduler's log."""

    engine: str
    # Among data-parallel engines.
    rank: int
    version: str
    model: str
    architecture: str | None
    dtype: str
    context_length: int
    slots: int
    speculates: bool
    # Whether a grammar waits for the end of the reasoning.
    parses_reasoning: bool
    pieces: list[bytes]
    eos_ids: list[int]


class WorkerReady(_Message):
    device: str
    runner: str
    is_on_cuda: bool
    probes: bool


class Note(_Message):
    text: str
    # Those that will have no times.
    absent_stages: tuple[str, ...] = ()
    # The plug-in has turned itself off.
    is_the_end: bool = False


class Dropped(_Message):
    """So many messages found the buffer full, just before the next one."""

    count: int


class Arrived(_Message):
    request: str
    time_ms: float
    prompt_ids: list[int]
    # As in a request to vLLM.
    fields: dict[str, Any]
    unrecorded_fields: list[str]
    grammar_engine: str | None


class Compiled(_Message):
    """A part of the work on a request's grammar."""

    request: str
    start_ms: float
    end_ms: float


class Preempted(_Message):
    request: str
    time_ms: float


class Ended(_Message):
    request: str
    time_ms: float
    # The name of vLLM's status.
    status: str


class Step(_Message):
    """What the scheduler saw of a step, from making its batch to handing out its tokens."""

    number: int
    start_ms: float
    schedule_ms: float
    # The tokens that it computes for each request, and for a new one those found in the cache.
    scheduled: dict[str, int]
    cached: dict[str, int]
    kv_usage: float
    time_ms: float = 0
    mask_ms: float = 0
    masks_ms: dict[str, float] = {}
    advance_ms: float = 0
    tokens: dict[str, list[int]] = {}
    # The drafts that were verified, and those accepted.
    drafts: dict[str, tuple[int, int]] = {}
    running: int = 0
    waiting: int = 0


class Pass(_Message):
    """What the worker saw of that step."""

    engine: str
    number: int
    # Each stage on the device's clock, and on the host's.
    stages_ms: dict[str, float]
    wall_ms: dict[str, float]
    # The device had finished the forward pass, and waited so long for the order to sample.
    idle_ms: float
    # Where each request's rows begin in these two tables.
    first_rows: dict[str, int] = {}
    probes: bytes = b""
    distributions: bytes = b""


Event: TypeAlias = Arrived | Preempted | Ended | Step | Dropped
Message: TypeAlias = Event | EngineReady | WorkerReady | Note | Compiled | Pass
