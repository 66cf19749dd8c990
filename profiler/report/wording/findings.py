"""Turn a detector's problem into a finding: what is slow and where, the fix, and the evidence."""

from functools import singledispatch
from itertools import pairwise

from profiler.analysis import problems
from profiler.analysis.problems import Cost, Lateness, Problem
from profiler.analysis.rank_summary import Holder, Place
from profiler.analysis.summary import Finding
from profiler.figures import duration, long_time, ranks_label, size, utc_time
from profiler.plurals import counted
from profiler.ranks import format_ranks
from profiler.report.wording.costs import cost_evidence, what_costs
from profiler.report.wording.fixes import advice, saving
from profiler.report.wording.terms import CAUSES, Job, agreeing

_MOST_LISTED = 4
Words = tuple[str, list[str]]
"""The message, and the lines of evidence."""


def finding_of(problem: Problem, job: Job) -> Finding:
    message, evidence = _describe(problem, job)
    fixed = (problem.explained_by or problem) if isinstance(problem, Lateness) else problem
    where = problem.place or fixed.place
    if where and where.callers:
        evidence.append(f"That line is called from {', from '.join(reversed(where.callers))}.")
    if job.basis and isinstance(problem, Cost | Lateness):
        evidence.append(job.basis)
    return Finding(
        id=problem.id,
        fix=problem.fix,
        ranks=problem.ranks,
        where=problem.line if isinstance(problem, problems.StepGrowth) else where.where if where else None,
        gain_us=round(problem.gain.likely_us, 3),
        gain_low_us=round(problem.gain.low_us, 3),
        gain_high_us=round(problem.gain.high_us, 3),
        share=round(problem.share, 6),
        message=message,
        advice=advice(fixed, job),
        saving=saving(problem, job),
        evidence=evidence,
        cause=problem.cause,
        explains=problem.explains.id if problem.explains else None,
    )


def _at(place: Place | None) -> str:
    return f", at {place.where}" if place else ""


def _takes(problem: Problem, job: Job) -> str:
    return f"That takes {'up to ' * (len(problem.ranks) > 1)}{job.time(problem.time_us)} ({problem.share:.0%})."


@singledispatch
def _describe(problem: Problem, job: Job) -> Words:
    raise NotImplementedError(type(problem))


@_describe.register
def _cost(problem: Cost, job: Job) -> Words:
    return (
        f"{job.on(problem.ranks, what_costs(problem, job))}{_at(problem.place)}. {_takes(problem, job)}",
        cost_evidence(problem, job),
    )


@_describe.register
def _straggler(problem: problems.Straggler, job: Job) -> Words:
    who, count = ranks_label(problem.ranks), len(problem.ranks)
    if len(problem.late_steps) <= problem.step_count / 2:
        steps = f" ({format_ranks(problem.late_steps)})" * (len(problem.late_steps) <= 2 * _MOST_LISTED)
        message = (
            f"{who} held back the others in {len(problem.late_steps)} of {problem.step_count} steps{steps}, by up to "
            f"{duration(problem.longest_us)}."
        )
    elif problem.fix == "move_layers":
        message = f"{who} {agreeing(count, 'is', 'are')} a heavy pipeline stage, by {job.time(problem.time_us)}."
    elif problem.is_hidden:
        message = f"{who} does {job.time(problem.time_us)} of work that no other rank does, while they do their own."
    else:
        message = f"{who} {agreeing(count, 'holds', 'hold')} back the others by {job.time(problem.time_us)}."
    if problem.late_start_us:
        message += f" {agreeing(count, 'It is', 'They are')} already late when the step begins."
    else:
        inside = f" in {CAUSES[problem.cause]}" if problem.cause not in (None, "unknown") else ""
        if inside or problem.place:
            message += f" The extra time is{inside}{_at(problem.place) if inside else _at(problem.place)[1:]}."
    evidence = []
    if problem.late_start_us:
        evidence.append(
            f"Rank {problem.worst.number} begins it {duration(problem.late_start_us)} after the first rank."
        )
    if problem.fix != "capture_more_steps" and not problem.is_hidden:
        evidence.append(
            f"Rank {problem.worst.number} spends {job.time(problem.own_us)} on this, and the others "
            f"{duration(problem.usual_us)}."
        )
    if problem.hosts:
        evidence.append(f"Late on host: {', '.join(problem.hosts[:_MOST_LISTED])}.")
    if problem.step_count == 1:
        evidence.append("One step cannot show whether the same rank is late in every step.")
    if problem.slowest_operator:
        name, time = problem.slowest_operator
        evidence.append(f"The largest difference is in {name[:160]}: {job.each_step(f'{duration(time)} more')}.")
    return message, evidence


@_describe.register
def _imbalance(problem: problems.Imbalance, job: Job) -> Words:
    message = f"A different rank is late from step to step, and the others wait {job.time(problem.time_us)} for it."
    if problem.cause != "unknown" and not problem.explained_by:
        message += f" The extra time is in {CAUSES[problem.cause or 'unknown']}{_at(problem.place)}."
    evidence = [f"The late rank in each step: {', '.join(map(str, problem.late_in_turn[:12]))}."]
    if problem.has_uneven_stages:
        evidence.append(
            "The pipeline's stages have unequal work too. The gain is for equal work on all ranks, so also move layers "
            "to the lighter stages."
        )
    return message, evidence


