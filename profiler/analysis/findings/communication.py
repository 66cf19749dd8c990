"""Communication that no computation hides, and a link that is slower than its peers."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.findings.fixes import SAVES_MOST, SAVES_NEARLY_ALL, Fix, Kept, define_fix
from profiler.analysis.findings.gains import Candidate, Outcome
from profiler.analysis.findings.problem import Description, Problem
from profiler.analysis.findings.wording import Wording, at_place
from profiler.analysis.model.graph import Scenario
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.rank_summary import Collective, Place, RankSummary
from profiler.common.units import counted, duration, ranks_label, size
from profiler.trace import classify

_SLOW_LINK_RATIO = 2.0
"""Transfers of one size differ by less between healthy groups."""
_SMALL_COLLECTIVE_BYTES = 1_000_000
"""A smaller collective spends its time on the link's latency."""
_MANY_COLLECTIVES = 50
"""From this many small ones in a step, they are worth joining."""

OVERLAP_COMMUNICATION = define_fix(
    "overlap_communication",
    "Start it earlier, with async_op=True, and wait for it only where its result is needed.",
    Kept(0.8, 0.4, 0.0),
)
PREFETCH_PARAMETERS = replace(
    OVERLAP_COMMUNICATION,
    advice="Prefetch the next layer's parameters, as FSDP's set_modules_to_forward_prefetch() does.",
)
OVERLAP_PIPELINE = replace(
    OVERLAP_COMMUNICATION,
    advice="Use a pipeline schedule that overlaps sending with computing.",
)
BUCKET_COLLECTIVES = define_fix(
    "bucket_collectives",
    "Join the tensors into a few large buckets with torch.cat, and reduce each bucket once.",
    SAVES_MOST,
)
ACCUMULATE_GRADIENTS = define_fix(
    "accumulate_gradients",
    "Accumulate gradients over 4 batches, with the first 3 under `with model.no_sync():`.",
    Kept(0.4, 0.25, 0.15),
)
REMOVE_BARRIERS = define_fix("remove_barriers", "Remove dist.barrier() from the step.", SAVES_NEARLY_ALL)
CHECK_LINK = define_fix(
    "check_link",
    "Test these ranks' network with nccl-tests, and replace the faulty cable, card or host.",
    SAVES_NEARLY_ALL,
)


@dataclass(kw_only=True)
class Communication(Problem):
    costliest: Collective | None
    calls_per_step: float
    """Of the kind of collective that costs most."""
    may_be_waiting: bool

    def describe(self, wording: Wording) -> Description:
        what = wording.on_ranks(self.ranks, "no computation overlaps communication")
        message = f"{what}{at_place(self.place)}. {self.takes(wording)}"
        if self.may_be_waiting:
            message += " How much of it is waiting for a slower rank cannot be told."
        call = self.costliest
        if call is None:
            return Description(message, [])
        calls = counted(round(self.calls_per_step, 1), f"{call.name} call")
        evidence = [f"It makes {wording.per_step(calls)}."]
        if call.bytes and call.bus_bytes_per_second and not self.may_be_waiting:
            evidence.append(
                f"The costliest moves {size(call.bytes)}, at a bus bandwidth of {size(call.bus_bytes_per_second)}/s. "
                "If a large one is far below the link's rate, check the network's settings first."
            )
        elif call.bytes:
            evidence.append(f"The costliest moves {size(call.bytes)}.")
        return Description(message, evidence)

    def advice(self, wording: Wording) -> str:
        if self.may_be_waiting:
            return f"Capture all ranks, to tell transfer from waiting. If it is transfer: {self.fix.advice}"
        return self.fix.advice


class _SlowTransfer(NamedTuple):
    extra_us: float
    kind: str
    bytes: int
    usual_us: float


@dataclass(kw_only=True)
class SlowLink(Problem):
    slowest: _SlowTransfer

    def describe(self, wording: Wording) -> Description:
        transfer = self.slowest
        message = f"The link between {ranks_label(self.ranks).lower()} is slower than its peers. {self.takes(wording)}"
        evidence = (
            f"Their {transfer.kind} of {size(transfer.bytes)} takes {duration(transfer.usual_us + transfer.extra_us)}, "
            f"against {duration(transfer.usual_us)} in other groups."
        )
        return Description(message, [evidence])


