"""Summarise one rank's trace."""

from statistics import fmean

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.collectives import list_collectives
from profiler.analysis.rank.device import summarise_device, summarise_kernels
from profiler.analysis.rank.memory import summarise_memory
from profiler.analysis.rank.operators import summarise_operators
from profiler.analysis.rank.stacks import summarise_stacks
from profiler.analysis.rank.steps import StepWindows, split_steps
from profiler.analysis.rank.symptoms import measure_symptoms
from profiler.analysis.summary import PHASES, Breakdown, RankSummary
from profiler.ranks import MAX_RANK
from profiler.trace.table import EventTable


def summarise_rank(table: EventTable, trace: str) -> RankSummary:
    activity = Activity(table)
    windows = StepWindows(activity)
    steps = split_steps(activity, windows)
    measured = [step for step in steps if step.complete]
    code = summarise_stacks(activity)
    operators, shapes = summarise_operators(activity, windows, code.operator_sources)
    rank, world_size = (_plausible(table.meta("distributedInfo", key, int)) for key in ("rank", "world_size"))
    return RankSummary(
        rank=rank,
        trace=trace,
        host=table.meta("stepProfiler", "host", str) or table.meta("", "host_name", str),
        world_size=world_size,
        selected_ranks=table.meta("stepProfiler", "selected_ranks", str),
        partial=table.meta("stepProfiler", "partial", str),
        pause_ms=table.meta("stepProfiler", "pause_ms", float),
        options=table.meta("stepProfiler", "options", dict) or {},
        is_cut=table.is_cut,
        event_count=len(table),
        origin_ns=table.origin_ns + table.base_ns,
        base_ns=table.base_ns,
        measured_steps=len(measured),
        step_us=fmean(step.duration_us for step in measured),
        breakdown=Breakdown(*(fmean(step.breakdown.of(phase) for step in measured) for phase in PHASES)),
        steps=steps if windows.numbers else [],
        operators=operators,
        shapes=shapes,
        kernels=summarise_kernels(activity, windows),
        device=summarise_device(activity),
        collectives=list_collectives(activity, windows),
        memory=summarise_memory(activity, windows),
        modules=code.modules,
        sources=code.sources,
        symptoms=measure_symptoms(activity, windows),
        warnings=table.warnings,
    )


def _plausible(rank: int | None) -> int | None:
    return rank if rank is not None and 0 <= rank <= MAX_RANK else None
