"""The ranks that the others wait for, step after step."""

from collections import defaultdict
from statistics import median

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import BEFORE, OWN_CODE
from profiler.analysis.detectors.costs import FIXABLE, finding_id
from profiler.analysis.detectors.fixes import KEPT, Candidate, shrink, standard_error, towards
from profiler.analysis.detectors.gpus import set_apart
from profiler.analysis.detectors.peers import (
    Stretches,
    Summarise,
    among,
    largest_cause,
    low_median,
    low_quartile,
    own_times,
)
from profiler.analysis.model.graph import Flags, Floats, Scenario
from profiler.analysis.model.step_model import PASSES, RankFacts, StepModel, with_parts
from profiler.analysis.problems import Straggler
from profiler.analysis.rank_summary import Place
from profiler.trace import classify

_PEERS_COMPARED = 16


def find_stragglers(model: StepModel) -> tuple[list[Candidate], list[Straggler]]:
    """One for each cause of lateness. Also returns those that may only have had a slower core."""
    if len(set(model.graph.component.tolist())) == len(model.ranks):
        return [], []
    late = _Comparison(model, low_median, thresholds.MIN_COMMON_SHARE)
    if not late.is_late.any() and not model.graph.has_pipeline:
        # Most ranks may be slow, and then the median is too.
        late = _Comparison(model, low_quartile, 2 * thresholds.MIN_COMMON_SHARE)
    candidates, doubted = [], []
    for cause in sorted(set(late.causes[late.is_late].tolist())):
        straggler = late.describe(is_named := late.is_late & (late.causes == cause), cause)
        if straggler.fix == "check_host" and straggler.share < model.core_speed_noise:
            doubted.append(straggler)
        else:
            candidates.append(late.with_fix(straggler, is_named))
    return candidates or _hiding_each_other(model), doubted