@_describe.register
def _bubble(problem: problems.Bubble, job: Job) -> Words:
    return f"Even the busiest pipeline stage idles while the pipeline fills and drains. {_takes(problem, job)}", []


@_describe.register
def _communication(problem: problems.Communication, job: Job) -> Words:
    message = (
        f"{job.on(problem.ranks, 'no computation overlaps communication')}{_at(problem.place)}. {_takes(problem, job)}"
    )
    message += " How much of it is waiting for a slower rank cannot be told." * problem.may_be_waiting
    if (call := problem.costliest) is None:
        return message, []
    text = f"It makes {job.each_step(counted(round(problem.calls_per_step, 1), f'{call.name} call'))}."
    if call.bytes:
        rate = None if problem.may_be_waiting else call.bus_bytes_per_second
        text += f" The costliest moves {size(call.bytes)}{f', at a bus bandwidth of {size(rate)}/s' if rate else ''}."
        text += " If that is far below the link's, check the network's settings first." * bool(rate)
    return message, [text]


@_describe.register
def _slow_link(problem: problems.SlowLink, job: Job) -> Words:
    evidence = (
        f"Their {problem.kind} of {size(problem.bytes)} takes {duration(problem.own_us)}, against "
        f"{duration(problem.usual_us)} in other groups."
    )
    return f"The link between {ranks_label(problem.ranks).lower()} is slower than its peers. {_takes(problem, job)}", [
        evidence
    ]


@_describe.register
def _crowded_cores(problem: problems.CrowdedCores, job: Job) -> Words:
    message = job.on(
        problem.ranks,
        f"there are more threads than cores, so the training thread waits for a core {problem.share:.0%} of the time.",
    )
    crowding = problem.worst.trace.crowding if problem.worst.trace else None
    if crowding is None:
        return message, []
    return message, [
        f"It may use {counted(crowding.cores, 'core')}, on a host with {counted(crowding.ranks_on_host, 'rank')}. "
        f"Torch has {counted(crowding.operator_threads, 'thread')} for an operator, and on average "
        f"{crowding.runnable_threads:g} threads wanted a core."
    ]


@_describe.register
def _step_growth(problem: problems.StepGrowth, job: Job) -> Words:
    def name(holder: Holder) -> str:
        return (
            holder.operator + f" of {holder.module}" * bool(holder.module) + f" at {holder.where}" * bool(holder.where)
        )

    evidence = [
        job.on(
            [rank], f"after each step, {memory.device} memory is {', '.join(map(size, memory.bytes_after_step[-6:]))}. "
        )
        + f"Held at the peak by: {', '.join(map(name, memory.holders[:3]))}."
        for rank, memory in problem.growing[:_MOST_LISTED]
    ]
    device, where = problem.growing[0][1].device, f", at {problem.line}" * bool(problem.line)
    return job.on(
        problem.ranks, f"allocated {device} memory grows by at least {size(problem.bytes)} in every step{where}."
    ), evidence


@_describe.register
def _run_growth(problem: problems.RunGrowth, job: Job) -> Words:
    kind = job.device if problem.is_on_device else "host"
    message = job.on(problem.ranks, f"{kind} memory keeps growing, by {size(problem.bytes_per_second * 60)} a minute.")
    if problem.seconds_left is not None:
        message += f" At that rate it runs out in {long_time(problem.seconds_left)}."
    return message, [f"Through the run: {', '.join(map(size, problem.levels))}."]


@_describe.register
def _stalls(problem: problems.Stalls, job: Job) -> Words:
    each = f"{duration(problem.total_us / problem.count)} {_period(problem.steps)}"
    if problem.cause in ("checkpoint", "validation"):
        what = f"A {problem.cause} takes {each}"
    else:
        verb = agreeing(len(problem.ranks), "stalls", "stall")
        what = (
            f"{job.subject(problem.ranks)} {verb} for {each}{', in garbage collection' * (problem.cause == 'gc_pause')}"
        )
    message = (
        f"{what}{_at(problem.place)}. That is {duration(problem.total_us)} in all, {problem.share:.0%} of the run."
    )
    latest = f" The latest: {', '.join(map(str, problem.steps[-6:]))}." * bool(problem.steps)
    return message, [f"It was seen in {counted(problem.count, 'step')}.{latest}"]


def _period(steps: list[int]) -> str:
    if len(steps) < 2:
        return f"once, in step {steps[0]}" if steps else "once"
    gaps = [after - before for before, after in pairwise(steps)]
    usual = sorted(gaps)[len(gaps) // 2]
    return f"{'' if gaps.count(usual) > len(gaps) / 2 else 'about '}every {counted(usual, 'step')}"


@_describe.register
def _slowdown(problem: problems.LastingSlowdown, job: Job) -> Words:
    change = problem.slowdown
    message = (
        f"Steps slowed from {duration(change.before_us)} to {duration(change.after_us)} at step {change.step} "
        f"({utc_time(change.at)}). "
    )
    if problem.place:
        message += job.on(problem.ranks, f"the time at {problem.place.where} grew by {job.time(change.grew_us)}.")
    else:
        message += f"No line of the job's own code was seen to grow, so it may be the network or a {job.device}."
    return message, [f"Its capture is {problem.capture}."] * bool(problem.capture)
