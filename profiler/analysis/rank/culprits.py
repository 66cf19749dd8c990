"""Which name has most of a cause's time, and which of its events shows that best."""

import numpy as np

from profiler.analysis.rank_summary import Event
from profiler.trace.table import EventTable, Ints


def costliest_event(table: EventTable, rows: Ints, times: Ints) -> Event:
    """`times` is what each of the rows stands for. Of the name that has most of it, the row that has most."""
    name = np.bincount(table.name[rows], times + 1).argmax()
    row = rows[np.where(table.name[rows] == name, times, -1).argmax()]
    return Event(table.names[name], float(table.start[row] / 1e3))


def typical_event(table: EventTable, rows: Ints) -> Event:
    """Of many calls that are each small, the one in the middle."""
    row = rows[len(rows) // 2]
    return Event(table.names[table.name[row]], float(table.start[row] / 1e3))
