"""The answer for a monitored run, from its ranks' records: the verdict, the findings and each rank's figures."""

import math
from collections.abc import Sequence

from profiler.analysis.findings.engine import find_answer
from profiler.analysis.findings.gpus import warn_of_unwell_gpus
from profiler.analysis.findings.hangs import (
    Hung,
    describe_standstill,
    how_it_ended,
    note_on_last_standstill,
    warn_of_idle_server,
)
from profiler.analysis.findings.memory import RanOut, note_on_kill
from profiler.analysis.findings.problem import Evidence, Problem
from profiler.analysis.findings.requests import summarise_requests
from profiler.analysis.findings.wording import Wording, agreeing, sentences
from profiler.analysis.lines import lines_of
from profiler.analysis.model.from_journals import Waits, model_of_latest_steps, model_of_mean_step, work_out_waits
from profiler.analysis.pace import pace_of_run
from profiler.analysis.states import ALIVE, State, first_to_fail, state_of_run
from profiler.analysis.summary import CaptureSummary, MonitoredRank, MonitoredRun, Timer, WallClock
from profiler.common.units import duration, ranks_label, utc_time
from profiler.records.monitor_record import QUIET_STATES, Histogram, MonitorRecord, SlowStep
from profiler.records.step_on import describe_step

_TIMER_ORDER = ("step", "data", "forward", "backward", "optimizer", "gc")
_MIN_GC_SHARE = 0.5
"""A slow step is a rank's own if garbage collection has this share of its extra time."""
_SUGGEST_CAPTURE = "A capture sees more, and `profiler trigger` asks a running job for one."


def summarise_run(
    name: str,
    records: list[MonitorRecord],
    states: dict[int, State],
    wall_clock: WallClock | None = None,
    captures: Sequence[CaptureSummary] = (),
) -> MonitoredRun:
    """Return the answer with each rank's figures. `captures` are those of this run, oldest first."""
    run = judge_run(name, records, states, wall_clock, captures)
    blamed_steps = {slow.step for record in records for slow in record.slow_steps if _is_own_work(slow)}
    records = sorted(records, key=lambda record: record.rank)
    run.ranks = [_summarise_rank(record, states[record.rank], blamed_steps) for record in records]
    if captures and captures[-1].mfu and run.step_us:
        run.mfu = round(captures[-1].mfu * captures[-1].reported_step_us / run.step_us, 4)
    return run


def judge_run(
    name: str,
    records: list[MonitorRecord],
    states: dict[int, State],
    wall_clock: WallClock | None = None,
    captures: Sequence[CaptureSummary] = (),
) -> MonitoredRun:
    """Return the verdict and the findings, without the ranks' figures."""
    records = sorted(records, key=lambda record: record.rank)
    world_size = max(record.world_size for record in records)
    run = MonitoredRun(
        name=name,
        state=state_of_run(states.values(), records),
        began_at=min(record.began_at for record in records),
        heard_at=max(record.written_at for record in records),
        missing_ranks=sorted(set(range(world_size)) - {record.rank for record in records}),
        wall_clock=wall_clock,
        requests=summarise_requests(records),
        step_us=_step_us(records, captures),
        step_on=max(records, key=lambda record: record.step).step_on,
    )
    waits = _compare_ranks(records, run.warnings)
    wording = Wording(
        has_ranks=world_size > 1 or len(records) > 1 or records[0].rank > 0,
        compared_steps=(waits.steps[0], waits.steps[-1]) if waits else None,
    )
    evidence = Evidence(
        model=model_of_latest_steps(waits) if waits else model_of_mean_step(records),
        records=records,
        alive_ranks={rank for rank, state in states.items() if state in ALIVE},
        wall_clock=wall_clock,
        captures=list(captures),
        step_us=run.step_us,
    )
    answer = find_answer(evidence, wording)
    problems = answer.problems
    run.findings = answer.findings

    run.warnings += [straggler.may_be_chance() for straggler in answer.doubted]
    if not any(problem.id == "hang" for problem in problems):
        run.warnings += warn_of_idle_server(records, wording)
    with_slow_gpu = {rank for problem in problems if problem.cause == "device_compute" for rank in problem.ranks}
    run.warnings += warn_of_unwell_gpus(records, with_slow_gpu)
    if run.missing_ranks:
        run.warnings.append(f"{ranks_label(run.missing_ranks)}: no monitor record. A missing rank may be the slow one.")

    _add_lines(run, records)

    failed = first_to_fail(records)
    standstill = describe_standstill(records, wording) if run.state in ALIVE else ""
    if failed and failed.ended:
        run.headline = _headline_of_failure(failed, problems, wording)
    elif standstill:
        run.headline = standstill
        run.stands_still = True
    else:
        run.headline = _headline_of_state(run, states, wording)
    run.verdict = _verdict(run, run.step_us, wording)
    return run


