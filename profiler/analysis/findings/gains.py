"""What a fix saves, found by replaying the step with that fix made.

A detector describes its fix as a `Change` to the model of the step, and returns both as a `Candidate`.
`keep_worthwhile` then replays the candidates, and keeps those that save enough.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import COLUMNS, columns
from profiler.analysis.findings.fixes import NOT_REPLAYED, Fix, Kept
from profiler.analysis.findings.problem import Gain, Problem
from profiler.analysis.model.graph import Floats, Scenario
from profiler.analysis.model.step_model import StepModel

Outcome = Literal[0, 1, 2]
"""How well a fix works. It is an index into `Kept`."""
WORST: Outcome = 0
LIKELY: Outcome = 1
BEST: Outcome = 2
OUTCOMES = (WORST, LIKELY, BEST)
Change = Callable[[Scenario, Outcome], Scenario]
"""Returns the step as it would be with a fix made."""


@dataclass(eq=False)
class Candidate:
    """A problem with its fix. Whether it is reported depends on what a replay says that the fix saves."""

    problem: Problem
    change: Change
    min_gain: float = thresholds.MIN_GAIN
    """The share of the step that the fix must save."""
    spread_us: float = 0.0
    """The standard error of the problem's time, from how it differs between steps."""
    overhead_doubt_us: float = 0.0
    """How far off the part that was put down to recording may be."""
    alternative: tuple[Fix, Change] | None = None


def shrink(model: StepModel, causes: tuple[str, ...], kept: Kept, part: Floats | float = 1) -> Change:
    """Return the change of a fix that shortens these causes, such as `COMPUTE` of analysis/causes.py.

    `part` is the share of that time which the fix addresses, from 0 to 1, for all ranks or for each.
    """
    if kept is NOT_REPLAYED:
        raise ValueError("This fix would save nothing. Give define_fix() a `kept`, such as SAVES_MOST.")
    cause_columns = columns(*causes)

    def change(scenario: Scenario, outcome: Outcome) -> Scenario:
        # An earlier fix may have taken some of that time, or some of the rest.
        left_us = model.graph.for_one_step(scenario.work[:, cause_columns])
        original_over_left = np.where(
            left_us > 0, model.means[:, cause_columns] / np.maximum(left_us, thresholds.TINY), 1
        )
        addressed = np.minimum(original_over_left * np.reshape(part, (-1, 1)), 1)
        factors = np.ones((len(model.ranks), len(COLUMNS)))
        factors[:, cause_columns] = np.maximum(1 - addressed * (1 - kept[outcome]), 0)
        return scenario.scaled(factors)

    return change


def towards(target: Callable[[Scenario], Floats], kept: Kept) -> Change:
    """Return the change of a fix that moves work. `target` gives each point's factor if the fix did all it could."""

    def change(scenario: Scenario, outcome: Outcome) -> Scenario:
        factors = 1 + (target(scenario) - 1) * (1 - kept[outcome])
        return scenario.with_work(scenario.work * factors[:, None])

    return change


def together(changes: list[Change]) -> Change:
    """Return the change that makes all of these, one after the other."""

    def combined(scenario: Scenario, outcome: Outcome) -> Scenario:
        for change in changes:
            scenario = change(scenario, outcome)
        return scenario

    return combined


def standard_error(by_step: Floats) -> float:
    if len(by_step) < 2:
        return 0.0
    return float(by_step.std(ddof=1) / np.sqrt(len(by_step)))


def step_with(model: StepModel, candidates: list[Candidate]) -> float:
    """Return how long a step is likely to take with all of these fixes."""
    change = together([candidate.change for candidate in candidates])
    return model.step_us - model.gain(change(model.job, LIKELY))


def keep_worthwhile(model: StepModel, candidates: list[Candidate]) -> list[Candidate]:
    """Return the candidates that save enough, alone or beside the others, largest gain first. Their gains are set."""
    alone_us = {candidate: model.gain(candidate.change(model.job, LIKELY)) for candidate in candidates}
    with_others_us = dict(alone_us)
    if len(candidates) > 1:
        best_step_us = step_with(model, candidates)
        for candidate in candidates:
            others = [other for other in candidates if other is not candidate]
            with_others_us[candidate] = step_with(model, others) - best_step_us

    worthwhile = []
    for candidate in candidates:
        gain_us = max(alone_us[candidate], with_others_us[candidate])
        if gain_us >= model.least_us(candidate.min_gain, candidate.spread_us):
            worthwhile.append(candidate)
    worthwhile.sort(key=lambda candidate: (-round(alone_us[candidate]), -candidate.problem.time_us))
    _set_gains(model, worthwhile, with_others_us)
    return sorted(worthwhile, key=lambda candidate: -round(candidate.problem.gain.likely_us))


def _set_gains(model: StepModel, candidates: list[Candidate], with_others_us: dict[Candidate, float]) -> None:
    """Give each fix what it saves by itself, less what the fixes before it have saved of the same time."""
    with_earlier_fixes = model.job
    saved_us = 0.0
    for candidate in candidates:
        problem = candidate.problem
        alone_us = _gains_of(model, candidate.change, model.job)
        gains_us = alone_us
        if saved_us:
            in_all_us = _gains_of(model, candidate.change, with_earlier_fixes)
            gains_us = [min(alone, in_all - saved_us) for alone, in_all in zip(alone_us, in_all_us, strict=True)]
        with_earlier_fixes = candidate.change(with_earlier_fixes, LIKELY)
        saved_us = model.gain(with_earlier_fixes)

        likely_us = max(gains_us[LIKELY], 0)
        noise_us = _noise_us(model, candidate, likely_us)
        if not problem.can_cost_more_than_its_time:
            likely_us = min(likely_us, problem.time_us)
        elif likely_us > problem.time_us:
            problem.share = model.share(likely_us)
        gain = Gain(
            likely_us=likely_us,
            low_us=max(min(gains_us[WORST], likely_us) - noise_us, 0),
            high_us=min(max(gains_us[BEST], likely_us) + noise_us, model.step_us),
            with_others_us=with_others_us[candidate],
            is_additional=gains_us[LIKELY] < (1 - thresholds.MIN_SHARE_OF_CAUSE) * alone_us[LIKELY],
        )
        problem.set_gain(gain)
        if candidate.alternative:
            problem.alternative = _worthwhile_alternative(model, *candidate.alternative, noise_us)


def _worthwhile_alternative(model: StepModel, fix: Fix, change: Change, noise_us: float) -> tuple[Fix, Gain] | None:
    low_us, likely_us, high_us = _gains_of(model, change, model.job)
    if likely_us < model.least_us(thresholds.MIN_GAIN, spread_us=0):
        return None
    return fix, Gain(likely_us, max(low_us - noise_us, 0), min(high_us + noise_us, model.step_us))


def _gains_of(model: StepModel, change: Change, scenario: Scenario) -> list[float]:
    """Return the gain over the job as it is, for each outcome of a change to this scenario."""
    return [model.gain(change(scenario, outcome)) for outcome in OUTCOMES]


def _noise_us(model: StepModel, candidate: Candidate, gain_us: float) -> float:
    """Return how far a measured gain may lie from the replayed one, even if the fix works as assumed."""
    core_speed_us = 0.0
    if not model.on_device:
        # When a core slows down, it does not slow all work alike. That moves the gain against the rest of the step.
        core_speed_us = thresholds.CORE_SPEED_NOISE * gain_us * (1 - model.share(gain_us))
    return math.hypot(
        thresholds.RUN_TO_RUN_NOISE * model.step_us,
        candidate.spread_us,
        candidate.overhead_doubt_us,
        core_speed_us,
    )
