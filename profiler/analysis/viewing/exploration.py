"""What the page shows of a capture beyond its summary: sets of fixes, where the critical path runs, and a heat map."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from profiler.analysis.diff_sides import step_lengths
from profiler.analysis.findings.engine import choose_fixes
from profiler.analysis.findings.gains import step_with
from profiler.analysis.model.critical_path import walk_path
from profiler.analysis.model.from_traces import model_of_capture
from profiler.analysis.model.graph import Floats
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.rank_summary import Event, RankSummary
from profiler.analysis.summary import CaptureSummary
from profiler.analysis.verdict import who_holds_back
from profiler.common.ranks import parse_ranks

_MAX_SELECTABLE_FIXES = 7
_MIN_SELECTABLE_FIXES = 2
_MAX_POINTS_REPLAYED = 1_000_000
"""Every set of the selectable fixes is replayed, so a job with a large graph has fewer of them."""
_MAX_CELLS = 32_768
"""A heat map of many ranks has fewer steps, so that the page stays small."""
_MAX_STEPS = 64
_MAX_KINDS_OF_GROUP = 4
_MAX_LABEL_LENGTH = 20
_MIN_COLOUR_RANGE = 0.15
"""The darkest colour is at least this share of a step above the lightest, so that noise stays pale."""

Stretches = list[tuple[float, float]]
"""The start and the end of each."""
Columns = dict[str, list[int]]
"""For each column of the heat map, by its label, the indexes of its ranks."""


@dataclass
class ToShow:
    """What the answer adds to one rank's timeline."""

    on_path: Stretches
    events: list[Event]


@dataclass
class Exploration:
    steps_us: list[float] = field(default_factory=list)
    """The step with each set of the first few fixes. Bit n of the index stands for the nth item of the answer."""
    on_path: dict[int, Stretches] = field(default_factory=dict)
    """For each rank, when the critical path is on it, in its own microseconds."""
    on_ranks: str = ""
    """A sentence on whether one rank holds the others back."""

    def time_on_path(self, rank: int) -> float:
        return sum(end - start for start, end in self.on_path.get(rank, []))

    def to_show(self, capture: CaptureSummary, rank: int) -> ToShow:
        events = [finding.event for finding in capture.findings if finding.event]
        own_events = [event for event_rank, event in events if event_rank == rank]
        return ToShow(self.on_path.get(rank, []), own_events)


def explore(capture: CaptureSummary) -> Exploration:
    """Build a capture's model once more, for what its summary leaves out."""
    if not capture.critical_path:
        return Exploration(on_ranks=who_holds_back(capture, is_matched=False, may_be_chance=False))
    model, _ = model_of_capture(capture.ranks)
    advice = choose_fixes(model)
    affordable_replays = _MAX_POINTS_REPLAYED // len(model.graph.at)
    affordable_fixes = max(affordable_replays.bit_length() - 1, _MIN_SELECTABLE_FIXES)
    fixes = advice.fixes[: min(affordable_fixes, _MAX_SELECTABLE_FIXES)]
    # Beside a monitor's record, the answer's step is the run's, and the captured steps stand for a part of it.
    uncaptured_us = sum(part.unrecorded_us or 0 for part in capture.critical_path if part.cause == "uncaptured")
    factor = (capture.reported_step_us - uncaptured_us) / (model.step_us or 1)
    steps_us = []
    for selection in range(1 << len(fixes)):
        selected = [fix for bit, fix in enumerate(fixes) if selection >> bit & 1]
        steps_us.append(round(uncaptured_us + factor * step_with(model, selected), 3))
    is_matched = bool(model.graph.links) and not model.may_be_waiting
    return Exploration(steps_us, _stretches_on_path(model), who_holds_back(capture, is_matched, bool(advice.doubted)))


def _stretches_on_path(model: StepModel) -> dict[int, Stretches]:
    graph = model.graph
    stretches = defaultdict(list)
    is_in_first_step = False
    for point, time_us, is_wait in walk_path(graph):
        rank_index = graph.rank[point]
        is_last_point_of_rank = point == graph.first[rank_index + 1] - 1
        if is_in_first_step and is_last_point_of_rank:
            break  # The path is walked backwards. From here on, the last step stands for the one before the capture.
        is_in_first_step = graph.step[point] == 0 and graph.steps[rank_index] > 1
        end_us = graph.at[point] - graph.shifts[rank_index]
        if not is_wait:
            end_us -= graph.waited[point]
        stretches[model.ranks[rank_index].number].append((float(end_us - time_us), float(end_us)))
    return dict(stretches)