def find_communication(model: StepModel) -> Iterator[Candidate]:
    if not any(rank.trace and rank.trace.collectives for rank in model.ranks):
        return
    min_share = thresholds.MIN_COMMON_SHARE
    if not model.on_device:
        # Where the CPU does the transfer, a shortage of cores shows as slow communication.
        min_share += thresholds.STARVED_SHARE_AS_NOISE * model.starved_share
    exposed_us = model.gain(model.job.with_communication(0))
    if exposed_us < model.least_us(min_share):
        return

    graph = model.graph
    transfer_us = np.minimum(graph.waited, model.job.latency + np.append(model.job.transfer, 0)[graph.link])
    by_rank_us = np.bincount(graph.rank, transfer_us) / graph.steps + model.mean("communication")
    worst = model.ranks[int(by_rank_us.argmax())]
    place = next(iter(worst.places_of("communication")), None)
    if slow_link := _find_slow_link(model, place):
        yield slow_link
        return

    calls = _calls_of_costliest_kind(worst.trace.collectives if worst.trace else [])
    step_count = len(worst.trace.steps) if worst.trace else 0
    calls_per_step = len(calls) / max(step_count, 1)
    fix = _choose_fix(calls, calls_per_step, worst.trace)
    time_us = max(float(by_rank_us.max()), exposed_us)
    problem = Communication(
        id="communication",
        ranks=model.affected(by_rank_us),
        share=model.share(time_us),
        fix=fix,
        time_us=time_us,
        place=place,
        costliest=max(calls, key=_exposed_transfer_us, default=None),
        calls_per_step=calls_per_step,
        may_be_waiting=model.may_be_waiting,
    )
    # At worst all of it is a wait for a rank that cannot be seen, which the fix would leave.
    kept = fix.kept._replace(worst=1.0) if model.may_be_waiting else fix.kept
    yield Candidate(problem, lambda scenario, outcome: scenario.with_communication(kept[outcome]))


def _exposed_transfer_us(call: Collective) -> int:
    return round(min(call.held_up_us, call.duration_us - (call.wait_us or 0)))


def _calls_of_costliest_kind(calls: list[Collective]) -> list[Collective]:
    costs_us = Counter[str]()
    for call in calls:
        costs_us[classify.collective_kind(call.name)] += _exposed_transfer_us(call)
    costliest = max(costs_us, key=lambda kind: costs_us[kind], default="")
    return [call for call in calls if classify.collective_kind(call.name) == costliest]


def _choose_fix(calls: list[Collective], calls_per_step: float, trace: RankSummary | None) -> Fix:
    kind = classify.collective_kind(calls[0].name) if calls else None
    if kind == "all_reduce":
        are_small = median(call.bytes or 0 for call in calls) < _SMALL_COLLECTIVE_BYTES
        if are_small and calls_per_step >= _MANY_COLLECTIVES:
            return BUCKET_COLLECTIVES
        if trace and any(classify.is_data_parallel(operator.name) for operator in trace.operators):
            return ACCUMULATE_GRADIENTS
    if kind == "barrier":
        return REMOVE_BARRIERS
    if kind in ("all_gather", "reduce_scatter"):
        return PREFETCH_PARAMETERS
    if kind in ("send", "recv", "exchange"):
        return OVERLAP_PIPELINE
    return OVERLAP_COMMUNICATION


def _find_slow_link(model: StepModel, place: Place | None) -> Candidate | None:
    """Find a group whose transfers take much longer than those of the same kind and size between other ranks."""
    healthy_shares = np.ones(len(model.graph.links))
    slow_ranks = set[int]()
    slow_transfers = []
    for (kind, byte_count, _), links_by_group in _alike_links(model).items():
        times_us = {group: float(np.median(model.job.transfer[links])) for group, links in links_by_group.items()}
        usual_us = sorted(times_us.values())[(len(times_us) - 1) // 2]
        for group, time_us in times_us.items():
            if usual_us > 0 and time_us > _SLOW_LINK_RATIO * usual_us:
                healthy_shares[links_by_group[group]] = usual_us / time_us
                slow_ranks.update(group)
                slow_transfers.append(_SlowTransfer(time_us - usual_us, kind, byte_count, usual_us))
    if not slow_ranks:
        return None
    lost_us = model.gain(replace(model.job, transfer=model.job.transfer * healthy_shares))
    if lost_us < model.least_us(thresholds.MIN_COMMON_SHARE + model.starved_share):
        return None

    def change(scenario: Scenario, outcome: Outcome) -> Scenario:
        factors = healthy_shares + (1 - healthy_shares) * CHECK_LINK.kept[outcome]
        return replace(scenario, transfer=scenario.transfer * factors)

    problem = SlowLink(
        id="communication",
        ranks=[model.ranks[index].number for index in sorted(slow_ranks)],
        share=model.share(lost_us),
        fix=CHECK_LINK,
        time_us=lost_us,
        place=place,
        slowest=max(slow_transfers),
    )
    return Candidate(problem, change)


def _alike_links(model: StepModel) -> dict[tuple[str, int, int], dict[tuple[int, ...], list[int]]]:
    """Sort the indexes of the graph's collectives by kind, bytes and group size, and then by their group's ranks."""
    alike: defaultdict[tuple[str, int, int], dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, link in enumerate(model.graph.links):
        if link.bytes and link.kind != "send":
            alike[link.kind, link.bytes, len(link.ranks)][tuple(link.ranks.tolist())].append(index)
    return alike
