"""Lay a rank's events out in rows for drawing, and pick those worth drawing in a stretch of time.

A lane is a thread or a stream of the trace. It has a track for each layer in which it has events, and a track has a
row for each depth of nesting. The timeline also marks the lane that sets the rank's pace at each moment.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal, TypedDict, get_args

import numpy as np

from profiler.analysis.rank.causes import find_causes
from profiler.analysis.rank.host_time import HostTime
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.locator import NOWHERE, Locator, StackSamples, read_samples
from profiler.analysis.rank.nesting import CallTree
from profiler.analysis.rank.operators import shape_text
from profiler.analysis.rank.rank_trace import RankTrace
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Event
from profiler.analysis.viewing.exploration import Stretches, ToShow
from profiler.trace import classify
from profiler.trace.classify import Kind, NameTest
from profiler.trace.table import EventTable, Ints, Mask

Style = Literal[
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
]
STYLES: tuple[Style, ...] = get_args(Style)
"""How events are coloured. An event's style is stored as an index into this."""

_STYLE_OF_KIND: dict[Kind, Style] = {
    Kind.IGNORED: "operator",
    Kind.OPERATOR: "operator",
    Kind.ANNOTATION: "range",
    Kind.STEP: "step",
    Kind.RUNTIME: "launch",
    Kind.KERNEL: "kernel",
    Kind.COPY: "copy",
    Kind.PYTHON: "python",
    Kind.GC: "gc",
    Kind.DEVICE_NOTE: "range",
}
_STYLE_BY_NAME: dict[Style, NameTest] = {
    "backward": classify.is_backward,
    "optimizer": classify.is_optimizer,
    "data": classify.is_data_wait,
    "communication": classify.is_communication,
}
"""These override the style of an event's kind. Where several apply, the last one decides."""

_MAX_DEPTH = 40
"""A track has at most this many rows. Deeper events are drawn in its last row."""
_MAX_PATH_GAPS = 3000
"""Only this many of the longest gaps in the critical path are drawn on one track."""
_PATH_BRIDGE_NS = 20_000
"""A gap of up to this length between two kernels or autograd nodes belongs to their lane too."""
_EVENTS_PER_TABLE_LINK = 4
"""The rows of the report's tables get at most one in this many of the events that are drawn."""
_SHAPE_BITS = 32
"""A name's number is shifted by this many bits to make one key with the number of its shapes."""

# When there are too many events to draw, these are added to an event's duration to give its priority.
_LINK_TARGET_PRIORITY = 1 << 52
_QUERY_MATCH_PRIORITY = 1 << 50


class _Layer(Enum):
    STEPS = auto()
    OPERATORS = auto()
    GC = auto()
    STREAM = auto()
    PYTHON = auto()


_KINDS_OF_LAYER = {
    _Layer.STEPS: (Kind.STEP,),
    _Layer.OPERATORS: (Kind.OPERATOR, Kind.ANNOTATION, Kind.RUNTIME),
    _Layer.GC: (Kind.GC,),
    _Layer.STREAM: (Kind.KERNEL, Kind.COPY),
    _Layer.PYTHON: (Kind.PYTHON,),
}
"""The layers are drawn in this order, from the top."""
_LAYERS_WITH_PATH = (_Layer.STEPS, _Layer.OPERATORS, _Layer.STREAM)
"""A lane's part of the critical path is drawn on the last of these in which the lane has a track."""


class Track(TypedDict):
    """A labelled band of rows, as the viewer's script reads it."""

    label: str
    row: int
    """Its first row."""
    rows: int
    folded: bool
    """Whether it is folded when the viewer opens."""


