"""
Lay a rank's events out in rows for drawing, and pick those worth drawing in a stretch of time.

Which thread or stream of a rank sets its pace at each moment.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.causes import find_causes
from profiler.analysis.rank.host_time import HostTime
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.locator import NOWHERE, Locator, Sampled, read_samples
from profiler.analysis.rank.nesting import CallTree
from profiler.analysis.rank.operators import shape_text
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Event
from profiler.analysis.viewing.exploration import Stretches, ToShow
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Ints


def path_lanes(activity: Activity) -> dict[int, Intervals]:
    """The sets do not overlap. Only the part in which the path is on this rank at all is drawn."""
    table, devices, windows = activity.table, activity.device_rows, StepWindows(activity)
    causes = find_causes(activity, windows, HostTime(activity, windows), works_alone=True)
    left, lanes = Intervals.covering(windows.own_start, windows.own_end), dict[int, Intervals]()
    working = table.lane[activity.host.rows[activity.on_program_thread]]
    stepping = np.concatenate([table.lane[table.of_kind(Kind.STEP)], working, table.lane])
    autograd = activity.host.rows[activity.host_named(classify.is_autograd_node)]
    for rows, time in (
        (devices[activity.is_device_compute], causes.of("compute")),
        (activity.collective_rows, causes.of("communication")),
        (devices[activity.is_device_copy], causes.of("copies")),
        (autograd, left),
    ):
        for lane in np.unique(table.lane[rows]).tolist():
            # The gaps between two kernels or nodes are theirs too.
            taken = Intervals.of(table, rows[table.lane[rows] == lane], bridge=20_000) & time & left
            lanes[lane], left = lanes.get(lane, Intervals.none()) | taken, left - taken
    for lane in stepping[:1].tolist():
        lanes[lane] = lanes.get(lane, Intervals.none()) | left
    return lanes


STYLES = (
    "operator",
    "range",
    "step",
    "launch",
    "kernel",
    "copy",
    "python",
    "gc",
    "communication",
    "data",
    "backward",
    "optimizer",
)
_STYLE_OF_KIND = np.array([0, 0, 1, 2, 3, 4, 5, 6, 7, 1], np.uint8)
_PYTHON_STYLE = STYLES.index("python")
_MAX_DEPTH = 40
_PATH_PIECES = 3000
_WANTED, _MATCHING = 1 << 52, 1 << 50
# The rows of tables get at most one in this many of the events.
_LINKED_PART = 4


@dataclass
class Timeline:
    tracks: list[dict[str, Any]]
    names: list[str]
    shapes: list[bytes]
    sources: list[str]
    columns: dict[str, Ints]
    """start and duration in nanoseconds, and row, name, shape, source and style. Sorted by row, then by start."""
    links: Ints
    """For each linked device event: itself, its launch, and the operator around that or else the launch again."""
    collectives: Ints
    """The event of each of the rank's collectives."""
    path: dict[int, Intervals]
    """By the first row of a track."""

    def window(self, start: int, end: int, limit: int, shown: ToShow, query: str = "") -> dict[str, Any]:
        """At most `limit` events that touch the stretch, and those that they are linked to.

        Those that a link can lead to come first, then those that match `query`, and then the longest.
        """
        columns = self.columns
        touches = (columns["start"] <= end) & (columns["start"] + columns["duration"] >= start)
        rows, shortest = np.flatnonzero(touches), 0
        is_match = _matching(self.names, query)[columns["name"]] | _matching(self.sources, query)[columns["source"]]
        if len(rows) > limit:
            is_wanted = np.isin(rows, self._linked_to(shown.events, limit // _LINKED_PART))
            weight = columns["duration"][rows] + is_match[rows] * _MATCHING + is_wanted * _WANTED
            chosen = np.sort(np.argpartition(-weight, limit - 1)[:limit])
            shortest = int(columns["duration"][np.delete(rows, chosen)].max())
            rows = rows[chosen]
        links = self.links[np.isin(self.links[:, :2], rows).any(1)]
        rows = np.union1d(rows, links)
        picked = {key: values[rows] for key, values in columns.items()}
        used = {}
        for key in ("name", "shape", "source"):
            used[key], picked[key] = np.unique(picked[key], return_inverse=True)
        # Differences compress far better than times do.
        picked["start"] = np.diff(picked["start"], prepend=0)
        calls = np.flatnonzero(np.isin(self.collectives, rows))
        return {
            "tracks": self.tracks,
            "names": [self.names[at] for at in used["name"]],
            "shapes": [shape_text(self.shapes[at]) for at in used["shape"]],
            "sources": [self.sources[at] for at in used["source"]],
            "styles": STYLES,
            "matches": int((is_match & touches).sum()),
            "thinned_below_ns": shortest,
            "links": np.searchsorted(rows, links).tolist(),
            "collectives": np.stack([np.searchsorted(rows, self.collectives[calls]), calls], 1).tolist(),
            "path": self._path_within(start, end, shown.on_path),
            **{key: values.tolist() for key, values in picked.items()},
        }

    def _linked_to(self, events: list[Event], most: int) -> Ints:
        """Collectives, the findings' events, and the longest of each row that a table can have."""
        starts = np.rint([event.start_us * 1e3 for event in events])
        evidence = np.flatnonzero(np.isin(self.columns["start"], starts))
        return np.concatenate([self.collectives, evidence, self._longest_of_each[:most]])

    @cached_property
    def _longest_of_each(self) -> Ints:
        """Of each name with its shapes, and of each source line. The longest come first."""
        columns = self.columns
        order = np.argsort(-columns["duration"], kind="stable")
        keys = ((columns["name"].astype(np.int64) << 32) + columns["shape"], columns["source"])
        return order[np.union1d(*(np.unique(key[order], return_index=True)[1] for key in keys))]

    def _path_within(self, start: int, end: int, on_path: Stretches) -> list[list[int]]:
        """Start, end and row of each piece, in order. The shortest gaps on a track are closed if there are many."""
        edges = np.clip(np.array(on_path).reshape(-1, 2) * 1e3, start, end).astype(np.int64)
        here, pieces = Intervals.covering(edges[:, 0], edges[:, 1]), []
        for row, time in self.path.items():
            own = time & here
            gaps = np.sort(own.start[1:] - own.end[:-1])[:-_PATH_PIECES]
            own = Intervals.covering(own.start, own.end, int(gaps.max(initial=0)))
            pieces += [[*piece, row] for piece in zip(own.start.tolist(), own.end.tolist(), strict=True)]
        return sorted(piece for piece in pieces if piece[1] > piece[0])


def _matching(texts: list[str], query: str) -> Any:
    return np.array([bool(query) and query.lower() in text.lower() for text in texts], bool)


def lay_out(table: EventTable) -> Timeline:
    layers = [
        ("steps", (Kind.STEP,)),
        ("", (Kind.OPERATOR, Kind.ANNOTATION, Kind.RUNTIME)),
        ("garbage collection", (Kind.GC,)),
        ("stream", (Kind.KERNEL, Kind.COPY)),
        ("Python", (Kind.PYTHON,)),
    ]
    step_lanes = set(table.lane[table.of_kind(Kind.STEP)].tolist())
    tracks: list[dict[str, Any]] = []
    row = np.full(len(table), -1, np.int32)
    next_row, first_rows = 0, dict[int, int]()
    for label, kinds in layers:
        tree = CallTree(table, table.of_kind(*kinds))
        # Kernels of one stream follow one another. Rounding must not nest them.
        depth = np.zeros(len(tree), np.int32) if label == "stream" else np.minimum(tree.depth(), _MAX_DEPTH - 1)
        lanes, first, count = np.unique(table.lane[tree.rows], return_index=True, return_counts=True)
        for at in sorted(range(len(lanes)), key=lambda at: lanes[at] not in step_lanes):
            nodes = slice(first[at], first[at] + count[at])
            row[tree.rows[nodes]] = next_row + depth[nodes]
            rows = int(depth[nodes].max()) + 1
            tracks.append(
                {
                    "label": _label(table, int(lanes[at]), label, step_lanes),
                    "row": next_row,
                    "rows": rows,
                    "folded": label == "Python",
                }
            )
            if label in ("steps", "", "stream"):
                first_rows[int(lanes[at])] = next_row
            next_row += rows
    order = np.flatnonzero(row >= 0)
    order = order[np.lexsort((table.start[order], row[order]))]
    activity, position = Activity(table), np.full(len(table), -1)
    position[order] = np.arange(len(order))
    sampled = read_samples(table)
    locator = Locator(activity, sampled)
    columns = {
        "start": table.start,
        "duration": table.duration,
        "row": row,
        "name": table.name,
        "shape": table.dims,
        "source": _sources(activity, locator),
        "style": _styles(table),
    }
    columns = {key: values[order] for key, values in columns.items()}
    lines = _sampled_lines(sampled, locator, next_row)
    if len(lines["start"]):
        tracks.append({"label": "sampled Python lines", "row": next_row, "rows": 1, "folded": False})
        lines["name"] += len(table.names)
        columns = {key: np.append(values, lines[key]) for key, values in columns.items()}
    places = [spot.where for spot in locator.spots]
    return Timeline(
        tracks=tracks,
        names=[*table.names, *places],
        shapes=table.texts,
        sources=["", *places],
        columns=columns,
        links=position[_links(activity)],
        collectives=position[activity.collective_rows],
        path={first_rows[lane]: time for lane, time in path_lanes(activity).items() if lane in first_rows},
    )


def _links(activity: Activity) -> Ints:
    is_linked, rows = activity.launch >= 0, activity.host.rows
    launch, operator = activity.launch[is_linked], activity.launching_operator[is_linked]
    return np.stack([activity.device_rows[is_linked], rows[launch], rows[np.where(operator >= 0, operator, launch)]], 1)


def _sources(activity: Activity, locator: Locator) -> Ints:
    """For each event, 1 more than its spot: where its outermost operator was called, or where it was launched."""
    host = activity.host
    top, source = host.outermost(host.kind == Kind.OPERATOR), np.zeros(len(activity.table), np.int32)
    is_top, of_node = np.zeros(len(host), bool), np.zeros(len(host) + 1, np.int32)
    is_top[top], of_node[top] = True, locator.of_calls(top) + 1
    source[host.rows] = of_node[host.nearest(np.arange(len(host)), is_top)]
    source[activity.device_rows] = locator.of_launches() + 1
    return source


def _sampled_lines(sampled: Sampled, locator: Locator, row: int) -> dict[str, Ints]:
    """One event for each run of samples on one line, so that Python that calls no operator can be seen too."""
    spots = locator.of_stacks(sampled.stack)
    first = np.flatnonzero(np.diff(spots, prepend=NOWHERE - 1))
    last = np.append(first, len(spots))[1:] - 1
    start, end = np.maximum(sampled.since[first], 0), sampled.at[last]
    is_shown = (spots[first] != NOWHERE) & (end > start)
    columns = {
        "start": start,
        "duration": end - start,
        "name": spots[first],
        "source": spots[first] + 1,
        **{key: np.full(len(first), same) for key, same in (("row", row), ("shape", 0), ("style", _PYTHON_STYLE))},
    }
    return {key: values[is_shown] for key, values in columns.items()}


def _label(table: EventTable, lane: int, layer: str, step_lanes: set[int]) -> str:
    process, thread = table.lanes[lane]
    if layer == "stream":
        return f"device {process}, stream {thread}"
    if layer in ("steps", "garbage collection"):
        return layer
    name = "main thread" if lane in step_lanes else table.lane_names.get((process, thread), f"thread {thread}")
    return f"{name}, {layer}" if layer else name


def _styles(table: EventTable) -> Ints:
    style = _STYLE_OF_KIND[table.kind]
    tests: dict[str, Callable[[str], object]] = {
        "backward": classify.is_backward,
        "optimizer": classify.is_optimizer,
        "data": classify.is_data_wait,
        "communication": classify.is_communication,
    }
    for name, test in tests.items():
        style[table.named(test) & (table.kind != Kind.PYTHON)] = STYLES.index(name)
    return style
