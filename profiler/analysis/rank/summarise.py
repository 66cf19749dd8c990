"""Summarise one rank's trace. This is the entry point of the package, and shows the order of its passes."""

from statistics import fmean

import numpy as np

from profiler.analysis.rank.causes import Causes, explain_gaps, find_causes
from profiler.analysis.rank.code_times import Modules, python_calls, summarise_sources
from profiler.analysis.rank.collectives import ProcessGroups, build_skeleton, list_collectives
from profiler.analysis.rank.computation.account import Computation
from profiler.analysis.rank.device import device_name, summarise_device, summarise_kernels
from profiler.analysis.rank.evidence import find_loader_trouble, find_places, find_symptoms
from profiler.analysis.rank.generation import causes_by_kind, find_passes
from profiler.analysis.rank.host_time import HostTime
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.lines import find_lines
from profiler.analysis.rank.locator import Locator, StackSamples, read_samples
from profiler.analysis.rank.memory import MemoryAccount
from profiler.analysis.rank.operators import OperatorTotals
from profiler.analysis.rank.phases import find_loops, split_off_loops, split_off_optimizer, split_steps
from profiler.analysis.rank.rank_trace import RankTrace
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank.threads import follow_working_threads
from profiler.analysis.rank.waits import SampledWaits
from profiler.analysis.rank_summary import PHASES, Breakdown, RankSummary, Skeleton, Step
from profiler.common.ranks import MAX_RANK
from profiler.common.units import duration
from profiler.storage.layout import worker_in_name
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable

# A noted figure of this size or more is damage.
_MAX_NOTED_VALUE = 1e12
# The user is warned if work from before the trace takes this share of the measured time.
_EARLIER_WORK_WARNING_SHARE = 0.1


def summarise_rank(table: EventTable, trace_path: str) -> RankSummary:
    """Return all that one rank's trace shows, as plain data. `trace_path` names the file that `table` was read from."""
    trace = RankTrace(table)
    notes = trace.notes
    windows = StepWindows(trace)
    host = HostTime(trace, windows)
    sampled = read_samples(table)
    threads = follow_working_threads(trace, sampled)
    if threads:
        sampled = threads.sampled
    starved_share = _plausible_figure(notes.starved_share)

    # The order matters here: `explain_gaps`, `Computation` and the two `split_off` functions move time among causes.
    causes = find_causes(trace, windows, host, sampled.works_alone or threads is not None)
    if threads:
        threads.explain_gaps(causes, windows.measured)
    waits = SampledWaits(trace, sampled)
    explain_gaps(causes, sampled, waits, windows.measured, starved_share or 0)
    computation = Computation(trace, windows, causes)
    passes = find_passes(trace, windows, causes.times)
    optimizer = split_off_optimizer(trace, causes, len(windows.start))
    loops = find_loops(trace)
    split_off_loops(causes, loops)

    steps = split_steps(trace, windows, causes.of("communication"), passes.step_kinds)
    measured_steps = [step for step in steps if step.complete]
    groups = ProcessGroups(trace)
    locator = Locator(trace, sampled)
    modules = Modules(trace)
    sources, operator_sources = summarise_sources(trace, sampled, locator)
    operator_sources |= {name: spot.where for name, spot in locator.compiled_graphs.items()}
    recorded_windows = StepWindows(trace, of_all_threads=False) if windows.spans_threads else windows
    operators = OperatorTotals(trace, recorded_windows)
    memory = MemoryAccount(trace, windows, locator, modules)
    kernels = summarise_kernels(trace, windows, locator)
    times_to_place = causes.times | {"recomputation": computation.recomputed.on_host}
    decoding_time = passes.time_by_kind.get("decode")
    # The pace of whole steps says nothing of a part of one.
    unrecorded_step_ms = None if windows.is_part_of_a_step else notes.unrecorded_step_ms

    return RankSummary(
        # Which rank and capture it is.
        rank=_plausible_rank(table.meta("distributedInfo", "rank", int)),
        world_size=_plausible_rank(table.meta("distributedInfo", "world_size", int)),
        trace=trace_path,
        worker=worker_in_name(trace_path),
        host=notes.host or table.meta("", "host_name", str),
        run=notes.run,
        source=notes.source,
        step_on=notes.step_on,
        selected_ranks=notes.selected_ranks,
        partial=notes.partial,
        pause_ms=notes.pause_ms,
        options=notes.options,
        is_cut=table.is_cut,
        event_count=len(table),
        origin_ns=table.origin_ns + table.base_ns,
        base_ns=table.base_ns,
        length_us=trace.end_ns / 1e3,
        warnings=_warnings(trace, windows, sampled, causes),
        threads=threads.summarise(windows.measured) if threads else None,
        # Its steps.
        steps=steps if windows.numbers else [],
        steps_from=windows.found_by,
        measured_steps=len(measured_steps),
        is_part_of_a_step=windows.is_part_of_a_step,
        step_us=fmean(step.duration_us for step in measured_steps),
        own_step_us=windows.measured.total / 1e3 / len(measured_steps),
        breakdown=_mean_breakdown(measured_steps),
        unrecorded_step_us=_plausible_figure(unrecorded_step_ms, scale=1e3),
        unrecorded_wait_us=_plausible_figure(notes.unrecorded_wait_ms, scale=1e3),
        skeleton=_skeleton(trace, windows, causes, [step.step for step in measured_steps]),
        # Its tables.
        operators=operators.by_name(operator_sources),
        shapes=operators.by_shape(),
        step_flops=operators.step_flops or None,
        kernels=kernels,
        device=summarise_device(trace),
        device_name=device_name(table),
        collectives=list_collectives(trace, windows, causes.of("communication"), groups),
        groups=groups.labels,
        modules=modules.summarise(),
        sources=sources,
        lines=find_lines(trace, windows.measured, host, sampled, locator),
        python_calls=python_calls(table, sampled),
        memory=memory.devices,
        memory_budget=memory.budgets[0] if memory.budgets else None,
        other_memory_budgets=memory.budgets[1:],
        # The evidence for findings.
        symptoms=find_symptoms(trace, windows.measured, host, causes, sampled, loops) | computation.symptoms(),
        places=find_places(trace, windows, host, times_to_place, sampled, waits, locator),
        loader=find_loader_trouble(sampled, causes.of("data_loading") & windows.measured, len(measured_steps)),
        optimizer=optimizer,
        is_compiled=bool(table.name_flags(classify.is_compiled_code).any()),
        compiled=notes.compiled,
        core_use=notes.core_use,
        crowding=notes.crowding,
        starved_share=starved_share,
        roofline=None if threads else computation.roofline(),
        masks=notes.masks,
        recomputation=computation.recomputed.facts,
        # Generation and serving.
        waits_for_requests=causes.waits_for_requests(windows.measured),
        generation=passes.generation,
        causes_by_kind=causes_by_kind(passes, causes.times, windows),
        decoding=None if decoding_time is None else computation.decoding(decoding_time),
    )


