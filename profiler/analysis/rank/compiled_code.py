"""Name what torch.compile generates by the function that it was compiled from. Torch names it by a hash."""

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.store.compile_history import CompileHistory
from profiler.trace import classify


def name_compiled_graphs(activity: Activity) -> dict[int, str]:
    """By the index of each `## Call CompiledFxGraph` name, a label such as `model.py:12 in forward (compiled)`."""
    table, host = activity.table, activity.host
    calls = np.flatnonzero(activity.host_named(classify.is_compiled_graph_call))
    names, first = np.unique(host.name[calls], return_index=True)
    if not len(names):
        return {}
    is_region, sequence = activity.host_named(classify.compiled_region), table.sequence[host.rows]
    is_backward = activity.host_named(classify.is_backward)
    history = table.noted("compiled", CompileHistory)
    wheres = {function.frame: function.where for function in history.functions} if history else {}
    labels = {}
    for name, call, node in zip(names.tolist(), calls[first], host.nearest(calls[first], is_backward), strict=True):
        forward = np.flatnonzero((sequence == sequence[node]) & (sequence >= 0) & ~is_backward) if node >= 0 else [call]
        regions = [region for region in host.nearest(np.array(forward, np.int64), is_region) if region >= 0]
        found = classify.compiled_region(table.names[host.name[regions[-1]]]) if regions else None
        where = (wheres.get(int(found[1])) or f"compiled region {found[1]}") if found else "a compiled function"
        labels[name] = f"{where} (compiled {'backward' if node >= 0 else 'forward'})"
    return labels
