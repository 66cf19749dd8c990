"""Turn a detector's problem into a finding: what is slow and where, the fix, and the evidence."""

from collections.abc import Callable
from typing import Any

from profiler.analysis import problems
from profiler.analysis.problems import Cost, Lateness, Problem
from profiler.analysis.rank_summary import Event
from profiler.analysis.summary import Alternative, Finding
from profiler.report.wording import compiling, computation, costs, memory_over_time, over_time, ranks, whole_job
from profiler.report.wording.fixes import advice, alternative, saving
from profiler.report.wording.terms import Job, Words

_DESCRIBE: dict[type[Problem], Callable[[Any, Job], Words]] = {
    problems.Cost: costs.cost,
    problems.Waste: computation.waste,
    problems.SmallBatch: computation.small_batch,
    problems.EagerFallBack: compiling.fall_back,
    problems.GraphBreaks: compiling.graph_breaks,
    problems.CrowdedCores: costs.crowded_cores,
    problems.Straggler: ranks.straggler,
    problems.Imbalance: ranks.imbalance,
    problems.Bubble: ranks.bubble,
    problems.Communication: ranks.communication,
    problems.SlowLink: ranks.slow_link,
    problems.StepGrowth: memory_over_time.step_growth,
    problems.RunGrowth: memory_over_time.run_growth,
    problems.RanOut: memory_over_time.ran_out,
    problems.SlowStart: whole_job.slow_start,
    problems.LostWork: whole_job.lost_work,
    problems.Stalls: over_time.stalls,
    problems.LastingSlowdown: over_time.slowdown,
}


def finding_of(problem: Problem, job: Job) -> Finding:
    message, evidence = _DESCRIBE[type(problem)](problem, job)
    fixed = (problem.explained_by or problem) if isinstance(problem, Lateness) else problem
    place = problem.place or fixed.place
    if place and place.callers:
        evidence.append(f"That line is called from {', from '.join(reversed(place.callers))}.")
    if job.basis and isinstance(problem, Cost | Lateness):
        evidence.append(job.basis)
    other = None
    if problem.alternative:
        fix, gain = problem.alternative
        other = Alternative(fix, *(round(time, 3) for time in (gain.likely_us, gain.low_us, gain.high_us)))
        evidence.insert(0, alternative(fix, gain, job))
    if isinstance(problem, Cost) and problem.worst.trace and len(by_kind := problem.worst.trace.causes_by_kind) > 1:
        shares = (f"{own.get(problem.column, 0) / sum(own.values()):.0%} of {kind}" for kind, own in by_kind.items())
        message += f" It is {' and '.join(shares)}." * any(problem.column in own for own in by_kind.values())
    return Finding(
        id=problem.id,
        fix=problem.fix,
        ranks=problem.ranks,
        where=place.where if place else None,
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
        alternative=other,
        during=problem.during,
        event=_event_of(problem),
    )


def _event_of(problem: Problem) -> tuple[int, Event] | None:
    if isinstance(problem, Cost) and (event := problem.worst.symptom(problem.column).event):
        return problem.worst.number, event
    return None
