"""Summarise a monitored run from its ranks' records."""

import math
import time
from dataclasses import replace

from profiler.analysis.detectors.compiling import find_unmeasured
from profiler.analysis.detectors.engine import find_answer
from profiler.analysis.detectors.gpus import set_apart
from profiler.analysis.detectors.hangs import find_hangs, find_idle_ranks, find_lost_ranks
from profiler.analysis.detectors.memory_growth import find_run_growth, find_shortage, is_killed_from_outside
from profiler.analysis.detectors.over_time import find_recompiles, find_slowdowns, find_stalls
from profiler.analysis.detectors.whole_job import find_job_costs
from profiler.analysis.model.from_journals import Waits, model_of_latest_steps, model_of_mean_step, work_out_waits
from profiler.analysis.problems import Problem, Straggler
from profiler.analysis.states import ALIVE, State, first_to_fail, state_of_rank, state_of_run
from profiler.analysis.summary import MonitoredRank, MonitoredRun, Timer, WallClock
from profiler.records.control import JobChannel
from profiler.records.monitor_record import QUIET_STATES, Histogram, MonitorRecord
from profiler.report.wording import gpus, hangs, runs, warnings
from profiler.report.wording.findings import finding_of
from profiler.report.wording.memory_over_time import held_at_the_end, who_killed
from profiler.report.wording.terms import Job

_MAX_GPUS, _COMPARED_GPUS = 4, 32
_TIMER_ORDER = ("step", "data", "forward", "backward", "optimizer", "gc")


def summarise_run(name: str, records: list[MonitorRecord], channel: JobChannel | None = None) -> MonitoredRun:
    """Statuses are written more often than records, so the job's `channel` shows sooner that it has gone silent."""
    states = {record.rank: state_of_rank(record, None, time.time()) for record in records}
    if channel and any(state in ALIVE for state in states.values()) and channel.statuses.is_dir():
        seen = channel.read_statuses()
        gone = (
            one.rank for one in records if one.rank in seen and state_of_rank(one, seen[one.rank], None) == "silent"
        )
        states |= dict.fromkeys(gone, "silent")
    run = judge_run(name, records, states)
    owned = {slow.step for record in records for slow in record.slow_steps if slow.stack and not slow.only_waited}
    run.ranks = [_summarise(record, states[record.rank], owned) for record in sorted(records, key=lambda one: one.rank)]
    return run


def judge_run(name: str, records: list[MonitorRecord], states: dict[int, State]) -> MonitoredRun:
    """The findings, without the ranks' figures."""
    records = sorted(records, key=lambda record: record.rank)
    world_size = max(record.world_size for record in records)
    run = MonitoredRun(name=name, began_at=min(record.began_at for record in records))
    run.state, run.heard_at = state_of_run(states.values(), records), max(record.written_at for record in records)
    alive = {rank for rank, state in states.items() if state in ALIVE}
    job = Job(has_ranks=max(world_size, len(records), records[0].rank + 1) > 1, has_traces=False)
    problems: list[Problem] = [
        *find_slowdowns(records),
        *find_stalls(records),
        *filter(None, [find_recompiles(records)]),
    ]
    waits = _waits(records, run.warnings)
    if model := model_of_latest_steps(waits) if waits else model_of_mean_step(records):
        answer = find_answer(model)
        _allow_for_the_optimizer_alone(answer.problems)
        problems += answer.problems
        run.warnings += map(warnings.may_be_chance, answer.doubted)
        job = replace(job, basis=runs.from_steps(waits.steps[0], waits.steps[-1]) if waits else None)
    problems += find_unmeasured({one.rank: one.compiled for one in records if one.compiled}, problems)

    deadlocks = find_hangs(records, alive)
    if all(one.has_ended for one in deadlocks) and (lost := find_lost_ranks(records, alive)):
        run.findings.append(hangs.lost_ranks_finding(lost))
    run.findings += [hangs.hang_finding(one, job) for one in deadlocks]
    if not run.findings and (idle := find_idle_ranks(records)):
        run.warnings.append(hangs.idle_server(list(idle), next(iter(idle.values())), job))
    failed = first_to_fail(records)
    shortage = find_shortage(failed)
    run.findings += [finding_of(one, job) for one in (shortage, *find_run_growth(records)) if one]
    run.findings += [finding_of(one, job) for one in sorted(problems, key=lambda one: -one.gain.likely_us)]
    blamed = {rank for finding in run.findings if finding.cause == "device_compute" for rank in finding.ranks}
    run.warnings += _unwell_gpus(records, blamed)
    run.missing_ranks = sorted(set(range(world_size)) - {one.rank for one in records})
    run.warnings += [warnings.no_record(run.missing_ranks)] if run.missing_ranks else []
    silent = [rank for rank, state in states.items() if state == "silent"]
    run.headline = runs.headline(run, failed, silent, job)
    if failed and failed.memory and is_killed_from_outside(failed) and not shortage:
        run.headline = " ".join(
            filter(None, [run.headline, held_at_the_end(failed.memory), who_killed(failed.memory, False)])
        )
    steps = records[0].timers.get("step", Histogram())
    run.verdict = runs.run_verdict(run, steps.total / steps.count if steps.count else None, job)
    return run


