"""What each fix leaves of the time that it addresses. docs/model.md says where the figures come from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from profiler.analysis.causes import COLUMNS, columns
from profiler.analysis.model.graph import Floats, Scenario
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.problems import Problem

Outcome = Literal[0, 1, 2]
WORST: Outcome = 0
LIKELY: Outcome = 1
BEST: Outcome = 2
Change = Callable[[Scenario, Outcome], Scenario]

# At worst, most likely and at best.
_NEARLY_ALL = (0.15, 0.02, 0.0)
_MOST = (0.25, 0.05, 0.0)
_ABOUT_HALF = (0.8, 0.5, 0.2)
KEPT: dict[str, tuple[float, float, float]] = {
    "fused_optimizer": (0.3, 0.15, 0.07),
    "fused_optimizer/momentum": (0.7, 0.4, 0.2),
    "fused_optimizer/device": (0.6, 0.35, 0.15),
    "foreach_optimizer": (0.7, 0.4, 0.15),
    "compile_optimizer": _ABOUT_HALF,
    "batch_operators": _NEARLY_ALL,
    "foreach_operators": (0.7, 0.35, 0.1),
    "compile": (0.9, 0.55, 0.25),
    "compile/unfused": (0.7, 0.3, 0.0),
    "compile_more": (0.9, 0.6, 0.25),
    "remove_graph_breaks": (0.9, 0.55, 0.25),
    "cuda_graphs": (0.4, 0.15, 0.03),
    "loader_workers": _MOST,
    "persistent_workers": (0.5, 0.2, 0.0),
    "faster_samples": (0.5, 0.15, 0.0),
    "larger_tensors": (0.5, 0.2, 0.05),
    "prefetch": _MOST,
    "prepare_once": _NEARLY_ALL,
    "run_less_often": _NEARLY_ALL,
    "speed_up_python": _MOST,
    "move_thread_to_process": _MOST,
    # Threads that outnumber the cores also spin and switch, so more can be saved than the time spent without a core.
    "fewer_threads": (0.7, 0.0, -2.0),
    "freeze_gc": _MOST,
    **dict.fromkeys(("dynamic_shapes", "pass_as_tensor", "keep_guard_true"), _NEARLY_ALL),
    "avoid_gather": (0.7, 0.2, 0.0),
    "warm_up": (0.0, 0.0, 0.0),
    "keep_cached_memory": _NEARLY_ALL,
    "sync_less_often": (0.4, 0.1, 0.0),
    "move_to_device": (0.4, 0.1, 0.0),
    "remove_copies": (0.5, 0.15, 0.0),
    "pin_memory": (0.7, 0.45, 0.2),
    "overlap_copies": _MOST,
    "copy_less_to_host": (0.6, 0.25, 0.0),
    "bucket_collectives": _MOST,
    "accumulate_gradients": (0.4, 0.25, 0.15),
    "overlap_communication": (0.8, 0.4, 0.0),
    "remove_barriers": _NEARLY_ALL,
    "check_link": _NEARLY_ALL,
    "more_microbatches": (0.85, 0.6, 0.45),
    "remove_extra_work": _NEARLY_ALL,
    "check_host": _NEARLY_ALL,
    "capture_more_steps": (1.0, 0.0, 0.0),
    "balance_batches": (0.35, 0.05, 0.0),
    "move_layers": (0.5, 0.05, 0.0),
    "save_in_background": (0.5, 0.2, 0.05),
    "validate_less_often": (0.3, 0.2, 0.15),
    "undo_change": _NEARLY_ALL,
}


@dataclass
class Candidate:
    """A problem with its fix. Whether it is reported depends on what a replay says that the fix saves."""

    problem: Problem
    change: Change
    least_gain: float
    """As a share of the step."""
    spread_us: float = 0.0
    """The standard error of the problem's time, from how it differs between steps."""
    overhead_doubt_us: float = 0.0
    """How far off the part that was put down to recording may be."""
    alternative: tuple[str, Change] | None = None


def shrink(
    model: StepModel, causes: tuple[str, ...], kept: tuple[float, float, float], part: Floats | float = 1
) -> Change:
    """The fix addresses `part` of each rank's time in these causes."""
    own = columns(*causes)

    def change(scenario: Scenario, outcome: Outcome) -> Scenario:
        # An earlier fix may have taken some of that time, or some of the rest.
        left = model.graph.for_one_step(scenario.work[:, own])
        addressed = np.where(left > 0, model.means[:, own] / np.maximum(left, 1e-9), 1) * np.reshape(part, (-1, 1))
        factors = np.ones((len(model.ranks), len(COLUMNS)))
        factors[:, own] = np.maximum(1 - np.minimum(addressed, 1) * (1 - kept[outcome]), 0)
        return scenario.scaled(factors)

    return change


def towards(target: Callable[[Scenario], Floats], kept: tuple[float, float, float]) -> Change:
    """`target` gives what each point's work would be multiplied by if the fix did all that it could."""

    def change(scenario: Scenario, outcome: Outcome) -> Scenario:
        factors = 1 + (target(scenario) - 1) * (1 - kept[outcome])
        return scenario.with_work(scenario.work * factors[:, None])

    return change


def with_less_issuing(change: Change, kept: tuple[float, float, float]) -> Change:
    """A graph also spares the host the launches that the device's work hides."""

    def changed(scenario: Scenario, outcome: Outcome) -> Scenario:
        after = change(scenario, outcome)
        return replace(after, issuing_us=np.minimum(after.issuing_us, scenario.issuing_us * kept[outcome]))

    return changed


def together(changes: list[Change]) -> Change:
    def change(scenario: Scenario, outcome: Outcome) -> Scenario:
        for one in changes:
            scenario = one(scenario, outcome)
        return scenario

    return change


def standard_error(by_step: Floats) -> float:
    return float(by_step.std(ddof=1) / np.sqrt(len(by_step))) if len(by_step) > 1 else 0.0
