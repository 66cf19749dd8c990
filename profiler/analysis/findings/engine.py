"""The engine: run the detectors on a capture or a monitored run, and put what they find in order.

A new kind of finding is listed in one of the four tables below.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from profiler.analysis.findings import (
    communication,
    compiling,
    computation,
    copies_and_syncs,
    cycle,
    data_loading,
    hangs,
    imbalance,
    memory,
    operators,
    padding,
    python_time,
    requests,
    stalls,
    stragglers,
    waiting,
    whole_job,
)
from profiler.analysis.findings.costs import Cost, find_costs
from profiler.analysis.findings.gains import Candidate, keep_worthwhile, step_with
from profiler.analysis.findings.problem import Evidence, Problem
from profiler.analysis.findings.stragglers import Straggler
from profiler.analysis.findings.wording import Wording
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.summary import Finding

COSTS: tuple[type[Cost], ...] = (
    data_loading.DataLoading,
    operators.UnfusedOptimizer,
    operators.LoopedOperators,
    operators.SmallOperators,
    operators.UnfusedOperators,
    python_time.Python,
    waiting.Waiting,
    python_time.GilWait,
    copies_and_syncs.HostSync,
    copies_and_syncs.HostCompute,
    copies_and_syncs.Copies,
    python_time.GarbageCollection,
    compiling.Compilation,
    copies_and_syncs.FirstUse,
    copies_and_syncs.Allocator,
)
"""Each of these is the time that a rank spends in one cause."""

REPLAYED_DETECTORS: tuple[Callable[[StepModel], Iterable[Candidate]], ...] = (
    computation.find_slow_kernels,
    padding.find_padding,
    computation.find_recomputation,
    communication.find_communication,
    python_time.find_crowded_cores,
)
"""These find any other problem whose fix can be replayed on the model of the step."""

FAILURE_DETECTORS: tuple[Callable[[Evidence], Iterable[Problem]], ...] = (
    hangs.find_hangs,
    memory.find_shortage,
    memory.find_run_growth,
)
"""These find what ends a job. It comes first in the answer, in this order."""

OTHER_DETECTORS: tuple[Callable[[Evidence], Iterable[Problem]], ...] = (
    stalls.find_slowdowns,
    stalls.find_stalls,
    cycle.find_work_between_steps,
    stalls.find_recompiles,
    requests.find_slower_requests,
    requests.find_slow_requests,
    waiting.find_waits_in_run,
    computation.find_small_batch,
    compiling.find_unmeasured,
    memory.find_step_growth,
)
"""These work out their own gains, or have none. A problem without a gain comes last in the answer, in this order."""


@dataclass
class Advice:
    fixes: list[Candidate] = field(default_factory=list)
    """Those that are worth making, largest gain first."""
    doubted: list[Straggler] = field(default_factory=list)
    """Ranks that are late, but by no more than a core's speed varies."""


@dataclass
class Answer:
    problems: list[Problem]
    """The most urgent comes first. What explains a late rank follows it."""
    findings: list[Finding]
    """The same, in words."""
    best_step_us: float
    doubted: list[Straggler]


def find_answer(evidence: Evidence, wording: Wording) -> Answer:
    model = evidence.model
    advice = choose_fixes(model) if model else Advice()
    slow_problems = _problems_of(advice.fixes)
    for detector in OTHER_DETECTORS:
        slow_problems += detector(evidence)
    slow_problems = compiling.without_repeats(slow_problems)
    slow_problems = waiting.without_repeats(slow_problems)
    slow_problems.sort(key=lambda problem: -round(problem.urgency_us))
    step_us = evidence.step_us or (model.step_us if model else 0.0)
    if step_us:
        _weigh(slow_problems, evidence, step_us)
    saved_us = evidence.weight * (model.step_us - step_with(model, advice.fixes)) if model else 0.0

    problems = [problem for detector in FAILURE_DETECTORS for problem in detector(evidence)]
    problems += slow_problems
    if evidence.wall_clock:
        whole_job.insert_job_costs(problems, evidence.wall_clock)
    return Answer(
        problems=problems,
        findings=[_finding_of(problem, evidence, wording) for problem in problems],
        best_step_us=max(step_us - saved_us, 0.0),
        doubted=advice.doubted,
    )


def choose_fixes(model: StepModel) -> Advice:
    """Replay every fix that may shorten the usual step, and keep those that are worth making."""
    late_ranks, doubted = stragglers.find_stragglers(model)
    late_in_turn = imbalance.find_imbalance(model, late_ranks)
    lateness = late_ranks + late_in_turn
    costs = find_costs(model, COSTS, wanted={candidate.problem.cause for candidate in lateness})

    candidates = stragglers.explain_by_costs(lateness, costs) + costs
    for detector in REPLAYED_DETECTORS:
        candidates += detector(model)
    if not late_in_turn:
        # Stages that are late in turn also wait for each other, which would pass for a bubble.
        candidates += imbalance.find_bubble(model)
    return Advice(keep_worthwhile(model, candidates), doubted)


def _weigh(problems: list[Problem], evidence: Evidence, step_us: float) -> None:
    """Make the problems' figures refer to the answer's step, which no gain may exceed. A run's shares do already."""
    # A late rank is listed before each problem that explains it.
    for problem in {id(problem): problem for problem in problems}.values():
        problem.weigh(evidence.weight, step_us)
        if evidence.model and evidence.traces:
            problem.share *= min(evidence.weight * evidence.model.step_us / step_us, 1)


def _problems_of(fixes: list[Candidate]) -> list[Problem]:
    """List each problem after the late rank that it explains. The two have one fix and one gain."""
    problems = []
    for candidate in fixes:
        problem = candidate.problem
        if late := problem.explains:
            late.fix = problem.fix
            late.gain = problem.gain
            problems.append(late)
        problems.append(problem)
    return problems


def _finding_of(problem: Problem, evidence: Evidence, wording: Wording) -> Finding:
    """Word a problem, unless the run's latest capture has it too. A capture sees more, and a fix has one figure."""
    finding = problem.to_finding(wording)
    captured_findings = evidence.captures[-1].findings if evidence.captures else []
    for captured in captured_findings:
        if finding.is_same_as(captured):
            return replace(captured, explains=finding.explains)
    return finding