def add_wall_clock(run: MonitoredRun, clock: WallClock) -> None:
    """Its findings then come by what they cost the whole job. A hang stays first."""
    run.wall_clock, job = clock, Job(has_ranks=False, has_traces=False)
    # Compiling again is a finding of its own.
    skipped = "cache_compilation" if any(one.id == "recompile" for one in run.findings) else None
    for problem in (one for one in find_job_costs(clock) if one.fix != skipped):
        costs = [clock.share_of(one) for one in run.findings]
        at = next(
            (at for at, cost in enumerate(costs) if cost < problem.share and not run.findings[at].explains), len(costs)
        )
        run.findings.insert(at, finding_of(problem, job))
        if at == 0:
            run.verdict = runs.run_verdict(run, None, job)


def _unwell_gpus(records: list[MonitorRecord], blamed: set[int]) -> list[str]:
    """A blamed rank's finding has told of its GPU."""
    every, found = [one.gpu for one in records if one.gpu], list[str]()
    others = every[:: max(len(every) // _COMPARED_GPUS, 1)]
    for record in records:
        if (gpu := record.gpu) and (record.rank not in blamed or gpu.memory_errors):
            apart = set_apart(gpu, [one for one in others if one is not gpu] or [gpu])
            throttle = apart.throttle if apart.is_behind else None
            found += filter(None, [gpus.unwell(record.rank, gpu, throttle, apart.is_shared)])
    return found[:_MAX_GPUS]


def _allow_for_the_optimizer_alone(problems: list[Problem]) -> None:
    """Where only the optimizer's step could be compared, it may be all that is slow."""
    for late in problems:
        if isinstance(late, Straggler) and late.is_slow_device and late.worst.is_speed_from_optimizer:
            measured = late.worst.phases_us.get("optimizer", 0) * (1 - 1 / (late.worst.device_slowness or 1))
            late.gain = replace(late.gain, low_us=min(late.gain.low_us, measured))


def _waits(records: list[MonitorRecord], doubts: list[str]) -> Waits | None:
    """None where who waits for whom cannot be told. The reason is added to `doubts`."""
    if len(records) < 2 or not any(record.world_size for record in records):
        return None
    try:
        waits = work_out_waits(records)
    except (ValueError, LookupError, OverflowError) as error:
        doubts.append(warnings.damaged_arrivals(error))
        return None
    if waits is None or len(set(waits.component.tolist())) == len(waits.records):
        doubts.append(warnings.NO_COLLECTIVE if waits else warnings.TOO_FEW_STEPS)
        return None
    if speeds := waits.speeds:
        unseen = [
            one.rank for one, slowness in zip(waits.records, speeds.slowness, strict=True) if math.isnan(slowness)
        ]
        doubts += [gpus.not_compared(unseen)] if unseen else [gpus.INSIDE_PASSES] * bool(speeds.is_from_optimizer.any())
    if left_out := sorted({one.rank for one in records} - {one.rank for one in waits.records}):
        doubts.append(warnings.not_compared(left_out))
    return waits


def _summarise(record: MonitorRecord, state: State, owned: set[int]) -> MonitoredRank:
    """`owned` are the slow steps that some rank spent on its own work. The others only waited then."""
    names = [name for name in _TIMER_ORDER if name in record.timers] + sorted(set(record.timers) - set(_TIMER_ORDER))
    steps = record.timers.get("step", Histogram())
    speed = steps.count / (record.busy_us or steps.total) * 1e6 if steps.total else None
    slow_steps = [
        slow
        for slow in record.slow_steps
        if (slow.stack and not slow.only_waited)
        or slow.gc_us > (slow.duration_us - slow.normal_us) / 2
        or owned.isdisjoint(range(slow.step - 1, slow.step + 2))
    ]
    return MonitoredRank(
        rank=record.rank,
        host=record.host,
        timers=[_timer(name, record.timers[name]) for name in names if record.timers[name].count],
        steps_per_second=speed,
        samples_per_second=speed * record.samples_per_step if speed and record.samples_per_step else None,
        peak_host_bytes=record.peak_host_bytes,
        peak_device_bytes=record.peak_device_bytes,
        slow_step_count=record.slow_step_count - len(record.slow_steps) + len(slow_steps),
        slow_steps=slow_steps,
        hangs=[hang for hang in record.hangs if hang.state not in QUIET_STATES],
        captures=record.captures,
        stretches=record.stretches,
        incidents=record.incidents,
        recent_steps=record.recent,
        ended=record.ended,
        capture_sources=record.capture_sources,
        state=state,
        failure=record.failure,
        memory=record.memory,
        gpu=record.gpu,
        step=record.step,
    )


def _timer(name: str, histogram: Histogram) -> Timer:
    p50, p90, p99 = (histogram.percentile(percent) for percent in (50, 90, 99))
    return Timer(name, histogram.count, histogram.total / histogram.count, p50, p90, p99, histogram.largest)
