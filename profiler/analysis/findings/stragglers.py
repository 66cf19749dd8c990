"""Stragglers: the ranks that the others wait for, step after step."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from statistics import median

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import BEFORE, OWN_CODE, Cause, finding_id
from profiler.analysis.findings.costs import Cost
from profiler.analysis.findings.fixes import SAVES_NEARLY_ALL, Fix, Kept, define_fix
from profiler.analysis.findings.gains import Candidate, shrink, standard_error, towards
from profiler.analysis.findings.gpus import GpuAnomaly, find_anomaly
from profiler.analysis.findings.problem import Description, Gain, Problem
from profiler.analysis.findings.wording import CAUSE_NAMES, MAX_NAME_LENGTH, Wording, agreeing, at_place, sentences
from profiler.analysis.ids import FindingCause
from profiler.analysis.model.graph import Flags, Floats, Scenario
from profiler.analysis.model.peers import (
    Statistic,
    Stretches,
    among,
    largest_cause,
    low_median,
    low_quartile,
    own_times,
)
from profiler.analysis.model.step_model import PASSES, RankFacts, StepModel, with_finer_causes
from profiler.analysis.rank_summary import Place
from profiler.analysis.summary import Finding
from profiler.common.ranks import format_ranks
from profiler.common.units import duration, ranks_label
from profiler.trace import classify

MAX_COMPARED_RANKS = 16
"""A late rank's code is set against that of about this many others, so that a large job takes no longer."""
MAX_LISTED_STEPS = 12
_MAX_LISTED_HOSTS = 4
_MIN_DELAY_OVER_QUARTILE = 2 * thresholds.MIN_COMMON_SHARE
"""Even healthy ranks lie above the fastest quarter, so a delay against that must be larger."""
_ALIKE_LATENESS = 0.7
"""Ranks with this much of the latest one's delay are named with it. The others would gain nothing yet."""
_MIN_LATE_FRACTION = 0.75
"""A straggler is late in this part of the steps, or has this part of all the lateness. Else ranks take turns."""
_LATE_SHARE_OF_MEAN = 1 / 3
"""For that count, a rank is late in a step where it has this much of its mean delay."""
_LISTED_SHARE_OF_LONGEST = 0.25
"""The message lists the steps that have this much of the longest delay."""
_MAX_STEP_NOISE = 0.15
"""The scheduler can delay single steps by this much of the mean step. A longer delay counts even if it is seen once."""
_SLOW_GPU_RATIO = 1.07
"""Healthy GPUs of one kind differ by a few percent."""
_MIN_EXPLAINED_SHARE = 0.5
"""A place or a phase explains a delay if it has this much of it."""
_EXTRA_WORK_RATIO = 10
"""A function that takes this many times as long as on the other ranks does work that they do not."""
_EXTRA_WORK_RATIO_IN_SAMPLES = 2
"""The same for the monitor's samples, outside pipelines."""

REMOVE_EXTRA_WORK = define_fix(
    "remove_extra_work",
    "Take that extra work out of the step, or do it far less often.",
    SAVES_NEARLY_ALL,
)
CHECK_HOST = define_fix(
    "check_host",
    "Its work looks like the others', so check its host for throttling, a faulty {device}, or other processes on its "
    "cores.",
    SAVES_NEARLY_ALL,
)
BALANCE_BATCHES = define_fix(
    "balance_batches",
    "Give all ranks equal work in each step: pack or bucket the samples by length.",
    Kept(0.35, 0.05, 0.0),
)
MOVE_LAYERS = define_fix(
    "move_layers",
    "Move layers from this stage to the lighter ones, until all stages take equally long.",
    Kept(0.5, 0.05, 0.0),
)
CAPTURE_MORE_STEPS = define_fix(
    "capture_more_steps",
    "The delay arises where the trace does not show it. Capture several steps in a row, with the data loading inside "
    "them.",
    Kept(1.0, 0.0, 0.0),
    is_remedy=False,
)


