"""The record of one rank's part in one capture. The job writes it, and the worker completes it.

A manifest is the capture's notes, and with them how far publishing has got, so that another worker can go on after a
kill. Only the fields of `CaptureNotes` reach the trace's metadata.
"""

import json
from pathlib import Path
from typing import Any, Literal

import msgspec

from profiler.common.errors import ProfilerError
from profiler.common.ranks import Rank
from profiler.records.capture_notes import CaptureNotes
from profiler.storage.file_systems import read_bytes, require_known_version, write_atomic

FORMAT_VERSION = 1
_MAX_BYTES = 256 << 20


class Manifest(CaptureNotes, kw_only=True):
    # A trace may lack these notes, but a manifest without one of them is damaged.
    run: str
    rank: Rank
    world_size: Rank
    selected_ranks: str
    host: str
    source: str
    steps: list[int]
    options: dict[str, Any]

    format_version: int = FORMAT_VERSION
    capture: str
    """The name of the capture's folder."""
    state: Literal["exported", "published"] = "exported"
    delivered: bool = False
    """Whether the trace has reached `destination`."""
    finished: bool = False
    """Whether the worker has nothing left to do: analysis, upload and clean-up are done too."""
    error: str | None = None
    """What went wrong in the worker's latest attempt."""
    repairs: dict[str, int] = msgspec.field(default_factory=dict)
    """How often the worker repaired each kind of damage in the raw export."""
    destination: str | None = None
    """The capture folder's final place, when it is not where this manifest was written."""
    keep_last: int | None = None
    opening_ms: float | None = None
    """How long the job stood still when the window opened."""

    # The worker turns these into events of the trace. Their times are Unix nanoseconds.
    process: int = 0
    step_marks: list[tuple[int, int, int, int]] = msgspec.field(default_factory=list)
    """Step, start, end and thread. Torch writes no step marks when it does not record the CPU."""
    garbage_collections: list[tuple[int, int, int, int]] = msgspec.field(default_factory=list)
    """Start, end, generation and thread."""

    def mark_published(self) -> None:
        """Note that the trace is written, and drop the long values that it holds too."""
        self.state = "published"
        self.calls = []
        self.module_names = {}
        self.call_lines = []
        self.held = []
        self.thread_steps = []
        self.samples = ""
        self.step_marks = []
        self.garbage_collections = []


def encode_manifest(manifest: Manifest) -> bytes:
    # json, unlike msgspec, can write paths that are not valid UTF-8.
    fields = {"format_version": manifest.format_version} | msgspec.structs.asdict(manifest)
    return json.dumps(fields, indent=1, default=msgspec.to_builtins).encode()


def write_manifest(path: Path, manifest: Manifest) -> None:
    write_atomic(path, encode_manifest(manifest))


def read_manifest(path: str | Path) -> Manifest:
    """Read a manifest from a path or a URL. Raise ProfilerError if it is damaged, or of a newer format."""
    try:
        data = json.loads(read_bytes(str(path), _MAX_BYTES))
        require_known_version(data["format_version"], FORMAT_VERSION, str(path))
        return msgspec.convert(data, Manifest)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ProfilerError(f"The manifest {path} is damaged ({error}). Restore it, or delete it.") from None
