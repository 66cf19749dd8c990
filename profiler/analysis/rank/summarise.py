"""Summarise one rank's trace."""

from statistics import fmean

import msgspec
import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.causes import Causes, explain_gaps, find_causes
from profiler.analysis.rank.code_times import Modules, python_calls, summarise_sources
from profiler.analysis.rank.collectives import build_skeleton, list_collectives
from profiler.analysis.rank.computation.account import Computation
from profiler.analysis.rank.device import device_name, summarise_device, summarise_kernels
from profiler.analysis.rank.evidence import find_places, gather_evidence
from profiler.analysis.rank.generation import causes_by_kind, find_generation
from profiler.analysis.rank.host_time import HostTime
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.locator import Locator, find_loader_trouble, read_samples
from profiler.analysis.rank.memory import MemoryAccount
from profiler.analysis.rank.operators import summarise_operators
from profiler.analysis.rank.phases import find_loops, split_off_loops, split_off_optimizer, split_steps
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import PHASES, Breakdown, RankSummary, Skeleton
from profiler.common.ranks import MAX_RANK
from profiler.common.units import duration
from profiler.records.compile_history import CompileHistory
from profiler.records.manifest import CoreUse, Crowding
from profiler.storage.layout import worker_in_name
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable


def summarise_rank(table: EventTable, trace: str) -> RankSummary:
    activity = Activity(table)
    windows = StepWindows(activity)
    host = HostTime(activity, windows)
    sampled, starved_share = read_samples(table), _positive(table.meta("stepProfiler", "starved_share", float))
    causes = find_causes(activity, windows, host, sampled.works_alone)
    explain_gaps(causes, sampled, windows.measured, starved_share or 0)
    computation = Computation(activity, windows, causes)
    generation, kinds, passes = find_generation(activity, windows, causes.times)
    optimizer, loops = split_off_optimizer(activity, causes, len(windows.start)), find_loops(activity)
    split_off_loops(causes, loops)
    steps = split_steps(activity, windows, causes.of("communication"))
    steps = [msgspec.structs.replace(step, kind=kind) for step, kind in zip(steps, kinds, strict=True)]
    collectives, groups = list_collectives(activity, windows, causes.of("communication"))
    measured = [step for step in steps if step.complete]
    locator, modules = Locator(activity, sampled), Modules(activity)
    sources, operator_sources = summarise_sources(activity, sampled, locator)
    operators, shapes, step_flops = summarise_operators(activity, windows, operator_sources | locator.compiled)
    memory = MemoryAccount(activity, windows, locator, modules)
    rank, world_size = (_plausible(table.meta("distributedInfo", key, int)) for key in ("rank", "world_size"))
    # The pace of whole steps says nothing of a part of one.
    unrecorded_step_ms = None if windows.is_part_of_a_step else table.meta("stepProfiler", "unrecorded_step_ms", float)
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
        is_part_of_a_step=windows.is_part_of_a_step,
        step_us=fmean(step.duration_us for step in measured),
        own_step_us=windows.measured.total / 1e3 / len(measured),
        breakdown=Breakdown(*(fmean(step.breakdown.of(phase) for step in measured) for phase in PHASES)),
        steps=steps if windows.numbers else [],
        operators=operators,
        shapes=shapes,
        kernels=summarise_kernels(activity, windows, locator),
        device=summarise_device(activity),
        collectives=collectives,
        memory=memory.devices,
        memory_budget=next(iter(memory.budgets), None),
        other_memory_budgets=memory.budgets[1:],
        modules=modules.summarise(),
        sources=sources,
        python_calls=python_calls(table, sampled),
        symptoms=gather_evidence(activity, windows.measured, host, causes, sampled, loops) | computation.symptoms(),
        skeleton=_skeleton(activity, windows, causes, [step.step for step in measured]),
        device_name=device_name(table),
        step_flops=step_flops or None,
        is_compiled=bool(table.name_flags(classify.is_compiled_code).any()),
        groups=groups,
        unrecorded_step_us=_positive(unrecorded_step_ms, 1e3),
        unrecorded_wait_us=_positive(table.meta("stepProfiler", "unrecorded_wait_ms", float), 1e3),
        core_use=table.noted("core_use", CoreUse),
        optimizer=optimizer,
        steps_from=windows.found_by,
        starved_share=starved_share,
        run=table.meta("stepProfiler", "run", str),
        source=table.meta("stepProfiler", "source", str),
        waits_for_requests=not table.name_flags(classify.is_backward).any()
        and sampled.waits_for_requests(causes.of("python") & windows.measured),
        generation=generation,
        causes_by_kind=causes_by_kind(passes, causes.times, windows),
        roofline=computation.roofline(),
        masks=computation.masks,
        recomputation=computation.recomputed.facts,
        decoding=computation.decoding(passes["decode"]) if "decode" in passes else None,
        compiled=table.noted("compiled", CompileHistory),
        worker=worker_in_name(trace),
        length_us=float(table.end(table.kind != Kind.IGNORED).max(initial=0) / 1e3),
        crowding=table.noted("crowding", Crowding),
        places=find_places(
            activity, windows, host, causes.times | {"recomputation": computation.recomputed.on_host}, sampled, locator
        ),
        loader=find_loader_trouble(sampled, causes.of("data_loading") & windows.measured, len(measured)),
        warnings=table.warnings
        + _earlier_work(windows)
        + _no_operator(table)
        + sampled.warnings
        + causes.warnings
        + ["Step marks that are empty or overlap were dropped or cut."] * bool(windows.odd_marks),
    )


def _skeleton(activity: Activity, windows: StepWindows, causes: Causes, numbers: list[int]) -> Skeleton:
    table, steps = activity.table, Intervals(windows.own_start, windows.own_end).where(windows.complete)
    ends = table.end(activity.collective_rows)
    skeleton = build_skeleton(numbers, steps, causes.times, activity.collective_starts, ends)
    skeleton.issuing_us = causes.issuing_ns / len(windows.start) / 1e3
    skeleton.hidden_us = {cause: time / len(windows.start) / 1e3 for cause, time in causes.hidden_ns.items() if time}
    # Most of an event's cost comes just before its start.
    is_recorded = table.of_kind(Kind.OPERATOR, Kind.ANNOTATION, Kind.RUNTIME, Kind.PYTHON)
    moments = np.sort(np.append(table.start[is_recorded], table.allocations.time)) - 1
    for cause, whole in causes.times.items():
        time = whole & windows.measured
        if count := int((np.searchsorted(moments, time.end) - np.searchsorted(moments, time.start)).sum()):
            skeleton.events[cause] = round(count / len(numbers), 1)
    return skeleton


def _earlier_work(windows: StepWindows) -> list[str]:
    """With step marks, that is usual: the host runs ahead."""
    earlier = int(windows.own_start[0] - windows.start[0])
    if windows.numbers or earlier < 0.1 * windows.measured.total:
        return []
    return [f"Its first {duration(earlier / 1e3)} are left out, since the device ran work launched before the trace."]


def _no_operator(table: EventTable) -> list[str]:
    is_empty = table.meta("stepProfiler", "run", str) and not table.of_kind(Kind.OPERATOR, Kind.KERNEL, Kind.COPY).any()
    return [f"The capture holds no operator. {classify.NO_OPERATOR}"] if is_empty else []


def _plausible(rank: int | None) -> int | None:
    return rank if rank is not None and 0 <= rank <= MAX_RANK else None


def _positive(value: float | None, scale: float = 1) -> float | None:
    return value * scale if value and 0 < value < 1e12 else None