@dataclass(kw_only=True)
class Lateness(Problem):
    """Ranks wait for a late one. This says who is late, and `explained_by` may say why."""

    can_cost_more_than_its_time = True
    """Waits pile up in a pipeline, so a late rank can cost more than its delay."""

    explained_by: Cost | None = field(default=None, repr=False, compare=False)

    def best_place(self) -> Place | None:
        if self.place is None and self.explained_by:
            return self.explained_by.place
        return self.place

    def advice(self, wording: Wording) -> str:
        return self.explained_by.advice(wording) if self.explained_by else super().advice(wording)

    def to_finding(self, wording: Wording) -> Finding:
        finding = super().to_finding(wording)
        finding.evidence += wording.note_on_steps()
        return finding


@dataclass(kw_only=True)
class Straggler(Lateness):
    worst: RankFacts
    own_us: float
    """The worst rank's time in the cause."""
    usual_us: float
    """The same for the ranks that are on time."""
    late_steps: list[int]
    step_count: int
    longest_us: float
    late_start_us: float = 0.0
    """How long after the first rank it begins its step, if that is why it is late."""
    slow_gpu: GpuAnomaly | None = None
    """This is set if its GPU takes longer than the others' for the same kernels."""
    is_stage: bool = False
    """The late ranks are one stage of their pipelines."""
    is_hidden: bool = False
    """Nobody waits for it yet, since the other ranks have extra work of their own."""
    hosts: list[str] = field(default_factory=list)
    """Its hosts, if the job has others."""
    slowest_operator: tuple[str, float] | None = None
    """The one that differs most from the other ranks', and by how much."""

    def set_gain(self, gain: Gain) -> None:
        rank = self.worst
        if self.slow_gpu and rank.is_speed_from_optimizer:
            # Only the optimizer's step could be compared, and it may be all that is slow.
            measured_us = rank.phases_us.get("optimizer", 0) * (1 - 1 / (rank.device_slowness or 1))
            gain = replace(gain, low_us=min(gain.low_us, measured_us))
        self.gain = gain

    def describe(self, wording: Wording) -> Description:
        return Description(sentences(self._who_is_late(wording), *self._why()), self._evidence(wording))

    def _who_is_late(self, wording: Wording) -> str:
        who = ranks_label(self.ranks)
        count = len(self.ranks)
        delay = wording.time_per_step(self.time_us)
        if len(self.late_steps) <= self.step_count / 2:
            when = f"{len(self.late_steps)} of {self.step_count} steps"
            if len(self.late_steps) <= MAX_LISTED_STEPS:
                when += f" ({format_ranks(self.late_steps)})"
            return f"{who} held back the others in {when}, by up to {duration(self.longest_us)}."
        if self.fix is MOVE_LAYERS:
            return f"{who} {agreeing(count, 'is', 'are')} a heavy pipeline stage, by {delay}."
        if self.is_hidden:
            return f"{who} does {delay} of work that no other rank does, while they do their own."
        return f"{who} {agreeing(count, 'holds', 'hold')} back the others by {delay}."

    def _why(self) -> list[str]:
        rank = self.worst
        if self.late_start_us:
            return [f"{agreeing(len(self.ranks), 'It is', 'They are')} already late when the step begins."]
        if self.slow_gpu:
            work = "the optimizer's step" if rank.is_speed_from_optimizer else "the passes that have no collective"
            return [
                f"Its GPU takes {(rank.device_slowness or 1) - 1:.0%} longer than the others' for {work}.",
                "The delay assumes that all of its kernels are that slow.",
                *(self.slow_gpu.describe(rank.gpu) if rank.gpu else []),
            ]
        if self.cause and self.cause != "unknown":
            is_placed_by_next_finding = self.explained_by and self.explained_by.place
            place = None if is_placed_by_next_finding else self.place
            return [f"The extra time is in {CAUSE_NAMES[self.cause]}{at_place(place)}."]
        if self.place:
            return [f"The extra time is at {self.place.where}."]
        return []

    def _evidence(self, wording: Wording) -> list[str]:
        lines = []
        worst = f"Rank {self.worst.number}"
        if self.late_start_us:
            lines.append(f"{worst} begins it {duration(self.late_start_us)} after the first rank.")
        elif self.slow_gpu and self.worst.gpu:
            lines += self.slow_gpu.evidence(self.worst.gpu)
        if not (self.fix is CAPTURE_MORE_STEPS or self.is_hidden or self.slow_gpu):
            own = wording.time_per_step(self.own_us)
            lines.append(f"{worst} spends {own} on such work in all, and the others {duration(self.usual_us)}.")
        if self.hosts:
            lines.append(f"Late on host: {', '.join(self.hosts[:_MAX_LISTED_HOSTS])}.")
        if self.step_count == 1:
            lines.append("One step cannot show whether the same rank is late in every step.")
        if self.slowest_operator:
            name, extra_us = self.slowest_operator
            extra = wording.time_per_step(extra_us)
            lines.append(f"The largest difference is in {name[:MAX_NAME_LENGTH]}, which takes {extra} longer.")
        return lines

    def advice(self, wording: Wording) -> str:
        if self.slow_gpu:
            return self.slow_gpu.advice()
        if self.fix is CHECK_HOST and not self.worst.trace:
            return (
                "The monitor sees it run the same code as the others. Check its host for throttling or other "
                "processes. A capture (profiler trigger) shows whether its batches are larger."
            )
        return super().advice(wording)

    def may_be_chance(self) -> str:
        """Return the warning that stands in for a straggler whose core may only have been slower for a while."""
        warning = (
            f"{ranks_label(self.ranks)} took {self.share:.0%} of the step longer for the same work. A core's speed "
            "varies as much, so whether that lasts cannot be told."
        )
        if self.worst.trace:
            warning += f" Capture {duration(thresholds.CORE_SPEED_LASTS_US)} or more."
        return warning