@dataclass
class Timeline:
    """All that can be drawn of one rank. An event is an index into the arrays of `columns`."""

    tracks: list[Track]
    names: list[str]
    shapes: list[bytes]
    sources: list[str]
    columns: dict[str, Ints]
    """The events' start and duration in nanoseconds, and their row, name, shape, source and style.

    They are sorted by row, and then by start.
    """
    links: Ints
    """For each GPU event whose launch is known: itself, the launch, and the operator around that or else the launch."""
    collectives: Ints
    """The event of each of the rank's collectives."""
    path: dict[int, Intervals]
    """When each track sets the rank's pace, by the track's first row."""

    def window(self, start: int, end: int, limit: int, shown: ToShow, query: str = "") -> dict[str, Any]:
        """Return at most `limit` events between two times, and the events that they are linked to, for the viewer.

        The events that a link in the report can lead to come first, then those that match `query`, and then the
        longest.
        """
        columns = self.columns
        is_visible = (columns["start"] <= end) & (columns["start"] + columns["duration"] >= start)
        is_match = _contains(self.names, query)[columns["name"]] | _contains(self.sources, query)[columns["source"]]
        events = np.flatnonzero(is_visible)
        thinned_below_ns = 0
        if len(events) > limit:
            events, thinned_below_ns = self._thin_out(events, limit, shown, is_match)

        has_end_in_window = np.isin(self.links[:, :2], events).any(1)
        links = self.links[has_end_in_window]
        events = np.union1d(events, links)

        # Only the texts that these events use are sent, so they are numbered anew.
        picked = {key: values[events] for key, values in columns.items()}
        used_names, picked["name"] = np.unique(picked["name"], return_inverse=True)
        used_shapes, picked["shape"] = np.unique(picked["shape"], return_inverse=True)
        used_sources, picked["source"] = np.unique(picked["source"], return_inverse=True)
        # Differences compress far better than times do.
        picked["start"] = np.diff(picked["start"], prepend=0)
        calls = np.flatnonzero(np.isin(self.collectives, events))
        events_of_calls = np.searchsorted(events, self.collectives[calls])
        return {
            "tracks": self.tracks,
            "names": [self.names[index] for index in used_names],
            "shapes": [shape_text(self.shapes[index]) for index in used_shapes],
            "sources": [self.sources[index] for index in used_sources],
            "styles": STYLES,
            "matches": int((is_match & is_visible).sum()),
            "thinned_below_ns": thinned_below_ns,
            "links": np.searchsorted(events, links).tolist(),
            "collectives": np.stack([events_of_calls, calls], 1).tolist(),
            "path": self._path_within(start, end, shown.on_path),
            **{key: values.tolist() for key, values in picked.items()},
        }

    def _thin_out(self, events: Ints, limit: int, shown: ToShow, is_match: Mask) -> tuple[Ints, int]:
        """Return the `limit` events that matter most, and the duration of the longest one that is left out."""
        durations = self.columns["duration"]
        is_link_target = np.isin(events, self._link_targets(shown.events, limit // _EVENTS_PER_TABLE_LINK))
        priority = durations[events]
        priority = priority + np.where(is_match[events], _QUERY_MATCH_PRIORITY, 0)
        priority = priority + np.where(is_link_target, _LINK_TARGET_PRIORITY, 0)
        kept = np.sort(np.argpartition(-priority, limit - 1)[:limit])
        left_out = np.delete(events, kept)
        return events[kept], int(durations[left_out].max())

    def _link_targets(self, evidence: list[Event], max_table_rows: int) -> Ints:
        """Return the collectives, the findings' events, and the longest event of each row that a table can have."""
        starts_ns = np.rint([event.start_us * 1e3 for event in evidence])
        evidence_events = np.flatnonzero(np.isin(self.columns["start"], starts_ns))
        return np.concatenate([self.collectives, evidence_events, self._longest_of_each[:max_table_rows]])

    @cached_property
    def _longest_of_each(self) -> Ints:
        """The longest event of each name with its shapes, and of each source line. The longest of them come first."""
        columns = self.columns
        longest_first = np.argsort(-columns["duration"], kind="stable")
        name_and_shape = (columns["name"].astype(np.int64) << _SHAPE_BITS) + columns["shape"]
        _, first_of_name = np.unique(name_and_shape[longest_first], return_index=True)
        _, first_of_source = np.unique(columns["source"][longest_first], return_index=True)
        return longest_first[np.union1d(first_of_name, first_of_source)]

    def _path_within(self, start: int, end: int, on_path: Stretches) -> list[list[int]]:
        """Return the start, end and row of each piece of the critical path, in order.

        Only the stretches `on_path`, in which the path is on this rank at all, are drawn. The shortest gaps on a track
        are closed if there are many.
        """
        edges_ns = np.clip(np.array(on_path).reshape(-1, 2) * 1e3, start, end).astype(np.int64)
        on_this_rank = Intervals.covering(edges_ns[:, 0], edges_ns[:, 1])
        pieces = []
        for row, sets_pace in self.path.items():
            drawn = sets_pace & on_this_rank
            closed_gaps_ns = np.sort(drawn.start[1:] - drawn.end[:-1])[:-_MAX_PATH_GAPS]
            drawn = Intervals.covering(drawn.start, drawn.end, int(closed_gaps_ns.max(initial=0)))
            for piece_start, piece_end in zip(drawn.start.tolist(), drawn.end.tolist(), strict=True):
                if piece_end > piece_start:
                    pieces.append([piece_start, piece_end, row])
        return sorted(pieces)


def build_timeline(table: EventTable) -> Timeline:
    """Return the timeline of a rank's trace."""
    layout = _Layout(table)
    drawn = np.flatnonzero(layout.row_of_event >= 0)
    drawn = drawn[np.lexsort((table.start[drawn], layout.row_of_event[drawn]))]
    # This turns an index into the table into an index into the timeline's columns.
    position = np.full(len(table), -1)
    position[drawn] = np.arange(len(drawn))

    trace = RankTrace(table)
    sampled = read_samples(table)
    locator = Locator(trace, sampled)
    columns = {
        "start": table.start[drawn],
        "duration": table.duration[drawn],
        "row": layout.row_of_event[drawn],
        "name": table.name[drawn],
        "shape": table.dims[drawn],
        "source": _sources(trace, locator)[drawn],
        "style": _styles(table)[drawn],
    }
    lines = _sampled_lines(sampled, locator, layout.next_row)
    if len(lines["start"]):
        layout.tracks.append(Track(label="sampled Python lines", row=layout.next_row, rows=1, folded=False))
        # The names of the lines follow those of the table's events.
        lines["name"] += len(table.names)
        columns = {key: np.append(values, lines[key]) for key, values in columns.items()}

    line_names = [spot.where for spot in locator.spots]
    links = position[_launch_links(trace)]
    path = {}
    for lane, sets_pace in _path_by_lane(trace).items():
        if lane in layout.path_row_of_lane:
            path[layout.path_row_of_lane[lane]] = sets_pace
    return Timeline(
        tracks=layout.tracks,
        names=[*table.names, *line_names],
        shapes=table.texts,
        sources=["", *line_names],
        columns=columns,
        links=links,
        collectives=position[trace.collective_rows],
        path=path,
    )


class _Layout:
    """The tracks of a table's events, and the row in which each event is drawn."""

    def __init__(self, table: EventTable) -> None:
        self._table = table
        self._step_lanes = set(table.lane[table.of_kind(Kind.STEP)].tolist())
        self.tracks: list[Track] = []
        self.row_of_event = np.full(len(table), -1, np.int32)
        """It is -1 for an event that is not drawn."""
        self.path_row_of_lane: dict[int, int] = {}
        self.next_row = 0
        for layer in _KINDS_OF_LAYER:
            self._add_tracks(layer)

    def _add_tracks(self, layer: _Layer) -> None:
        """Add a track for each lane that has events in this layer. Lanes with step marks come first."""
        table = self._table
        tree = CallTree(table, table.of_kind(*_KINDS_OF_LAYER[layer]))
        depths = np.zeros(len(tree), np.int32)
        # Kernels of one stream follow one another. Rounding must not nest them.
        if layer is not _Layer.STREAM:
            depths = np.minimum(tree.depth(), _MAX_DEPTH - 1)

        lanes, first_nodes, node_counts = np.unique(table.lane[tree.rows], return_index=True, return_counts=True)
        for index in sorted(range(len(lanes)), key=lambda index: lanes[index] not in self._step_lanes):
            lane = int(lanes[index])
            nodes = slice(first_nodes[index], first_nodes[index] + node_counts[index])
            self.row_of_event[tree.rows[nodes]] = self.next_row + depths[nodes]
            row_count = int(depths[nodes].max()) + 1
            label = self._label(lane, layer)
            self.tracks.append(Track(label=label, row=self.next_row, rows=row_count, folded=layer is _Layer.PYTHON))
            if layer in _LAYERS_WITH_PATH:
                self.path_row_of_lane[lane] = self.next_row
            self.next_row += row_count

    def _label(self, lane: int, layer: _Layer) -> str:
        process, thread = self._table.lanes[lane]
        if layer is _Layer.STREAM:
            return f"device {process}, stream {thread}"
        if layer is _Layer.STEPS:
            return "steps"
        if layer is _Layer.GC:
            return "garbage collection"
        if lane in self._step_lanes:
            thread_name = "main thread"
        else:
            thread_name = self._table.lane_names.get((process, thread), f"thread {thread}")
        if layer is _Layer.PYTHON:
            return f"{thread_name}, Python"
        return thread_name


def _contains(texts: Iterable[str], query: str) -> Mask:
    """Return whether each text contains the query, in any case. An empty query matches nothing."""
    return np.array([bool(query) and query.lower() in text.lower() for text in texts], bool)


def _path_by_lane(trace: RankTrace) -> dict[int, Intervals]:
    """Return when each thread or stream sets the rank's pace. No two lanes do so at the same time."""
    table = trace.table
    windows = StepWindows(trace)
    causes = find_causes(trace, windows, HostTime(trace, windows), works_alone=True)
    unclaimed = Intervals.covering(windows.real_start, windows.real_end)
    # These events claim time for their lanes in this order, and each only within the time beside it.
    claims = (
        (trace.device_rows[trace.is_device_compute], causes.of("compute")),
        (trace.collective_rows, causes.of("communication")),
        (trace.device_rows[trace.is_device_copy], causes.of("copies")),
        (trace.host.rows[trace.host_named(classify.is_autograd_node)], unclaimed),
    )
    by_lane: dict[int, Intervals] = {}
    for events, claimable in claims:
        for lane in np.unique(table.lane[events]).tolist():
            busy = Intervals.of(table, events[table.lane[events] == lane], bridge=_PATH_BRIDGE_NS)
            claimed = busy & claimable & unclaimed
            by_lane[lane] = by_lane.get(lane, Intervals.none()) | claimed
            unclaimed = unclaimed - claimed

    # The rest belongs to the thread that marks the steps, or else to one of the program's threads, or else to any lane.
    step_lanes = table.lane[table.of_kind(Kind.STEP)]
    program_lanes = table.lane[trace.host.rows[trace.on_program_thread]]
    for lanes in (step_lanes, program_lanes, table.lane):
        if len(lanes):
            main_lane = int(lanes[0])
            by_lane[main_lane] = by_lane.get(main_lane, Intervals.none()) | unclaimed
            break
    return by_lane


def _launch_links(trace: RankTrace) -> Ints:
    """Return what `Timeline.links` holds, as indexes into the table."""
    has_launch = trace.launch >= 0
    launches = trace.launch[has_launch]
    operators = trace.launching_operator[has_launch]
    operators_or_launches = np.where(operators >= 0, operators, launches)
    host_rows = trace.host.rows
    return np.stack([trace.device_rows[has_launch], host_rows[launches], host_rows[operators_or_launches]], 1)


def _sources(trace: RankTrace, locator: Locator) -> Ints:
    """Return each event's index into `Timeline.sources`, which is 1 more than that of its line in the locator.

    The line is where the event's outermost operator was called, or for a GPU event where it was launched.
    """
    host = trace.host
    outermost = host.outermost(host.kind == Kind.OPERATOR)
    is_outermost = np.zeros(len(host), bool)
    is_outermost[outermost] = True
    # The extra entry is for the nodes that lie in no operator.
    source_of_node = np.zeros(len(host) + 1, np.int32)
    source_of_node[outermost] = locator.of_calls(outermost) + 1

    sources = np.zeros(len(trace.table), np.int32)
    sources[host.rows] = source_of_node[host.nearest(np.arange(len(host)), is_outermost)]
    sources[trace.device_rows] = locator.of_launches() + 1
    return sources


def _sampled_lines(sampled: StackSamples, locator: Locator, row: int) -> dict[str, Ints]:
    """Return an event for each run of samples on one line, so that Python that calls no operator can be seen too."""
    line_of_sample = locator.of_stacks(sampled.stack)
    # No sample has the value that is put in front, so the first sample always begins a run.
    first_samples = np.flatnonzero(np.diff(line_of_sample, prepend=NOWHERE - 1))
    last_samples = np.append(first_samples, len(line_of_sample))[1:] - 1
    lines = line_of_sample[first_samples]
    starts_ns = np.maximum(sampled.since[first_samples], 0)
    ends_ns = sampled.at[last_samples]
    columns = {
        "start": starts_ns,
        "duration": ends_ns - starts_ns,
        "name": lines,
        "source": lines + 1,
        "row": np.full(len(lines), row),
        "shape": np.full(len(lines), 0),
        "style": np.full(len(lines), STYLES.index("python")),
    }
    is_shown = (lines != NOWHERE) & (ends_ns > starts_ns)
    return {key: values[is_shown] for key, values in columns.items()}


def _styles(table: EventTable) -> Ints:
    """Return each event's index into `STYLES`."""
    style_of_kind = np.zeros(len(Kind), np.uint8)
    for kind, style in _STYLE_OF_KIND.items():
        style_of_kind[kind] = STYLES.index(style)
    styles = style_of_kind[table.kind]
    for style, name_test in _STYLE_BY_NAME.items():
        styles[table.named(name_test) & (table.kind != Kind.PYTHON)] = STYLES.index(style)
    return styles
