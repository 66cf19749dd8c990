"""The chain that sets the step's length. A wait is never a cause: the path goes on at the rank that came last."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from profiler.analysis.causes import COLUMN, COLUMNS, on_path
from profiler.analysis.model.graph import NEED, Floats, Graph
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.summary import PathPart

# A rank with less than this of a cause's time on the path is not listed for it.
_MIN_SHARE_OF_RANK = 0.02
_MIN_SHARE_OF_STEP, _MIN_SHARE_OF_CAUSE = 0.02, 0.25


class Stretch(NamedTuple):
    """Of the path: the work before a point, or else the wait at it."""

    point: int
    time_us: float
    is_wait: bool


def walk_path(graph: Graph) -> Iterator[Stretch]:
    """Backwards from the end of the last step, until it is as long as all steps together."""
    rank = _last_rank(graph)
    point, left, lengths = int(graph.first[rank + 1]) - 1, graph.step_us * graph.steps[rank], graph.work.sum(1)
    for _ in range(3 * len(lengths)):
        if left <= 1e-6:
            break
        rank, waited, link = graph.rank[point], graph.waited[point], graph.link[point]
        if graph.kind[point] == NEED and waited > 0:
            last = graph.last_point[link] if link >= 0 else point
            since_last = graph.at[point] - graph.at[last]
            follows = graph.rank[last] != rank and since_last < waited
            spent = min(max(since_last, 0) if follows else waited, left)
            yield Stretch(point, spent, True)
            left -= spent
            if follows:
                point = last
                continue
        if lengths[point] > 0:
            spent = min(lengths[point], left)
            yield Stretch(point, spent, False)
            left -= spent
        # Before a rank's first step came one that ended much as its last did.
        point = point - 1 if point > graph.first[rank] else int(graph.first[rank + 1]) - 1


def time_on_path(graph: Graph) -> Floats:
    """By rank and column, for one step. It adds up to the graph's step."""
    times, lengths = np.zeros((graph.rank_count, len(COLUMNS))), graph.work.sum(1)
    rank = _last_rank(graph)
    steps = int(graph.steps[rank])
    for point, spent, is_wait in walk_path(graph):
        rank = graph.rank[point]
        if is_wait:
            times[rank, COLUMN["communication"]] += spent
        else:
            times[rank] += graph.work[point] * (spent / lengths[point])
    times[rank, COLUMN["unknown"]] += max(graph.step_us * steps - times.sum(), 0)
    return times / steps


def _last_rank(graph: Graph) -> int:
    """Of ranks with equally long steps, the one that ends last."""
    is_longest = graph.step_of_rank >= graph.step_us * (1 - 1e-9)
    return int(np.where(is_longest, graph.at[graph.first[1:] - 1], -np.inf).argmax())


def path_parts(model: StepModel, times: Floats) -> list[PathPart]:
    """One for each cause, with its largest place. Python at different places has different fixes, so it is split."""
    graph = model.graph
    by_cause: defaultdict[str, Floats] = defaultdict(lambda: np.zeros(graph.rank_count))
    by_place: defaultdict[str, defaultdict[str, Counter[int]]] = defaultdict(lambda: defaultdict(Counter))
    wheres: dict[tuple[str, str], str] = {}
    own = graph.means
    for column, name in enumerate(COLUMNS):
        cause = on_path(name)
        by_cause[cause] += times[:, column]
        for at in np.flatnonzero(times[:, column]).tolist():
            places = model.ranks[at].places.get(name, [])
            whole = max(own[at, column], sum(place.time_us for place in places), 1e-9)
            for place in places:
                by_place[cause][place.function][at] += times[at, column] * place.time_us / whole
                wheres.setdefault((cause, place.function), place.where)
    parts = []
    for cause, left in by_cause.items():
        largest = sorted(by_place[cause].items(), key=lambda pair: -pair[1].total())
        for function, by_rank in largest if cause == "python" else ():
            if by_rank.total() >= _MIN_SHARE_OF_STEP * graph.step_us:
                part = np.bincount(list(by_rank), list(by_rank.values()), len(left)).astype(float)
                parts.append(_part(model, cause, part, wheres[cause, function]))
                left = np.maximum(left - part, 0)
        is_placed = cause != "python" and largest and largest[0][1].total() >= _MIN_SHARE_OF_CAUSE * left.sum()
        if left.sum() >= 0.001:
            parts.append(_part(model, cause, left, wheres[cause, largest[0][0]] if is_placed else None))
    if model.is_unrecorded:
        _add_unrecorded_times(model, parts, times, times * np.where(own > 0, model.means / np.maximum(own, 1e-9), 1))
    trace = model.ranks[int(times.sum(1).argmax())].trace
    parts = [own for part in parts for own in _by_kind_of_pass(part, trace.causes_by_kind if trace else {})]
    return sorted(parts, key=lambda part: -part.time_us)


def _by_kind_of_pass(part: PathPart, by_kind: dict[str, dict[str, float]]) -> list[PathPart]:
    """Prefill and decoding have different limits, so each has its own share of a cause."""
    times = {
        kind: sum(time for cause, time in own.items() if on_path(cause) == part.cause) for kind, own in by_kind.items()
    }
    shares = {kind: time / sum(times.values()) for kind, time in times.items() if time}
    return [
        replace(
            part,
            time_us=round(part.time_us * share, 3),
            unrecorded_us=part.unrecorded_us and round(part.unrecorded_us * share, 3),
            during=kind,
        )
        for kind, share in shares.items()
    ] or [part]


def _add_unrecorded_times(model: StepModel, parts: list[PathPart], recorded: Floats, unrecorded: Floats) -> None:
    fit = model.step_us / unrecorded.sum()
    for part in parts:
        own = [column for column, name in enumerate(COLUMNS) if on_path(name) == part.cause]
        part.unrecorded_us = round(float(part.time_us * fit * unrecorded[:, own].sum() / recorded[:, own].sum()), 3)


def _part(model: StepModel, cause: str, by_rank: Floats, where: str | None) -> PathPart:
    ranks = [model.ranks[at].number for at in np.flatnonzero(by_rank >= _MIN_SHARE_OF_RANK * by_rank.max())]
    return PathPart(cause, round(float(by_rank.sum()), 3), ranks, where)
