"""Find the critical path: the chain of work, across all ranks, that sets the length of a step.

A wait for another rank is never a cause. The path goes on at the rank that came to the collective last.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from profiler.analysis.causes import COLUMN, COLUMNS, PART_OF, Cause, on_path
from profiler.analysis.model.graph import NEED, NO_LINK, TINY_US, Floats, Graph
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.rank_summary import Place
from profiler.analysis.summary import PathPart
from profiler.trace.classify import ServingStepKind

_MIN_SHARE_OF_RANK = 0.02
"""A rank is only listed for a cause if it has this share of the time that the leading rank has in it."""
_MIN_SHARE_OF_STEP = 0.02
"""A function with this share of the step in Python or in a wait is a part of the path by itself."""
_MIN_SHARE_OF_CAUSE = 0.25
"""A part names its largest place only if that has this share of the part's time."""
_MIN_PART_US = 0.001
"""Times are given to the nanosecond, so a shorter part is left out."""
_MAX_MOVES_PER_POINT = 3
"""This ends a walk that uses up no time, and so would never reach its full length."""
_NEGLIGIBLE_US = 1e-6
"""What is left of the path's length below this is an error of rounding."""
_EQUAL_STEPS_TOLERANCE = 1e-9
"""Steps that differ by less than this share are equally long."""


class PathSegment(NamedTuple):
    """A piece of the critical path: the work before a point of the graph, or else the wait at that point."""

    point: int
    time_us: float
    is_wait: bool


def walk_path(graph: Graph) -> Iterator[PathSegment]:
    """Yield the path backwards from the end of the last step, until it is as long as all steps together."""
    last_rank = _last_rank(graph)
    point = _last_point(graph, last_rank)
    remaining_us = graph.step_us * graph.steps[last_rank]
    work_us = graph.work.sum(1)
    for _ in range(_MAX_MOVES_PER_POINT * len(work_us)):
        if remaining_us <= _NEGLIGIBLE_US:
            break
        rank = graph.rank[point]
        waited_us = graph.waited[point]
        if graph.kind[point] == NEED and waited_us > 0:
            link = graph.link[point]
            last_arrival = point if link == NO_LINK else graph.last_point[link]
            since_arrival_us = graph.at[point] - graph.at[last_arrival]
            waited_for_peer = graph.rank[last_arrival] != rank and since_arrival_us < waited_us
            if waited_for_peer:
                # Until the peer arrived, the path is the peer's.
                waited_us = max(since_arrival_us, 0)
            spent_us = min(waited_us, remaining_us)
            yield PathSegment(point, spent_us, is_wait=True)
            remaining_us -= spent_us
            if waited_for_peer:
                point = last_arrival
                continue
        if work_us[point] > 0:
            spent_us = min(work_us[point], remaining_us)
            yield PathSegment(point, spent_us, is_wait=False)
            remaining_us -= spent_us
        point -= 1
        if point < graph.first[rank]:
            # Before a rank's first step came one that ended much as its last step did.
            point = _last_point(graph, rank)


def time_on_path(graph: Graph) -> Floats:
    """Return the path's time for one step, by rank and column. It adds up to the graph's step."""
    times_us = np.zeros((graph.rank_count, len(COLUMNS)))
    work_us = graph.work.sum(1)
    rank = _last_rank(graph)
    step_count = int(graph.steps[rank])
    for point, spent_us, is_wait in walk_path(graph):
        rank = graph.rank[point]
        if is_wait:
            times_us[rank, COLUMN["communication"]] += spent_us
        else:
            times_us[rank] += graph.work[point] * (spent_us / work_us[point])
    # What the walk did not reach is given to the rank at which it ended.
    times_us[rank, COLUMN["unknown"]] += max(graph.step_us * step_count - times_us.sum(), 0)
    return times_us / step_count


def path_parts(model: StepModel, times: Floats) -> list[PathPart]:
    """Return the parts of the path, longest first. `times` is the result of `time_on_path`.

    Each cause is one part, which names its largest place. Python and waits at different places have different fixes,
    so they are split by function.
    """
    parts = []
    for cause, cause_time in _times_by_cause(model, times).items():
        if cause in ("python", "waiting"):
            parts += _parts_by_function(model, cause, cause_time)
        elif cause_time.by_rank.sum() >= _MIN_PART_US:
            parts.append(_make_part(model, cause, cause_time.by_rank, cause_time.main_place()))
    if model.is_unrecorded:
        _add_unrecorded_times(model, parts, times)

    leading_trace = model.ranks[int(times.sum(1).argmax())].trace
    causes_by_pass = leading_trace.causes_by_kind if leading_trace else {}
    split_parts = []
    for part in parts:
        split_parts += _split_by_kind_of_pass(part, causes_by_pass)
    return sorted(split_parts, key=lambda part: -part.time_us)


@dataclass
class _FunctionTime:
    """The time on the path that one function spends in one cause."""

    place: Place
    """The first of the ranks' places for this function. It gives the line to show."""
    by_rank: Counter[int] = field(default_factory=Counter)