def find_stragglers(model: StepModel) -> tuple[list[Candidate], list[Straggler]]:
    """Return one candidate for each cause of lateness, and the stragglers that may only have had a slower core."""
    if len(set(model.graph.component.tolist())) == len(model.ranks):
        return [], []
    comparison = _Comparison(model, low_median, thresholds.MIN_COMMON_SHARE)
    if not comparison.is_late.any() and not model.graph.has_pipeline:
        # Most ranks may be slow, and then the median is too.
        comparison = _Comparison(model, low_quartile, _MIN_DELAY_OVER_QUARTILE)

    candidates = []
    doubted = []
    for cause in sorted(set(comparison.causes[comparison.is_late].tolist())):
        is_named = comparison.is_late & (comparison.causes == cause)
        straggler = comparison.straggler(is_named, cause)
        if straggler.fix is CHECK_HOST and straggler.share < model.core_speed_noise:
            doubted.append(straggler)
        else:
            candidates.append(comparison.candidate(straggler, is_named))
    return candidates or _find_hidden_stragglers(model), doubted


def explain_by_costs(lateness: list[Candidate], costs: list[Candidate]) -> list[Candidate]:
    """Tie each late rank to the cost that makes it late, whose fix it then has. Return those that have no such cost."""
    unexplained = []
    for candidate in lateness:
        late = candidate.problem
        explanation = _explanation_of(late, costs)
        if explanation is None:
            unexplained.append(candidate)
            continue
        assert isinstance(late, Lateness) and isinstance(explanation.problem, Cost)
        late.explained_by = explanation.problem
        explanation.problem.explains = late
        if isinstance(late, Straggler):
            explanation.min_gain = candidate.min_gain
    return unexplained


def _explanation_of(late: Problem, costs: list[Candidate]) -> Candidate | None:
    if late.fix is BALANCE_BATCHES:
        return None
    fitting = []
    at_same_place = []
    for candidate in costs:
        cost = candidate.problem
        if cost.id == late.cause and not cost.explains and set(cost.ranks) & set(late.ranks):
            fitting.append(candidate)
            if cost.place and late.place and cost.place.function == late.place.function:
                at_same_place.append(candidate)
    return max(at_same_place or fitting, key=lambda candidate: candidate.problem.time_us, default=None)