def _add_lines(run: MonitoredRun, records: list[MonitorRecord]) -> None:
    """Give the run the lines of the rank that waits least for others, since that one sets the pace."""
    sampled = [record.stack_times for record in records if record.stack_times and record.stack_times.times]
    if not sampled:
        return
    try:
        lines = lines_of(min(sampled, key=lambda stack_times: stack_times.share_of("peers")))
    except IndexError:
        run.warnings.append("A monitor record's stacks are damaged, so the costliest lines cannot be told.")
        return
    run.lines = lines.lines
    run.functions = lines.functions
    run.samples = lines.samples


def _compare_ranks(records: list[MonitorRecord], warnings: list[str]) -> Waits | None:
    """Work out who waits for whom. Where that cannot be told, return None and add the reason to `warnings`."""
    if len(records) < 2 or not any(record.world_size for record in records):
        return None
    try:
        waits = work_out_waits(records)
    except (ValueError, LookupError, OverflowError) as error:
        warnings.append(f"A monitor record's arrivals are damaged ({error}), so who waits for whom cannot be told.")
        return None
    if waits is None:
        warnings.append("The ranks have not reported enough steps in common, so who waits for whom cannot be told.")
        return None
    if len(set(waits.component.tolist())) == len(waits.records):
        warnings.append(
            "No collective was seen, so who waits for whom cannot be told. If the job has some, torch's flight "
            "recorder is off: set TORCH_FR_BUFFER_SIZE=2000, or on torch 2.6 TORCH_NCCL_TRACE_BUFFER_SIZE=2000."
        )
        return None

    warnings += _warnings_on_gpu_speeds(waits)
    left_out = sorted({record.rank for record in records} - {record.rank for record in waits.records})
    if left_out:
        warnings.append(f"{ranks_label(left_out)}: other steps than the rest, so not compared.")
    return waits


def _warnings_on_gpu_speeds(waits: Waits) -> list[str]:
    speeds = waits.speeds
    if not speeds:
        return []
    slowness_of_records = zip(waits.records, speeds.slowness, strict=True)
    not_compared = [record.rank for record, slowness in slowness_of_records if math.isnan(slowness)]
    if not_compared:
        return [
            f"A slow GPU cannot be seen on {ranks_label(not_compared).lower()}: no other rank does the same work, or "
            f"the GPU never sets the pace in a phase without collectives. {_SUGGEST_CAPTURE}"
        ]
    if speeds.is_from_optimizer.any():
        return [
            "The forward and backward passes have collectives, so the GPUs' speeds are compared in the optimizer's "
            f"step alone. A rank that is slow only inside those passes cannot be seen. {_SUGGEST_CAPTURE}"
        ]
    return []


def _headline_of_failure(failed: MonitorRecord, problems: list[Problem], wording: Wording) -> str:
    """Say how the first rank to fail has ended."""
    how = how_it_ended(failed.ended or "")
    hang = next((problem for problem in problems if isinstance(problem, Hung) and not problem.has_ended), None)
    if hang and failed.rank not in hang.ranks:
        # A rank that times out first has only waited longest.
        headline = f"The job {how}, after it had hung in step {failed.step}."
    else:
        where = f", at {failed.failure.where}" if failed.failure and failed.failure.where else ""
        headline = f"{wording.subject([failed.rank])} {how}{where}, in step {failed.step}."
        if wording.has_ranks and not failed.has_lost_a_peer:
            headline += " It was the first to fail."
        if not hang:
            headline = sentences(headline, note_on_last_standstill(failed))
    if any(isinstance(problem, RanOut) for problem in problems):
        return headline
    return sentences(headline, note_on_kill(failed))


