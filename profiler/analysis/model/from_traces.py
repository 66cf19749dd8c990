"""The model of a capture, from its ranks' summaries."""

from profiler.analysis import thresholds
from profiler.analysis.model.graph import Graph
from profiler.analysis.model.links import links_of
from profiler.analysis.model.matching import Matching, match_ranks
from profiler.analysis.model.older_summaries import add_savings, skeleton_from_totals
from profiler.analysis.model.overhead import without_recording
from profiler.analysis.model.replay import Replay
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.model.unnamed_groups import has_unnamed_groups
from profiler.analysis.model.waits import with_waits
from profiler.analysis.rank_facts import facts_of_trace
from profiler.analysis.rank_summary import RankSummary


def model_of_capture(ranks: list[RankSummary]) -> tuple[StepModel, Matching]:
    """Each of its ranks has a copy of the summary that also says how long it waited for the others."""
    for rank in ranks:
        add_savings(rank)
    matching = match_ranks(ranks)
    graph = Graph([rank.skeleton or skeleton_from_totals(rank) for rank in ranks], links_of(matching), matching.shifts)
    replay = Replay(graph)
    is_timed = any(rank.unrecorded_step_us for rank in ranks) and graph.step_us > 0
    unrecorded = without_recording(graph, replay, ranks) if is_timed else None
    model = StepModel(
        ranks=[facts_of_trace(rank) for rank in with_waits(ranks, matching, graph.component.tolist())],
        graph=graph,
        replay=replay,
        job=unrecorded or replay.recorded,
        is_whole=len(ranks) >= max(rank.world_size or 1 for rank in ranks),
        is_unrecorded=unrecorded is not None,
        has_doubtful_links=bool(matching.contradicted) and any(map(has_unnamed_groups, ranks)),
        core_speed_noise=_core_speed_noise(ranks, graph),
    )
    return model, matching


def _core_speed_noise(ranks: list[RankSummary], graph: Graph) -> float:
    work = {(rank.step_flops, sum(one.count for one in rank.operators if one.flops)) for rank in ranks}
    is_same_work = len(work) == 1 and bool(ranks[0].step_flops)
    is_short = graph.step_us * graph.steps.max() < thresholds.CORE_SPEED_LASTS_US
    return thresholds.CORE_SPEED_NOISE if is_same_work and is_short and ranks[0].device is None else 0.0
