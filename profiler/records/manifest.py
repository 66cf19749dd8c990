"""The record of one rank's part in one capture. The job writes it, and the worker completes it."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from profiler.common.errors import ProfilerError
from profiler.common.ranks import Rank
from profiler.common.stacks import Location
from profiler.records.compile_history import CompileHistory
from profiler.records.memory import HeldMemory
from profiler.storage.file_systems import read_bytes, require_known_version, write_atomic

FORMAT_VERSION = 1
_MAX_BYTES = 256 << 20
# When it was called in Unix nanoseconds, its name in the trace, its group, and the global rank of its peer.
CollectiveCall = tuple[int, str, str, int | None]
_Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]


class Crowding(msgspec.Struct):
    """The threads that wanted a core during a window, and the cores that the process may use."""

    cores: int
    operator_threads: int
    """Torch's threads for one operator."""
    ranks_on_host: int
    runnable_threads: float
    """How many of the process's threads were running or ready to run, on average."""


class CoreUse(msgspec.Struct, gc=False):
    used: float
    """How many cores a rank and its DataLoader workers kept busy, on average."""
    available: float
    """The rank's share of the cores that the job may use on its host."""


class MaskCount(msgspec.Struct, gc=False):
    """The tokens in one attention mask."""

    rows: _Size
    width: _Size
    longest: _Size
    real: _Size
    where: str | None = None
    """The line that gave it to the model, or took it from a DataLoader."""
    location: Location | None = None


class Manifest(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    state: Literal["exported", "published"] = "exported"
    finished: bool = False
    """The worker has nothing left to do: analysis, upload and clean-up are done too."""
    delivered: bool = False
    """The trace has reached `destination`."""
    capture: str
    run: str
    rank: Rank
    world_size: Rank
    selected_ranks: str
    host: str
    source: str
    steps: list[int]
    partial: str | None = None
    """Why the capture ended early, if it did."""
    unfinished_step: int | None = None
    options: dict[str, Any]
    versions: dict[str, str] = {}
    metadata: dict[str, Any] = {}
    pause_ms: float | None = None
    """How long the job stood still when the window ended."""
    opening_ms: float | None = None
    """And when it opened."""
    unrecorded_step_ms: float | None = None
    """The usual step just before the window, or after an early one. Recording makes a step longer."""
    unrecorded_wait_ms: float | None = None
    """The part of that spent waiting for a DataLoader. Its workers may keep up only with the slower, recorded step."""
    core_use: CoreUse | None = None
    starved_share: float | None = None
    """The part of the window in which the recording thread was ready to run but had no core."""
    marks_waits: bool = False
    """Each wait for a collective that Python made is a range in the trace."""
    calls: list[CollectiveCall] = []
    """What the trace does not say of host collectives. The worker moves it into the trace."""
    samples: str = ""
    """`Samples` as JSON, which the worker moves into the trace. As text they cost the job least to write."""
    module_names: dict[str, str] = {}
    """The user's name for each module that the trace has. The worker moves them into it."""
    call_lines: list[tuple[int, int]] = []
    """Likewise, when each call from the user's code began, in Unix nanoseconds, and the line that made it."""
    crowding: Crowding | None = None
    masks: list[MaskCount] = []
    compiled: CompileHistory | None = None
    spare_bytes: int | None = None
    """The memory that the steps leave free at their peak, on the device or else on the host."""
    held: list[HeldMemory] = []
    """When the window ended."""
    batch: int | None = None
    repairs: dict[str, int] = {}
    error: str | None = None
    destination: str | None = None
    """The capture folder's final place, when it is not where this manifest was written."""
    keep_last: int | None = None
    process: int = 0
    step_marks: list[tuple[int, int, int, int]] = []
    """Without host activity torch writes none. Step, start, end and thread, which the worker moves into the trace."""
    garbage_collections: list[tuple[int, int, int, int]] = []
    """Start and end in Unix nanoseconds, generation and thread. The worker moves them into the trace."""


def encode_manifest(manifest: Manifest) -> bytes:
    # json, unlike msgspec, can write paths that are not valid UTF-8.
    return json.dumps(msgspec.structs.asdict(manifest), indent=1, default=msgspec.to_builtins).encode()


def write_manifest(path: Path, manifest: Manifest) -> None:
    write_atomic(path, encode_manifest(manifest))


def read_manifest(path: str | Path) -> Manifest:
    try:
        data = json.loads(read_bytes(str(path), _MAX_BYTES))
        require_known_version(data["format_version"], FORMAT_VERSION, str(path))
        return msgspec.convert(data, Manifest)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ProfilerError(f"The manifest {path} is damaged ({error}). Restore it, or delete it.") from None