class _Comparison:
    """Every rank's own work, set against that of a usual rank among its peers."""

    def __init__(self, model: StepModel, usual_of: Statistic, min_share: float) -> None:
        self._model = model
        self._usual_of = usual_of
        peers = model.graph.component
        own_us = own_times(model, model.job)
        total_us = own_us.sum(2)
        self._delays_us = np.maximum(total_us - among(peers, total_us, usual_of), 0)
        """By rank and step."""
        extra_us = (own_us - among(peers, own_us, usual_of)).mean(1)
        self.causes = np.array([largest_cause(by_cause) for by_cause in extra_us])
        """For each rank, the cause that has most of its delay."""

        delay_us = self._delays_us.mean(1)
        # A slow GPU is worth knowing of even where kernels are only a part of the step.
        self._has_slow_gpu = np.array([(rank.device_slowness or 0) >= _SLOW_GPU_RATIO for rank in model.ranks])
        is_late = (delay_us >= model.least_us(min_share)) & self._is_beyond_noise()
        is_late = (is_late | self._has_slow_gpu) & self._is_usually_late()

        self._only_waited = np.zeros(len(delay_us), bool)
        if not model.is_whole:
            for index in np.flatnonzero(is_late).tolist():
                self._only_waited[index] = not self._samples_show_work(index)
        is_late &= ~self._only_waited
        self.is_late: Flags = is_late & (delay_us >= _ALIKE_LATENESS * delay_us[is_late].max(initial=0))

    def _is_beyond_noise(self) -> Flags:
        """One slow step may be the scheduler's doing, unless it is very slow."""
        model = self._model
        step_count = self._delays_us.shape[1]
        if step_count > 1:
            noise_us = self._delays_us.std(1, ddof=1) / np.sqrt(step_count)
        else:
            # One step has no spread, so the time spent without a core stands for the noise.
            noise_us = thresholds.STARVED_SHARE_AS_NOISE * model.starved_share * model.step_us
        noise_us = np.minimum(noise_us, _MAX_STEP_NOISE * model.step_us)
        return self._delays_us.mean(1) - noise_us >= model.least_us(thresholds.MIN_GAIN)

    def _is_usually_late(self) -> Flags:
        """Flag the ranks that are late in most steps, or whenever any rank is."""
        delay_us = self._delays_us.mean(1)
        of_last_rank_us = among(self._model.graph.component, self._delays_us, lambda delays: delays.max(0)).mean(1)
        late_fraction = (self._delays_us > _LATE_SHARE_OF_MEAN * delay_us[:, None]).mean(1)
        return (late_fraction >= _MIN_LATE_FRACTION) | (delay_us >= _MIN_LATE_FRACTION * of_last_rank_us)

    def _samples_show_work(self, index: int) -> bool:
        """To the monitor's timers, a wait for a rank that has left no record looks like work. A trace shows it."""
        ranks = self._model.ranks
        if ranks[index].trace or ranks[index].on_device:
            return True
        earliest = np.argsort(self._delays_us.mean(1))[:MAX_COMPARED_RANKS]
        peers = [ranks[peer] for peer in earliest if peer != index]
        min_us = _MIN_EXPLAINED_SHARE * float(self._delays_us[index].mean())
        return _place_of_excess(ranks[index], peers, ("compute",), min_us) is not None

    def straggler(self, is_named: Flags, cause: Cause) -> Straggler:
        """Describe the ranks that are late with one cause, by the worst of them."""
        model = self._model
        graph = model.graph
        late = np.flatnonzero(is_named)
        worst = int(late[self._delays_us[late].sum(1).argmax()])
        is_peer = graph.component == graph.component[worst]
        on_time = np.flatnonzero(~self.is_late & is_peer)
        on_time = on_time[:: len(on_time) // MAX_COMPARED_RANKS + 1]
        rank = model.ranks[worst]
        peers = [model.ranks[index] for index in on_time]
        delays_us = self._delays_us[worst]
        delay_us = float(delays_us.mean())

        if rank.trace or finding_id(cause):
            spent_us = model.mean(*with_finer_causes(cause))
        else:
            spent_us = own_times(model, model.job).sum(2).mean(1)
        # The monitor's samples are all under `compute`.
        sampled_causes = with_finer_causes(cause) if rank.trace else ("compute",)
        stage_count = int((graph.pipeline == graph.pipeline[worst]).sum())
        late_hosts = {model.ranks[index].host or "" for index in late} - {""}
        min_listed_us = _LISTED_SHARE_OF_LONGEST * delays_us.max()
        step_delays = zip(graph.step_numbers(worst), delays_us, strict=False)

        straggler = Straggler(
            id="straggler",
            ranks=[model.ranks[index].number for index in late],
            share=model.share(delay_us),
            fix=CHECK_HOST,
            time_us=delay_us,
            place=_place_of_excess(rank, peers, sampled_causes, thresholds.MIN_SHARE_OF_CAUSE * delay_us),
            cause=finding_id(cause) or _late_phase(rank, peers, cause, delay_us),
            worst=rank,
            own_us=float(spent_us[worst]),
            usual_us=float(np.median(spent_us[on_time])) if len(on_time) else 0.0,
            late_steps=[step for step, step_delay_us in step_delays if step_delay_us > min_listed_us],
            step_count=len(delays_us),
            longest_us=float(delays_us.max()),
            late_start_us=float(model.mean(BEFORE)[worst] * len(delays_us)) if cause == BEFORE else 0.0,
            is_stage=cause == "compute" and stage_count > 1 and len(late) * stage_count >= is_peer.sum(),
            hosts=sorted(late_hosts) if any(peer.host not in late_hosts for peer in peers) else [],
            slowest_operator=_slowest_operator(rank, peers, delay_us) if cause == "compute" else None,
        )
        if self._has_slow_gpu[worst] and cause == "compute":
            peer_gpus = [peer.gpu for peer in peers if peer.gpu]
            straggler.slow_gpu = find_anomaly(rank.gpu, peer_gpus) if rank.gpu else GpuAnomaly()
            straggler.place = None
            straggler.cause = "device_compute"
        else:
            straggler.fix = _choose_fix(straggler, peers, cause)
        return straggler

    def candidate(self, straggler: Straggler, is_named: Flags) -> Candidate:
        def target(scenario: Scenario) -> Floats:
            stretches = Stretches(self._model, scenario)
            if straggler.fix is MOVE_LAYERS:
                return stretches.shared_among_stages()
            if straggler.fix is BALANCE_BATCHES:
                return stretches.shared_among_peers()
            return stretches.levelled(is_named | self._only_waited, self._usual_of)

        # A rank that is clearly late is worth knowing of even where its fix would save only a part of the delay.
        return Candidate(
            straggler,
            towards(target, straggler.fix.kept),
            min_gain=thresholds.MIN_PLACE_SHARE,
            spread_us=standard_error(self._delays_us[is_named].mean(0)),
        )


def _choose_fix(straggler: Straggler, peers: list[RankFacts], cause: Cause) -> Fix:
    """A cause that has a fix of its own gets that later, from `explain_by_costs`."""
    if cause in (BEFORE, "unknown"):
        return CAPTURE_MORE_STEPS
    if cause != "compute":
        return REMOVE_EXTRA_WORK

    rank = straggler.worst
    place = straggler.place
    if place and place.time_us >= _MIN_EXPLAINED_SHARE * straggler.time_us:
        # The stages of a pipeline call the same functions of the schedule, and of the layers.
        ratio = _EXTRA_WORK_RATIO if rank.trace or straggler.is_stage else _EXTRA_WORK_RATIO_IN_SAMPLES
        if _usual_time_at(place, peers, with_finer_causes(cause)) < place.time_us / ratio:
            return REMOVE_EXTRA_WORK
    if straggler.is_stage:
        return MOVE_LAYERS

    traces = [facts.trace for facts in (rank, *peers) if facts.trace]
    flops = [trace.step_flops or 0 for trace in traces]
    if len(traces) < 2 or flops[0] <= median(flops[1:]) * (1 + thresholds.RUN_TO_RUN_NOISE):
        return CHECK_HOST
    # The rank computes more than the others: either in more calls, or on larger inputs.
    calls = [sum(operator.count for operator in trace.operators if operator.flops) for trace in traces]
    return REMOVE_EXTRA_WORK if calls[0] > median(calls[1:]) else BALANCE_BATCHES


def _find_hidden_stragglers(model: StepModel) -> list[Candidate]:
    """Find ranks that each run code of their own. None waits for another, so only the monitor's samples show them."""
    if not model.is_whole:
        return []
    own_code_us = model.mean(OWN_CODE)
    candidates = []
    for index in np.flatnonzero(own_code_us >= model.least_us(thresholds.MIN_COMMON_SHARE)).tolist():
        rank = model.ranks[index]
        steps = model.graph.step_numbers(index)
        time_us = float(own_code_us[index])
        straggler = Straggler(
            id="straggler",
            ranks=[rank.number],
            share=model.share(time_us),
            fix=REMOVE_EXTRA_WORK,
            time_us=time_us,
            place=rank.places[OWN_CODE][0],
            cause="unknown",
            worst=rank,
            own_us=time_us,
            usual_us=0.0,
            late_steps=steps,
            step_count=len(steps),
            longest_us=time_us,
            is_hidden=True,
        )
        is_this_rank = np.arange(len(model.ranks)) == index
        change = shrink(model, (OWN_CODE,), REMOVE_EXTRA_WORK.kept, is_this_rank)
        candidates.append(Candidate(straggler, change, min_gain=thresholds.MIN_PLACE_SHARE))
    return candidates


def _late_phase(rank: RankFacts, peers: list[RankFacts], cause: Cause, delay_us: float) -> FindingCause:
    """Return the phase of the step in which a rank loses its time, for a cause that has no finding of its own."""
    if cause in (BEFORE, "unknown"):
        return "unknown"
    if rank.trace and rank.on_device:
        return "device_compute"
    extra_us = {
        phase: rank.phases_us[phase] - median([peer.phases_us[phase] for peer in peers] or [0]) for phase in PASSES
    }
    phase = max(extra_us, key=lambda phase: extra_us[phase])
    # In a trace every operator has a phase. The monitor times only the passes of a model that it knows.
    if rank.trace or extra_us[phase] >= _MIN_EXPLAINED_SHARE * delay_us:
        return phase
    return "unknown"


def _usual_time_at(place: Place, peers: list[RankFacts], causes: tuple[str, ...]) -> float:
    return median([peer.time_in_function(place.function, *causes) for peer in peers] or [0])


def _place_of_excess(rank: RankFacts, peers: list[RankFacts], causes: tuple[str, ...], min_us: float) -> Place | None:
    """Return the place at which a rank spends most time beyond its peers, if that is at least `min_us`."""

    def excess_us(place: Place) -> float:
        return place.time_us - _usual_time_at(place, peers, causes)

    place = max(rank.places_of(*causes), key=excess_us, default=None)
    return place if place and excess_us(place) >= min_us else None


def _slowest_operator(rank: RankFacts, peers: list[RankFacts], delay_us: float) -> tuple[str, float] | None:
    """Return the operator that takes longest beyond its mean on the peers, with that extra time."""
    extra_us: defaultdict[str, float] = defaultdict(float)
    weighted = [(rank, 1.0)] + [(peer, -1 / len(peers)) for peer in peers]
    for facts, weight in weighted:
        operators = facts.trace.operators if facts.trace else []
        for operator in operators:
            if not (operator.is_range or classify.is_communication(operator.name)):
                time_us = operator.step_self_device_us if facts.on_device else operator.step_self_host_us
                extra_us[operator.name] += weight * time_us
    name = max(extra_us, key=lambda name: extra_us[name], default=None)
    if name is None or extra_us[name] < thresholds.MIN_SHARE_OF_CAUSE * delay_us:
        return None
    return name, extra_us[name]