def _mean_breakdown(steps: list[Step]) -> Breakdown:
    means = [fmean(step.breakdown.of(phase) for step in steps) for phase in PHASES]
    return Breakdown(*means)


def _skeleton(trace: RankTrace, windows: StepWindows, causes: Causes, numbers: list[int]) -> Skeleton:
    table = trace.table
    steps = Intervals(windows.real_start, windows.real_end).where(windows.complete)
    skeleton = build_skeleton(numbers, steps, causes.times, trace.collective_starts, table.end(trace.collective_rows))
    step_count = len(windows.start)
    skeleton.issuing_us = causes.issuing_ns / step_count / 1e3
    skeleton.hidden_us = {cause: time_ns / step_count / 1e3 for cause, time_ns in causes.hidden_ns.items() if time_ns}
    # Most of the cost of recording an event comes just before its start.
    is_recorded = table.of_kind(Kind.OPERATOR, Kind.ANNOTATION, Kind.RUNTIME, Kind.PYTHON)
    moments = np.sort(np.append(table.start[is_recorded], table.allocations.time)) - 1
    for cause, whole_time in causes.times.items():
        time = whole_time & windows.measured
        event_count = int((np.searchsorted(moments, time.end) - np.searchsorted(moments, time.start)).sum())
        if event_count:
            skeleton.events[cause] = round(event_count / len(numbers), 1)
    return skeleton


def _warnings(trace: RankTrace, windows: StepWindows, sampled: StackSamples, causes: Causes) -> list[str]:
    warnings = list(trace.table.warnings)
    # With step marks, earlier work on the GPU is usual, since the host runs ahead.
    earlier_ns = int(windows.real_start[0] - windows.start[0])
    if not windows.numbers and earlier_ns >= _EARLIER_WORK_WARNING_SHARE * windows.measured.total:
        warnings.append(
            f"Its first {duration(earlier_ns / 1e3)} are left out, since the device ran work launched before the trace."
        )
    is_recorded_by_us = trace.notes.run and not trace.notes.is_samples_only
    if is_recorded_by_us and not trace.table.of_kind(Kind.OPERATOR, Kind.KERNEL, Kind.COPY).any():
        warnings.append(f"The capture holds no operator. {classify.NO_OPERATOR_ADVICE}")
    warnings += sampled.warnings
    warnings += causes.warnings
    if windows.has_odd_marks:
        warnings.append("Step marks that are empty or overlap were dropped or cut.")
    return warnings


def _plausible_rank(rank: int | None) -> int | None:
    if rank is not None and 0 <= rank <= MAX_RANK:
        return rank
    return None


def _plausible_figure(value: float | None, scale: float = 1) -> float | None:
    """Return a noted figure times `scale`, or None unless it is positive and of a possible size."""
    if value and 0 < value < _MAX_NOTED_VALUE:
        return value * scale
    return None