def _headline_of_state(run: MonitoredRun, states: dict[int, State], wording: Wording) -> str:
    if run.state == "silent" and run.heard_at:
        silent = [rank for rank, state in states.items() if state == "silent"]
        return (
            f"{wording.subject(silent)} {agreeing(len(silent), 'is', 'are')} silent, and may be dead, frozen or "
            f"suspended. The latest record is from {utc_time(run.heard_at)}."
        )
    if run.step_on == "none" and run.state != "hung":
        return describe_step(run.step_on)
    if run.state == "starting":
        return "The job is starting, and has finished no step yet."
    return ""


def _verdict(run: MonitoredRun, mean_step_us: float | None, wording: Wording) -> str:
    if run.findings:
        return sentences(run.headline, run.findings[0].message)
    if run.headline:
        return run.headline
    if run.requests:
        return run.requests.message
    if mean_step_us is None:
        return "The monitor's latest record has too few steps. It leaves out the first ten, and those of a capture."
    looked_for = "hang, stall, slowdown, leak or wait for data"
    if wording.has_ranks:
        looked_for = f"late rank, {looked_for}"
    if run.warnings:
        looked_for += " in what it can tell"
    return (
        f"A step takes {duration(mean_step_us)}. The monitor has found no {looked_for}. It does not look inside a "
        "step, which a capture does."
    )


def _step_us(records: list[MonitorRecord], captures: Sequence[CaptureSummary]) -> float | None:
    """Return the answer's one step time. A capture has it where the monitor has timed too few steps."""
    if pace := pace_of_run(records):
        return round(pace.step_us, 3)
    if captures and captures[-1].critical_path and Wording.of_capture(captures[-1].ranks).unit == "step":
        return captures[-1].reported_step_us
    steps = records[0].timers.get("step")
    return steps.total / steps.count if steps and steps.count else None


def _summarise_rank(record: MonitorRecord, state: State, blamed_steps: set[int]) -> MonitoredRank:
    """`blamed_steps` are the slow steps that some rank spent on its own work."""
    timer_names = [name for name in _TIMER_ORDER if name in record.timers]
    timer_names += sorted(set(record.timers) - set(_TIMER_ORDER))
    steps = record.timers.get("step", Histogram())
    steps_per_second = steps.count / (record.busy_us or steps.total) * 1e6 if steps.total else None
    samples_per_second = None
    if steps_per_second and record.samples_per_step:
        samples_per_second = steps_per_second * record.samples_per_step
    slow_steps = [slow for slow in record.slow_steps if not _only_waited(slow, blamed_steps)]
    return MonitoredRank(
        rank=record.rank,
        host=record.host,
        timers=[_timer(name, record.timers[name]) for name in timer_names if record.timers[name].count],
        steps_per_second=steps_per_second,
        samples_per_second=samples_per_second,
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


def _is_own_work(slow: SlowStep) -> bool:
    return bool(slow.stack) and not slow.only_waited


def _only_waited(slow: SlowStep, blamed_steps: set[int]) -> bool:
    """Whether a step was only slow because another rank was, in that step or in one next to it."""
    is_garbage_collection = slow.gc_us > _MIN_GC_SHARE * (slow.duration_us - slow.normal_us)
    if _is_own_work(slow) or is_garbage_collection:
        return False
    return not blamed_steps.isdisjoint((slow.step - 1, slow.step, slow.step + 1))


def _timer(name: str, histogram: Histogram) -> Timer:
    return Timer(
        name=name,
        count=histogram.count,
        mean_us=histogram.total / histogram.count,
        p50_us=histogram.percentile(50),
        p90_us=histogram.percentile(90),
        p99_us=histogram.percentile(99),
        max_us=histogram.largest,
    )