class _Comparison:
    """Every rank against a usual one."""

    def __init__(self, model: StepModel, usual_of: Summarise, least_share: float) -> None:
        self._model, self._usual_of = model, usual_of
        own, peers = own_times(model, model.job), model.graph.component
        self._delays = np.maximum(own.sum(2) - among(peers, own.sum(2), usual_of), 0)
        """By rank and step."""
        self.causes = np.array([largest_cause(extra) for extra in (own - among(peers, own, usual_of)).mean(1)])
        delay = self._delays.mean(1)
        # A slow GPU is worth knowing of even where kernels are only a part of the step.
        self._is_slow_device = np.array([(rank.device_slowness or 0) >= thresholds.SLOW_DEVICE for rank in model.ranks])
        is_late = ((delay >= model.least_us(least_share)) & self._is_beyond_noise()) | self._is_slow_device
        is_late &= self._is_habit()
        self._only_waited = np.zeros(len(delay), bool)
        for at in np.flatnonzero(is_late).tolist() if not model.is_whole else ():
            self._only_waited[at] = not self._samples_agree(at)
        is_late &= ~self._only_waited
        self.is_late: Flags = is_late & (delay >= thresholds.ALIKE_LATENESS * delay[is_late].max(initial=0))

    def _is_beyond_noise(self) -> Flags:
        """One slow step may be the scheduler's doing, unless it is very slow."""
        model, steps = self._model, self._delays.shape[1]
        # One step has no spread. There, the time spent without a core stands for the noise.
        noise = self._delays.std(1, ddof=1) / np.sqrt(steps) if steps > 1 else model.starved_share / 2 * model.step_us
        noise = np.minimum(noise, thresholds.MAX_STEP_NOISE * model.step_us)
        return self._delays.mean(1) - noise >= model.least_us(thresholds.MIN_GAIN)

    def _is_habit(self) -> Flags:
        """The rank is late in most steps, or whenever any rank is."""
        delay = self._delays.mean(1)
        of_the_last = among(self._model.graph.component, self._delays, lambda delays: delays.max(0)).mean(1)
        is_usual = (self._delays > delay[:, None] / 3).mean(1) >= thresholds.MIN_LATE_FRACTION
        return is_usual | (delay >= thresholds.MIN_LATE_FRACTION * of_the_last)

    def _samples_agree(self, at: int) -> bool:
        """To the monitor, a wait for a rank that has left no record looks like work. A trace shows the wait."""
        rank, delay = self._model.ranks[at], float(self._delays[at].mean())
        if rank.trace or rank.on_device:
            return True
        peers = [self._model.ranks[peer] for peer in np.argsort(self._delays.mean(1))[:_PEERS_COMPARED] if peer != at]
        return _place_of_excess(rank, peers, ("compute",), delay / 2) is not None

    def describe(self, is_named: Flags, cause: str) -> Straggler:
        model, graph = self._model, self._model.graph
        late = np.flatnonzero(is_named)
        worst = int(late[self._delays[late].sum(1).argmax()])
        is_peer = graph.component == graph.component[worst]
        on_time = np.flatnonzero(~self.is_late & is_peer)
        on_time = on_time[:: len(on_time) // _PEERS_COMPARED + 1]
        rank, peers, delays = model.ranks[worst], [model.ranks[at] for at in on_time], self._delays[worst]
        delay, stages = float(delays.mean()), int((graph.pipeline == graph.pipeline[worst]).sum())
        # The monitor's samples are all under `compute`.
        looked_at = with_parts(cause) if rank.trace else ("compute",)
        spent = (
            model.mean(*with_parts(cause))
            if rank.trace or cause in FIXABLE
            else own_times(model, model.job).sum(2).mean(1)
        )
        hosts = {model.ranks[at].host or "" for at in late} - {""}
        straggler = Straggler(
            id="straggler",
            ranks=[model.ranks[at].number for at in late],
            share=model.share(delay),
            time_us=delay,
            place=_place_of_excess(rank, peers, looked_at, thresholds.MIN_SHARE_OF_CAUSE * delay),
            cause=finding_id(cause) if cause in FIXABLE else _phase(rank, peers, cause, delay),
            worst=rank,
            own_us=float(spent[worst]),
            usual_us=float(np.median(spent[on_time])) if len(on_time) else 0.0,
            late_steps=[
                step
                for step, late_by in zip(graph.step_numbers(worst), delays, strict=False)
                if late_by > delays.max() / 4
            ],
            step_count=len(delays),
            longest_us=float(delays.max()),
            late_start_us=float(model.mean(BEFORE)[worst] * len(delays)) if cause == BEFORE else 0.0,
            is_stage=stages > 1 and len(late) * stages >= is_peer.sum() and cause == "compute",
            hosts=sorted(hosts) if any(peer.host not in hosts for peer in peers) else [],
            slowest_operator=_slowest_operator(rank, peers, delay) if cause == "compute" else None,
        )
        if self._is_slow_device[worst] and cause == "compute":
            straggler.is_slow_device, straggler.place, straggler.cause = True, None, "device_compute"
            if rank.gpu:
                apart = set_apart(rank.gpu, [peer.gpu for peer in peers if peer.gpu])
                straggler.throttle, straggler.is_shared = apart.throttle, apart.is_shared
                straggler.usual_clock_mhz = apart.usual_clock_mhz
        straggler.fix = _choose_fix(straggler, peers, cause)
        return straggler

    def with_fix(self, straggler: Straggler, is_named: Flags) -> Candidate:
        def target(scenario: Scenario) -> Floats:
            stretches = Stretches(self._model, scenario)
            if straggler.fix == "move_layers":
                return stretches.shared_among_stages()
            if straggler.fix == "balance_batches":
                return stretches.shared_among_peers()
            return stretches.levelled(is_named | self._only_waited, self._usual_of)

        change = towards(target, KEPT[straggler.fix or "remove_extra_work"])
        return Candidate(straggler, change, thresholds.MIN_GAIN, standard_error(self._delays[is_named].mean(0)))


def _choose_fix(straggler: Straggler, peers: list[RankFacts], cause: str) -> str:
    """A cause that has a fix of its own gets that later, from its own finding."""
    rank, place = straggler.worst, straggler.place
    if cause in (BEFORE, "unknown"):
        return "capture_more_steps"
    if cause != "compute" or straggler.is_slow_device:
        return "check_host" if straggler.is_slow_device else "remove_extra_work"
    if place and place.time_us >= straggler.time_us / 2:
        usual = median([peer.time_at(place.function, *with_parts(cause)) for peer in peers] or [0])
        # The stages of a pipeline call the same functions of the schedule, and of the layers.
        if usual < place.time_us / (thresholds.ONE_OFF_RATIO if rank.trace or straggler.is_stage else 2):
            return "remove_extra_work"
    if straggler.is_stage:
        return "move_layers"
    flops = [one.trace.step_flops or 0 for one in (rank, *peers) if one.trace]
    if len(flops) < 2 or flops[0] <= median(flops[1:]) * (1 + thresholds.RUN_TO_RUN_NOISE):
        return "check_host"
    calls = [sum(one.count for one in peer.trace.operators if one.flops) for peer in (rank, *peers) if peer.trace]
    return "remove_extra_work" if calls[0] > median(calls[1:]) else "balance_batches"


def _hiding_each_other(model: StepModel) -> list[Candidate]:
    """Ranks that each run code of their own do not wait for each other, so only the monitor's samples show them."""
    own = model.mean(OWN_CODE)
    candidates = []
    for at in np.flatnonzero(own >= model.least_us(thresholds.MIN_COMMON_SHARE)).tolist() if model.is_whole else ():
        rank, steps = model.ranks[at], model.graph.step_numbers(at)
        straggler = Straggler(
            id="straggler",
            ranks=[rank.number],
            share=model.share(own[at]),
            time_us=float(own[at]),
            place=rank.places[OWN_CODE][0],
            cause="unknown",
            fix="remove_extra_work",
            worst=rank,
            own_us=float(own[at]),
            usual_us=0.0,
            is_hidden=True,
            late_steps=steps,
            step_count=len(steps),
            longest_us=float(own[at]),
        )
        change = shrink(model, (OWN_CODE,), KEPT["remove_extra_work"], np.arange(len(own)) == at)
        candidates.append(Candidate(straggler, change, thresholds.MIN_COMMON_SHARE))
    return candidates


def _phase(rank: RankFacts, peers: list[RankFacts], cause: str, delay: float) -> str:
    if cause in (BEFORE, "unknown"):
        return "unknown"
    if rank.trace and rank.on_device:
        return "device_compute"
    extra = {name: rank.phases_us[name] - median([peer.phases_us[name] for peer in peers] or [0]) for name in PASSES}
    phase = max(extra, key=lambda name: extra[name])
    # In a trace every operator has a phase. The monitor times only the passes of a model that it knows.
    return phase if rank.trace or extra[phase] >= delay / 2 else "unknown"


def _place_of_excess(rank: RankFacts, peers: list[RankFacts], causes: tuple[str, ...], least_us: float) -> Place | None:
    def excess(place: Place) -> float:
        return place.time_us - median([peer.time_at(place.function, *causes) for peer in peers] or [0])

    place = max(rank.places_of(*causes), key=excess, default=None)
    return place if place and excess(place) >= least_us else None


def _slowest_operator(rank: RankFacts, peers: list[RankFacts], delay: float) -> tuple[str, float] | None:
    extra: defaultdict[str, float] = defaultdict(float)
    for one, weight in [(rank, 1.0), *((peer, -1 / len(peers)) for peer in peers)]:
        for operator in one.trace.operators if one.trace else ():
            if not classify.is_communication(operator.name) and not operator.is_range:
                extra[operator.name] += weight * (
                    operator.step_self_device_us if one.on_device else operator.step_self_host_us
                )
    largest = max(extra.items(), key=lambda pair: pair[1], default=None)
    return largest if largest and largest[1] >= thresholds.MIN_SHARE_OF_CAUSE * delay else None
