"""Lay a rank's events out in rows for drawing, and pick those worth drawing in a stretch of time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from profiler.analysis.rank.nesting import CallTree
from profiler.analysis.rank.operators import shape_text
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Ints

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
_MAX_DEPTH = 40


@dataclass
class Timeline:
    tracks: list[dict[str, Any]]
    names: list[str]
    shapes: list[bytes]
    columns: dict[str, Ints]
    """start and duration in nanoseconds, and row, name, shape and style. Sorted by row, then by start."""

    def window(self, start: int, end: int, limit: int, query: str = "") -> dict[str, Any]:
        """At most `limit` events that touch the stretch: those that match `query` first, then the longest."""
        columns = self.columns
        rows = np.flatnonzero((columns["start"] <= end) & (columns["start"] + columns["duration"] >= start))
        total, shortest = len(rows), 0
        is_match = np.array([bool(query) and query.lower() in name.lower() for name in self.names], bool)[
            columns["name"][rows]
        ]
        if total > limit:
            weight = columns["duration"][rows] + (is_match.astype(np.int64) << 50)
            chosen = np.sort(np.argpartition(-weight, limit - 1)[:limit])
            shortest = int(columns["duration"][np.delete(rows, chosen)].max())
            rows = rows[chosen]
        picked = {key: values[rows] for key, values in columns.items()}
        names, picked["name"] = np.unique(picked["name"], return_inverse=True)
        shapes, picked["shape"] = np.unique(picked["shape"], return_inverse=True)
        # Differences compress far better than times do.
        picked["start"] = np.diff(picked["start"], prepend=0)
        return {
            "tracks": self.tracks,
            "names": [self.names[at] for at in names],
            "shapes": [shape_text(self.shapes[at]) for at in shapes],
            "styles": STYLES,
            "total": total,
            "matches": int(is_match.sum()),
            "thinned_below_ns": shortest,
            **{key: values.tolist() for key, values in picked.items()},
        }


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
    next_row = 0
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
            next_row += rows
    order = np.flatnonzero(row >= 0)
    order = order[np.lexsort((table.start[order], row[order]))]
    columns = {
        "start": table.start,
        "duration": table.duration,
        "row": row,
        "name": table.name,
        "shape": table.dims,
        "style": _styles(table),
    }
    return Timeline(tracks, table.names, table.texts, {key: values[order] for key, values in columns.items()})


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
