"""Which thread or stream of a rank sets its pace at each moment."""

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.causes import find_causes
from profiler.analysis.rank.host_time import HostTime
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.steps import StepWindows
from profiler.trace import classify
from profiler.trace.classify import Kind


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