def heat_map(capture: CaptureSummary) -> dict[str, Any] | None:
    """Return ranks against steps, as the page's JSON. A column is a rank, or the worst rank of a host or a group."""
    ranks = capture.ranks
    if len(ranks) < 2:
        return None
    lengths_of_ranks = [step_lengths(rank) for rank in ranks]
    steps = sorted({step for lengths in lengths_of_ranks for step in lengths})
    steps = steps[: min(_MAX_CELLS // len(ranks) + 1, _MAX_STEPS)]
    step_us = np.array([[lengths.get(step, np.nan) for step in steps] for lengths in lengths_of_ranks])
    communication_shares, wait_us = np.array([_communication(rank, steps) for rank in ranks]).transpose(2, 0, 1)
    measures = {"Own work": step_us * (1 - communication_shares), "Waiting": wait_us, "Step": step_us}

    arrangements = _arrangements(ranks)
    labelled_ranks = {}
    for name, columns in arrangements.items():
        labelled_ranks[name] = [
            [label, [ranks[index].number for index in indexes]] for label, indexes in columns.items()
        ]
    return {
        "steps": steps,
        "arrangements": labelled_ranks,
        "measures": {
            name: _measure(capture, times_us, arrangements)
            for name, times_us in measures.items()
            if not np.isnan(times_us).all()
        },
    }


def _measure(capture: CaptureSummary, times_us: Floats, arrangements: dict[str, Columns]) -> dict[str, Any]:
    """Lay times by rank and step out for each arrangement, by column and step. A time that is not known is None."""
    values = defaultdict(list)
    worst_ranks = defaultdict(list)
    for name, columns in arrangements.items():
        for indexes in columns.values():
            longest_us = np.fmax.reduce(times_us[indexes]).tolist()
            values[name].append([None if np.isnan(time_us) else round(time_us) for time_us in longest_us])
            worst_index = indexes[np.nansum(times_us[indexes], 1).argmax()]
            worst_ranks[name].append(capture.ranks[worst_index].number)
    low_us = float(np.nanmin(times_us))
    high_us = max(float(np.nanmax(times_us)), low_us + _MIN_COLOUR_RANGE * capture.step_us)
    return {"low": low_us, "high": high_us, "values": dict(values), "worst": dict(worst_ranks)}


def _communication(rank: RankSummary, steps: list[int]) -> list[tuple[float, float]]:
    """Return each step's share in communication, and the microseconds that it waited. NaN is not known."""
    parts = {step.step: (step.breakdown, step.duration_us, step.wait_us) for step in rank.steps}
    if not parts:
        parts[0] = (rank.breakdown, rank.step_us, rank.wait_us)
    by_step = {}
    for step, (breakdown, length_us, wait_us) in parts.items():
        share = breakdown.communication_us / (length_us or 1)
        by_step[step] = (share, np.nan if wait_us is None else wait_us)
    return [by_step.get(step, (np.nan, np.nan)) for step in steps]


def _arrangements(ranks: list[RankSummary]) -> dict[str, Columns]:
    """Return the ways to put the ranks into columns: each alone, by host, and by each kind of process group."""
    arrangements = {"Rank": {str(rank.number): [index] for index, rank in enumerate(ranks)}}
    by_host = defaultdict(list)
    for index, rank in enumerate(ranks):
        by_host[rank.host or "unknown"].append(index)
    if len(by_host) > 1:
        arrangements["Host"] = dict(by_host)

    kinds = [(kind, columns) for kind, columns in sorted(_groups_by_kind(ranks).items()) if len(columns) > 1]
    for (size, stride), columns in kinds[:_MAX_KINDS_OF_GROUP]:
        name = f"Group of {size}, {stride} apart" if stride > 1 else f"Group of {size}"
        arrangements[name] = columns
    return arrangements


def _groups_by_kind(ranks: list[RankSummary]) -> dict[tuple[int, int], Columns]:
    """Sort the process groups by their size and stride. Equal ones are one kind, such as the tensor-parallel groups."""
    indexes_by_members = defaultdict(list)
    for index, rank in enumerate(ranks):
        for members in {*rank.groups, *(call.members for call in rank.collectives if call.members)}:
            indexes_by_members[members].append(index)
    kinds: defaultdict[tuple[int, int], Columns] = defaultdict(dict)
    for members, indexes in indexes_by_members.items():
        numbers = parse_ranks(members)
        if len(numbers) > 1:
            label = members if len(members) < _MAX_LABEL_LENGTH else f"{numbers[0]},{numbers[1]},…,{numbers[-1]}"
            kinds[len(numbers), numbers[1] - numbers[0]][label] = indexes
    return kinds
