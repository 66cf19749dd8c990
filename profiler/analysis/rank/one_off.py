"""Tell one-off work from work that every step does: it is far slower than later calls of the same operator."""

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.thresholds import LONG_STRETCH_NS, ONE_OFF_RATIO
from profiler.trace import classify
from profiler.trace.table import Ints, Mask


def is_one_off(activity: Activity, windows: StepWindows, nodes: Ints, lengths: Ints) -> Mask:
    """For each stretch of these lengths that these host operators spend on work of their own."""
    table, host = activity.table, activity.host
    own = np.bincount(nodes, lengths, len(host))
    found = np.zeros(len(host), bool)
    has_steps = windows.complete.sum() > 1
    in_first_step = table.start[host.rows] < windows.end[0]
    slow = np.flatnonzero((own >= LONG_STRETCH_NS) & in_first_step)
    # Such an operator computes nothing on the host, so its inputs' sizes cannot be why it is slow.
    only_launches = activity.device_time > 0 if activity.has_device else np.zeros(len(host), bool)
    dims = table.dims[host.rows]
    for name in np.unique(host.name[slow]).tolist():
        calls = np.flatnonzero(host.name == name)
        calls = calls[np.argsort(table.start[host.rows[calls]], kind="stable")]
        for node in slow[host.name[slow] == name].tolist():
            later = calls[int(np.flatnonzero(calls == node)[0]) + 1 :]
            if has_steps:
                later = later[~in_first_step[later]]
            if not only_launches[node]:
                later = later[(dims[later] == dims[node]) & bool(dims[node] or has_steps)]
            if len(later):
                # Within one step, other shapes' first calls may be slow too.
                usual = np.median(own[later]) if only_launches[node] and not has_steps else own[later].max()
                found[node] = own[node] >= ONE_OFF_RATIO * max(usual, 1)
            else:
                found[node] = only_launches[node] and not classify.is_collective_call(table.names[name])
    return found[nodes]
