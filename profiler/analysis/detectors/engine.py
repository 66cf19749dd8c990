"""Run the detectors, replay each fix, and keep those that are worth making."""

import math
from dataclasses import dataclass

from profiler.analysis import thresholds
from profiler.analysis.causes import COLUMNS
from profiler.analysis.detectors.communication import find_communication
from profiler.analysis.detectors.compiling import find_unmeasured
from profiler.analysis.detectors.computation import find_small_batch, find_waste
from profiler.analysis.detectors.costs import find_costs, finding_id
from profiler.analysis.detectors.crowded_cores import find_crowded_cores
from profiler.analysis.detectors.fixes import BEST, LIKELY, WORST, Candidate, together
from profiler.analysis.detectors.stragglers import find_stragglers
from profiler.analysis.detectors.taking_turns import find_bubble, find_imbalance
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.problems import Answer, Cost, Gain, Lateness, Problem, Straggler


@dataclass
class Advice:
    fixes: list[Candidate]
    """By gain."""
    doubted: list[Straggler]


def find_answer(model: StepModel) -> Answer:
    advice = choose_fixes(model)
    problems: list[Problem] = []
    for fix in advice.fixes:
        if late := fix.problem.explains:
            late.fix, late.gain = fix.problem.fix, fix.problem.gain
            problems.append(late)
        problems.append(fix.problem)
    for problem in problems:
        problem.during = _during(problem)
    problems += filter(None, [find_small_batch(model)])
    histories = {rank.number: rank.trace.compiled for rank in model.ranks if rank.trace and rank.trace.compiled}
    problems += find_unmeasured(histories, problems)
    return Answer(problems, step_with(model, advice.fixes), advice.doubted)


def _during(problem: Problem) -> str | None:
    if not isinstance(problem, Cost) or not problem.worst.trace:
        return None
    times = {kind: own.get(problem.column, 0) for kind, own in problem.worst.trace.causes_by_kind.items()}
    return next(
        (kind for kind, time in times.items() if time > (1 - thresholds.MIN_SHARE_OF_CAUSE) * sum(times.values())),
        None,
    )


def step_with(model: StepModel, fixes: list[Candidate]) -> float:
    return model.step_us - model.gain(together([fix.change for fix in fixes])(model.job, LIKELY))


def choose_fixes(model: StepModel) -> Advice:
    stragglers, doubted = find_stragglers(model)
    imbalance = find_imbalance(model, stragglers)
    late = [*stragglers, *filter(None, [imbalance])]
    causes = {one.problem.cause for one in late}
    costs = find_costs(model, wanted={column for column in COLUMNS if finding_id(column) in causes})
    # Stages that are late in turn also wait for each other, which would pass for a bubble.
    others = [None if imbalance else find_bubble(model), find_communication(model), find_crowded_cores(model)]
    candidates = [
        *(one for one in late if not _explain(one.problem, costs)),
        *costs,
        *find_waste(model),
        *filter(None, others),
    ]

    alone = {id(one): model.gain(one.change(model.job, LIKELY)) for one in candidates}
    with_others = dict(alone)
    if len(candidates) > 1:
        best = step_with(model, candidates)
        for one in candidates:
            with_others[id(one)] = step_with(model, [other for other in candidates if other is not one]) - best
    fixes = [one for one in candidates if _is_worth_making(model, one, max(alone[id(one)], with_others[id(one)]))]
    fixes.sort(key=lambda one: (-round(alone[id(one)]), -one.problem.time_us))
    _set_gains(model, fixes, with_others)
    return Advice(sorted(fixes, key=lambda one: -round(one.problem.gain.likely_us)), doubted)


def _explain(late: Problem, costs: list[Candidate]) -> bool:
    """Tie a late rank to the cost that makes it late. The two then have that one's fix, and its gain."""
    found = [one.problem for one in costs if isinstance(one.problem, Cost)]
    fitting = [one for one in found if one.id == late.cause and not one.explains and set(one.ranks) & set(late.ranks)]
    same_place = [one for one in fitting if one.place and late.place and one.place.function == late.place.function]
    if not (isinstance(late, Lateness) and fitting) or late.fix == "balance_batches":
        return False
    late.explained_by = max(same_place or fitting, key=lambda one: one.time_us)
    late.explained_by.explains = late
    return True


def _is_worth_making(model: StepModel, candidate: Candidate, gain_us: float) -> bool:
    """A rank that is clearly late is worth knowing of even where its fix is likely to save only a part of the delay."""
    late = candidate.problem.explains or candidate.problem
    least_gain = thresholds.MIN_PLACE_SHARE if isinstance(late, Straggler) else candidate.least_gain
    return gain_us >= model.least_us(least_gain, candidate.spread_us)


def _set_gains(model: StepModel, fixes: list[Candidate], with_others: dict[int, float]) -> None:
    """A gain is what the fix saves by itself, less what the fixes before it have saved of the same time."""
    earlier, saved = model.job, 0.0
    for fix in fixes:
        alone = gains = [model.gain(fix.change(model.job, outcome)) for outcome in (WORST, LIKELY, BEST)]
        if saved:
            after = [model.gain(fix.change(earlier, outcome)) - saved for outcome in (WORST, LIKELY, BEST)]
            gains = [min(pair) for pair in zip(alone, after, strict=True)]
        earlier = fix.change(earlier, LIKELY)
        saved = model.gain(earlier)
        likely = max(gains[LIKELY], 0)
        noise = math.hypot(
            thresholds.RUN_TO_RUN_NOISE * model.step_us,
            fix.spread_us,
            fix.overhead_doubt_us,
            _speed_noise(model, likely),
        )
        # Waits pile up in a pipeline, so a late rank can cost more than its delay. Nothing else can.
        if not isinstance(fix.problem, Lateness):
            likely = min(likely, fix.problem.time_us)
        elif likely > fix.problem.time_us:
            fix.problem.share = model.share(likely)
        fix.problem.gain = Gain(
            likely_us=likely,
            low_us=max(min(gains[WORST], likely) - noise, 0),
            high_us=min(max(gains[BEST], likely) + noise, model.step_us),
            with_others_us=with_others[id(fix)],
            is_additional=gains[LIKELY] < (1 - thresholds.MIN_SHARE_OF_CAUSE) * alone[LIKELY],
        )
        if fix.alternative:
            name, change = fix.alternative
            low, usual, high = (model.gain(change(model.job, outcome)) for outcome in (WORST, LIKELY, BEST))
            gain = Gain(usual, max(low - noise, 0), min(high + noise, model.step_us))
            fix.problem.alternative = (
                (name, gain) if usual >= model.least_us(thresholds.MIN_GAIN, spread_us=0) else None
            )


def _speed_noise(model: StepModel, gain_us: float) -> float:
    """When a core slows down, it does not slow all work alike. That moves the gain against the rest of the step."""
    return 0.0 if model.on_device else thresholds.CORE_SPEED_NOISE * gain_us * (1 - model.share(gain_us))
