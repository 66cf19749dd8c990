"""A server's prefill and decode steps differ too much for one mean, so each kind is told by itself."""

import numpy as np

from profiler.analysis.across_ranks.graph import COLUMNS, Graph
from profiler.analysis.wording import counted, duration

_SHOWN_SHARE = 0.1


def by_kind_of_step(graph: Graph, rank: int) -> list[str]:
    kind_of = {step.step: step.kind for step in graph.ranks[rank].steps}
    kinds = [kind_of.get(number) for number in graph.step_numbers(rank)]
    lines = []
    for kind in ("prefill", "decode", "mixed"):
        steps = [at for at, own in enumerate(kinds) if own == kind]
        if steps:
            points = (graph.rank == rank) & np.isin(graph.step, steps)
            times = dict(zip(COLUMNS, graph.work[points].sum(0).tolist(), strict=True))
            times["communication"] += float(graph.waited[points].sum())
            total = sum(times.values()) or 1
            causes = sorted(((time / total, cause) for cause, time in times.items()), reverse=True)
            shares = ", ".join(f"{cause} {share:.0%}" for share, cause in causes if share >= _SHOWN_SHARE)
            lines.append(
                f"{kind.capitalize()}: {counted(len(steps), 'step')} of {duration(total / len(steps))} ({shares})."
            )
    return lines
