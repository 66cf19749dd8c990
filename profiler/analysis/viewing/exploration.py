"""
Ranks against steps: each rank alone, or the worst of each host or group.

A capture's model once more, for what the summary leaves out: some fixes alone, and where the path runs.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from profiler.analysis.diff_sides import step_lengths
from profiler.analysis.findings.engine import choose_fixes
from profiler.analysis.findings.gains import step_with
from profiler.analysis.model.critical_path import walk_path
from profiler.analysis.model.from_traces import model_of_capture
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.rank_summary import Event, RankSummary
from profiler.analysis.summary import CaptureSummary
from profiler.analysis.verdict import who_holds_back
from profiler.common.ranks import parse_ranks

# Every set of the selectable fixes is replayed, so a large job has fewer.
_MAX_SELECTABLE, _MIN_SELECTABLE, _MAX_POINTS_REPLAYED = 7, 2, 1_000_000
Stretches = list[tuple[float, float]]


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
    """A sentence on whether one holds the others back."""

    def time_on_path(self, rank: int) -> float:
        return sum(end - start for start, end in self.on_path.get(rank, []))

    def to_show(self, capture: CaptureSummary, rank: int) -> ToShow:
        events = [finding.event[1] for finding in capture.findings if finding.event and finding.event[0] == rank]
        return ToShow(self.on_path.get(rank, []), events)


def explore(capture: CaptureSummary) -> Exploration:
    if not capture.critical_path:
        return Exploration(on_ranks=who_holds_back(capture, is_matched=False, may_be_chance=False))
    model, _ = model_of_capture(capture.ranks)
    advice = choose_fixes(model)
    room = (_MAX_POINTS_REPLAYED // len(model.graph.at)).bit_length() - 1
    fixes = advice.fixes[: min(max(room, _MIN_SELECTABLE), _MAX_SELECTABLE)]
    steps = [
        round(step_with(model, [fix for bit, fix in enumerate(fixes) if chosen >> bit & 1]), 3)
        for chosen in range(1 << len(fixes))
    ]
    is_matched = bool(model.graph.links) and not model.may_be_waiting
    return Exploration(steps, _on_path(model), who_holds_back(capture, is_matched, bool(advice.doubted)))


def _on_path(model: StepModel) -> dict[int, Stretches]:
    graph, stretches, has_reached_start = model.graph, defaultdict(list), False
    for point, time, is_wait in walk_path(graph):
        rank = graph.rank[point]
        if has_reached_start and point == graph.first[rank + 1] - 1:
            break  # From here on, the last step stands for the one before the capture.
        has_reached_start = graph.step[point] == 0 and graph.steps[rank] > 1
        end = graph.at[point] - graph.shifts[rank] - (0 if is_wait else graph.waited[point])
        stretches[model.ranks[rank].number].append((float(end - time), float(end)))
    return dict(stretches)


_MAX_CELLS, _MAX_STEPS, _MAX_GROUPINGS = 32_768, 64, 4
# The darkest colour is at least this share of a step above the lightest, so that noise stays pale.
_MIN_RANGE = 0.15


def heat_map(capture: CaptureSummary) -> dict[str, Any] | None:
    """Its values are by measure, then by arrangement, column and step. One that is not known is None."""
    ranks = capture.ranks
    if len(ranks) < 2:
        return None
    lengths = list(map(step_lengths, ranks))
    steps = sorted({step for own in lengths for step in own})[: min(_MAX_CELLS // len(ranks) + 1, _MAX_STEPS)]
    whole = np.array([[own.get(step, np.nan) for step in steps] for own in lengths])
    communicating, waiting = np.array([_communication(rank, steps) for rank in ranks]).transpose(2, 0, 1)
    measures = {"Own work": whole * (1 - communicating), "Waiting": waiting, "Step": whole}
    arrangements = _arrangements(ranks)
    return {
        "steps": steps,
        "arrangements": {
            name: [[label, [ranks[at].number for at in members]] for label, members in columns.items()]
            for name, columns in arrangements.items()
        },
        "measures": {
            measure: {
                "low": (low := float(np.nanmin(values))),
                "high": max(float(np.nanmax(values)), low + _MIN_RANGE * capture.step_us),
                "values": {
                    name: [_listed(np.fmax.reduce(values[members])) for members in columns.values()]
                    for name, columns in arrangements.items()
                },
                "worst": {
                    name: [
                        ranks[members[np.nansum(values[members], 1).argmax()]].number for members in columns.values()
                    ]
                    for name, columns in arrangements.items()
                },
            }
            for measure, values in measures.items()
            if not np.isnan(values).all()
        },
    }


def _communication(rank: RankSummary, steps: list[int]) -> list[tuple[float, float]]:
    """For each step, its share in communication, and the microseconds that it waited."""
    own = {step.step: (step.breakdown, step.duration_us, step.wait_us) for step in rank.steps}
    own = own or {0: (rank.breakdown, rank.step_us, rank.wait_us)}
    found = {
        step: (breakdown.communication_us / (length or 1), np.nan if wait is None else wait)
        for step, (breakdown, length, wait) in own.items()
    }
    return [found.get(step, (np.nan, np.nan)) for step in steps]


def _arrangements(ranks: list[RankSummary]) -> dict[str, dict[str, list[int]]]:
    hosts, by_members = defaultdict(list), defaultdict(list)
    for at, rank in enumerate(ranks):
        hosts[rank.host or "unknown"].append(at)
        for members in {*rank.groups, *(call.members for call in rank.collectives if call.members)}:
            by_members[members].append(at)
    # Groups of one size and stride are one kind, such as the tensor-parallel ones.
    kinds: defaultdict[tuple[int, int], dict[str, list[int]]] = defaultdict(dict)
    for members, indexes in by_members.items():
        numbers = parse_ranks(members)
        if len(numbers) > 1:
            label = members if len(members) < 20 else f"{numbers[0]},{numbers[1]},…,{numbers[-1]}"
            kinds[len(numbers), numbers[1] - numbers[0]][label] = indexes
    several = [(kind, columns) for kind, columns in sorted(kinds.items()) if len(columns) > 1][:_MAX_GROUPINGS]
    return {
        "Rank": {str(rank.number): [at] for at, rank in enumerate(ranks)},
        **({"Host": dict(hosts)} if len(hosts) > 1 else {}),
        **{f"Group of {size}{f', {stride} apart' * (stride > 1)}": columns for (size, stride), columns in several},
    }


def _listed(values: Any) -> list[int | None]:
    return [None if np.isnan(value) else round(value) for value in values.tolist()]
