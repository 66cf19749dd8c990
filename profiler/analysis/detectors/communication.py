"""Transfer that nothing hides, and a link that is slower than its peers."""

from collections import Counter, defaultdict
from dataclasses import replace
from statistics import median

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.detectors.fixes import KEPT, Candidate, Outcome
from profiler.analysis.model.graph import Scenario
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.problems import Communication, SlowLink
from profiler.analysis.rank_summary import Collective, RankSummary
from profiler.trace import classify


def find_communication(model: StepModel) -> Candidate | None:
    graph, job = model.graph, model.job
    if not any(rank.trace and rank.trace.collectives for rank in model.ranks):
        return None
    # Where the host does the transfer, a shortage of cores shows as slow communication.
    least_share = thresholds.MIN_COMMON_SHARE + (0 if model.on_device else model.starved_share / 2)
    exposed = model.gain(job.with_communication(0))
    if exposed < model.least_us(least_share):
        return None
    transfer = np.minimum(graph.waited, job.latency + np.append(job.transfer, 0)[graph.link])
    own = np.bincount(graph.rank, transfer) / graph.steps + model.mean("communication")
    worst = model.ranks[int(own.argmax())]
    place = next(iter(worst.places_of("communication")), None)
    if slow := _slow_link(model):
        slow.problem.place = place
        return slow
    calls = _costliest_kind(worst.trace.collectives if worst.trace else [])
    calls_per_step = len(calls) / max(len(worst.trace.steps) if worst.trace else 0, 1)
    kind = classify.collective_kind(calls[0].name) if calls else ""
    fix = _choose_fix(kind, calls, calls_per_step, worst.trace)
    # A wait for a rank that cannot be seen would stay.
    kept = (1.0, *KEPT[fix][1:]) if model.may_be_waiting else KEPT[fix]
    problem = Communication(
        id="communication",
        ranks=model.affected(own),
        share=model.share(max(own.max(), exposed)),
        time_us=max(float(own.max()), exposed),
        place=place,
        fix=fix,
        worst=worst,
        kind=kind,
        costliest=max(calls, key=_exposed_transfer, default=None),
        calls_per_step=calls_per_step,
        may_be_waiting=model.may_be_waiting,
    )
    return Candidate(problem, lambda scenario, outcome: scenario.with_communication(kept[outcome]), thresholds.MIN_GAIN)


def _exposed_transfer(call: Collective) -> int:
    return round(min(call.held_up_us, call.duration_us - (call.wait_us or 0)))


def _costliest_kind(calls: list[Collective]) -> list[Collective]:
    costs = Counter[str]()
    for call in calls:
        costs[classify.collective_kind(call.name)] += _exposed_transfer(call)
    kind = max(costs, key=costs.__getitem__, default="")
    return [call for call in calls if classify.collective_kind(call.name) == kind]


def _choose_fix(kind: str, calls: list[Collective], calls_per_step: float, rank: RankSummary | None) -> str:
    if kind == "all_reduce":
        is_small = median(call.bytes or 0 for call in calls) < thresholds.SMALL_COLLECTIVE_BYTES
        if is_small and calls_per_step >= thresholds.MANY_COLLECTIVES:
            return "bucket_collectives"
        if rank and any(classify.is_data_parallel(operator.name) for operator in rank.operators):
            return "accumulate_gradients"
    return "remove_barriers" if kind == "barrier" else "overlap_communication"


def _slow_link(model: StepModel) -> Candidate | None:
    """A set of ranks whose transfers take much longer than those of the same kind and size between other ranks."""
    alike: defaultdict[tuple[str, int, int], dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, link in enumerate(model.graph.links):
        if link.bytes and link.kind != "send":
            alike[link.kind, link.bytes, len(link.ranks)][tuple(link.ranks.tolist())].append(number)
    left, slow, differences = np.ones(len(model.graph.links)), set[int](), []
    for (kind, moved, _), by_group in alike.items():
        times = {group: float(np.median(model.job.transfer[numbers])) for group, numbers in by_group.items()}
        usual = sorted(times.values())[(len(times) - 1) // 2]
        for group, time in times.items():
            if time > thresholds.SLOW_LINK_RATIO * usual > 0:
                left[by_group[group]] = usual / time
                slow.update(group)
                differences.append((time - usual, kind, moved, usual))
    lost = model.gain(replace(model.job, transfer=model.job.transfer * left)) if slow else 0
    if lost < model.least_us(thresholds.MIN_COMMON_SHARE + model.starved_share):
        return None

    def change(scenario: Scenario, outcome: Outcome) -> Scenario:
        return replace(scenario, transfer=scenario.transfer * (left + (1 - left) * KEPT["check_link"][outcome]))

    extra, kind, moved, usual = max(differences)
    problem = SlowLink(
        id="communication",
        ranks=[model.ranks[at].number for at in sorted(slow)],
        share=model.share(lost),
        time_us=lost,
        fix="check_link",
        kind=kind,
        bytes=moved,
        own_us=usual + extra,
        usual_us=usual,
    )
    return Candidate(problem, change, thresholds.MIN_GAIN)
