"""What torch.compile's own records add: why it compiled again, and where its graphs break."""

from profiler.analysis import thresholds
from profiler.analysis.problems import EagerFallBack, GraphBreaks, Problem
from profiler.analysis.rank_summary import Place
from profiler.records.compile_history import CompileHistory

_FIX_FOR_CHANGE = {"shape": "dynamic_shapes", "value": "pass_as_tensor", "other": "keep_guard_true"}


def fix_for_recompiles(history: CompileHistory | None) -> str:
    """Another tool's trace has no history, and shapes are what changes most often."""
    if history is None:
        return "dynamic_shapes"
    function = history.most_recompiled
    return "warm_up" if function is None else _FIX_FOR_CHANGE[function.change] if function.guard else "dynamic_shapes"


def find_unmeasured(histories: dict[int, CompileHistory], reported: list[Problem]) -> list[Problem]:
    """These are worth knowing even where the steps that were seen do not show what they cost."""
    found: list[Problem] = []
    ids = {problem.id for problem in reported}
    given_up = {rank: one for rank, own in histories.items() if (one := own.most_recompiled) and one.has_hit_limit}
    if given_up and "recompile" not in ids:
        rank, function = next(iter(given_up.items()))
        fix, place = fix_for_recompiles(histories[rank]), Place.of_line(function.where)
        found.append(
            EagerFallBack(id="recompile", ranks=list(given_up), share=0, place=place, fix=fix, function=function)
        )
    broken = {rank: own.breaks for rank, own in histories.items() if own.breaks}
    if broken and "graph_break" not in ids:
        breaks = next(iter(broken.values()))[: thresholds.MAX_PLACES]
        place = Place.of_line(breaks[0].where)
        found.append(
            GraphBreaks(
                id="graph_break", ranks=list(broken), share=0, place=place, fix="remove_graph_breaks", breaks=breaks
            )
        )
    return found
