"""Find the steps of a trace that has no usable step marks."""

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.thresholds import LEAST_REPETITIONS
from profiler.trace import classify
from profiler.trace.table import Ints


def find_iterations(activity: Activity) -> tuple[str, Ints] | None:
    """How they were found, and the edges between them. What follows the last edge is no whole step."""
    table = activity.table
    top = activity.top_operators[activity.on_program_thread[activity.top_operators]]
    rows = activity.host.rows[top]
    rows = rows[np.argsort(table.start[rows], kind="stable")]
    layers = rows[table.named(classify.is_layer)[rows]]
    if not len(layers):
        return None
    if len(ends := _optimizer_ends(activity, table.start[layers])) > 1:
        return "optimizer", np.append(table.start[activity.host.rows].min(), ends)
    # Autograd's thread may run backward beside the next forward, so one thread's order is used.
    layers = layers[table.lane[layers] == table.lane[layers[0]]]
    period = _period(table.name[layers].astype(np.int64) * len(table.texts) + table.dims[layers])
    return ("repetition", table.start[layers[::period]]) if period else None


def _optimizer_ends(activity: Activity, layer_starts: Ints) -> Ints:
    """Where optimizers take turns, as in a GAN, the last of a round ends the iteration."""
    table = activity.table
    rows = activity.host.rows[activity.host.outermost(activity.host_named(classify.optimizer_step))]
    ends = np.sort(table.end(rows))
    # One that steps once for each parameter group has no layer in between.
    ends = ends[np.append(np.diff(np.searchsorted(layer_starts, ends)) > 0, True)[: len(ends)]]
    work = np.diff(np.searchsorted(layer_starts, ends))
    turns = _period(work) or 1
    return ends[turns - 1 :: turns]


def _period(keys: Ints) -> int | None:
    """The shortest stretch that the whole sequence repeats. A model's equal layers are none, for its first and last."""
    for period in np.flatnonzero(keys[: len(keys) // LEAST_REPETITIONS + 1] == keys[:1])[1:].tolist():
        # The end is tried first, since that is where most candidates fail.
        if keys[-1] == keys[(len(keys) - 1) % period] and np.array_equal(keys[period:], keys[:-period]):
            return int(period)
    return None
