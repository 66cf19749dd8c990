"""Decode what our own captures note in a trace's `stepProfiler` metadata.

No other module of this package reads that block. Another tool's trace has no notes, and a note that is damaged counts
as absent.
"""

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from profiler.analysis.hardware import CpuRates
from profiler.records.capture_notes import Samples
from profiler.records.compile_history import CompileHistory
from profiler.records.manifest import CollectiveCall, CoreUse, Crowding, MaskCount
from profiler.records.memory import HeldMemory
from profiler.trace.table import EventTable, Ints

_BLOCK = "stepProfiler"


@dataclass(frozen=True)
class TraceNotes:
    """The notes of one capture. Each field has the name of its key in the trace."""

    run: str | None
    """The id of the run. Only our own captures have one."""
    source: str | None
    """What asked for the capture, such as `schedule`, `monitor` or `record`."""
    host: str | None
    selected_ranks: str | None
    partial: str | None
    options: dict[str, Any]
    pause_ms: float | None
    unfinished_step: int | None
    """The step in which the capture ended, if it did not end between two steps."""
    unrecorded_step_ms: float | None
    unrecorded_wait_ms: float | None
    starved_share: float | None
    core_use: CoreUse | None
    crowding: Crowding | None
    cpu_rates: CpuRates | None
    compiled: CompileHistory | None
    marks_waits: bool
    """Whether the waits for collectives that Python makes have ranges of their own."""
    calls: list[CollectiveCall]
    call_lines: Ints
    """One row for each call that a Python function made: its start in Unix nanoseconds, and the caller's line."""
    module_names: dict[str, object]
    """The user's name for each module, by torch's label for it, such as `Linear_0`. The values are not checked."""
    masks: list[MaskCount]
    held: list[HeldMemory]
    batch: int | None
    spare_bytes: int | None


def read_notes(table: EventTable) -> TraceNotes:
    """Return all notes but the stack samples, which `decode_samples` reads."""
    return TraceNotes(
        run=table.meta(_BLOCK, "run", str),
        source=table.meta(_BLOCK, "source", str),
        host=table.meta(_BLOCK, "host", str),
        selected_ranks=table.meta(_BLOCK, "selected_ranks", str),
        partial=table.meta(_BLOCK, "partial", str),
        options=table.meta(_BLOCK, "options", dict) or {},
        pause_ms=table.meta(_BLOCK, "pause_ms", float),
        unfinished_step=table.meta(_BLOCK, "unfinished_step", int),
        unrecorded_step_ms=table.meta(_BLOCK, "unrecorded_step_ms", float),
        unrecorded_wait_ms=table.meta(_BLOCK, "unrecorded_wait_ms", float),
        starved_share=table.meta(_BLOCK, "starved_share", float),
        core_use=table.noted("core_use", CoreUse),
        crowding=table.noted("crowding", Crowding),
        cpu_rates=table.noted("cpu_rates", CpuRates),
        compiled=table.noted("compiled", CompileHistory),
        marks_waits=bool(table.meta(_BLOCK, "marks_waits", bool)),
        calls=table.noted("calls", list[CollectiveCall]) or [],
        call_lines=_decode_call_lines(table),
        module_names=table.meta(_BLOCK, "module_names", dict) or {},
        masks=table.noted("masks", list[MaskCount]) or [],
        held=table.noted("held", list[HeldMemory]) or [],
        batch=table.meta(_BLOCK, "batch", int),
        spare_bytes=table.meta(_BLOCK, "spare_bytes", int),
    )


def decode_samples(table: EventTable) -> Samples:
    """Return the stack samples. Damaged ones raise `msgspec.ValidationError`, so that the user can be told why."""
    return msgspec.convert(table.meta(_BLOCK, "samples", dict) or {}, Samples)


def _decode_call_lines(table: EventTable) -> Ints:
    try:
        return np.array(table.meta(_BLOCK, "call_lines", list) or [], np.int64).reshape(-1, 2)
    except (ValueError, TypeError, OverflowError):
        return np.zeros((0, 2), np.int64)