@dataclass
class _CauseTime:
    """The time on the path of one cause."""

    by_rank: Floats
    functions: dict[str, _FunctionTime] = field(default_factory=dict)

    def largest_functions(self) -> list[_FunctionTime]:
        return sorted(self.functions.values(), key=lambda function: -function.by_rank.total())

    def main_place(self) -> Place | None:
        """Return the largest place, if it has enough of the time to stand for the cause."""
        functions = self.largest_functions()
        if functions and functions[0].by_rank.total() >= _MIN_SHARE_OF_CAUSE * self.by_rank.sum():
            return functions[0].place
        return None


def _last_rank(graph: Graph) -> int:
    """Return the rank with the longest step. Of several with equally long steps, it is the one that ends last."""
    is_longest = graph.step_of_rank >= graph.step_us * (1 - _EQUAL_STEPS_TOLERANCE)
    ends_us = graph.at[graph.first[1:] - 1]
    return int(np.where(is_longest, ends_us, -np.inf).argmax())


def _last_point(graph: Graph, rank: int) -> int:
    return int(graph.first[rank + 1]) - 1


def _times_by_cause(model: StepModel, times_us: Floats) -> dict[Cause, _CauseTime]:
    """Merge the model's finer causes into those that the path shows, and share each one's time among its places."""
    graph = model.graph
    by_cause: dict[Cause, _CauseTime] = {}
    for column, finer_cause in enumerate(COLUMNS):
        cause_time = by_cause.setdefault(PART_OF.get(finer_cause, finer_cause), _CauseTime(np.zeros(graph.rank_count)))
        cause_time.by_rank += times_us[:, column]
        for rank in np.flatnonzero(times_us[:, column]).tolist():
            places = model.ranks[rank].places.get(finer_cause, [])
            placed_us = sum(place.time_us for place in places)
            whole_us = max(graph.means[rank, column], placed_us, TINY_US)
            for place in places:
                function = cause_time.functions.setdefault(place.function, _FunctionTime(place))
                function.by_rank[rank] += times_us[rank, column] * place.time_us / whole_us
    return by_cause


def _parts_by_function(model: StepModel, cause: Cause, cause_time: _CauseTime) -> list[PathPart]:
    """Return a part for each large function, and one without a place for the rest."""
    parts = []
    remaining_us = cause_time.by_rank
    for function in cause_time.largest_functions():
        if function.by_rank.total() >= _MIN_SHARE_OF_STEP * model.graph.step_us:
            function_us = np.zeros(len(remaining_us))
            function_us[list(function.by_rank)] = list(function.by_rank.values())
            parts.append(_make_part(model, cause, function_us, function.place))
            remaining_us = np.maximum(remaining_us - function_us, 0)
    if remaining_us.sum() >= _MIN_PART_US:
        parts.append(_make_part(model, cause, remaining_us, None))
    return parts


def _make_part(model: StepModel, cause: Cause, by_rank_us: Floats, place: Place | None) -> PathPart:
    is_listed = by_rank_us >= _MIN_SHARE_OF_RANK * by_rank_us.max()
    return PathPart(
        cause=cause,
        time_us=round(float(by_rank_us.sum()), 3),
        ranks=[model.ranks[index].number for index in np.flatnonzero(is_listed)],
        where=place.where if place else None,
        location=place.location if place else None,
    )


def _add_unrecorded_times(model: StepModel, parts: list[PathPart], recorded_us: Floats) -> None:
    """Set each part's time in a step that is not recorded, so that they add up to the model's step."""
    recorded_means = model.graph.means
    factors = np.where(recorded_means > 0, model.means / np.maximum(recorded_means, TINY_US), 1)
    unrecorded_us = recorded_us * factors
    scale = model.step_us / unrecorded_us.sum()
    for part in parts:
        part_columns = [column for column, finer_cause in enumerate(COLUMNS) if on_path(finer_cause) == part.cause]
        cause_unrecorded_us = unrecorded_us[:, part_columns].sum()
        cause_recorded_us = recorded_us[:, part_columns].sum()
        part.unrecorded_us = round(float(part.time_us * scale * cause_unrecorded_us / cause_recorded_us), 3)


def _split_by_kind_of_pass(part: PathPart, causes_by_pass: dict[ServingStepKind, dict[str, float]]) -> list[PathPart]:
    """Split a part between prefill and decoding, since they have different limits. Other jobs' parts stay whole."""
    time_by_pass = {}
    for kind, time_by_cause in causes_by_pass.items():
        time_by_pass[kind] = sum(time_us for cause, time_us in time_by_cause.items() if on_path(cause) == part.cause)
    total_us = sum(time_by_pass.values())

    pieces = []
    for kind, time_us in time_by_pass.items():
        if not time_us:
            continue
        share = time_us / total_us
        piece = replace(part, time_us=round(part.time_us * share, 3), during=kind)
        if part.unrecorded_us:
            piece.unrecorded_us = round(part.unrecorded_us * share, 3)
        pieces.append(piece)
    return pieces or [part]
