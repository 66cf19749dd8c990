"""What most findings have in common: a rank spends time in one cause, and one fix would shorten it.

A family subclasses `Cost`, defines a fix that `treats` the cause, and lists the subclass in the engine's `COSTS`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import SMALL_OPS, Cause, columns, finding_id
from profiler.analysis.findings.fixes import fix_for
from profiler.analysis.findings.gains import Candidate, Change, shrink, standard_error, together
from profiler.analysis.findings.problem import Description, Problem
from profiler.analysis.findings.wording import MAX_NAME_LENGTH, Wording, at_place
from profiler.analysis.ids import FindingCause
from profiler.analysis.model.graph import Floats
from profiler.analysis.model.step_model import RankFacts, StepModel
from profiler.analysis.rank_summary import Event, Place, Symptom
from profiler.analysis.summary import Finding
from profiler.common.units import counted
from profiler.trace.classify import ServingStepKind

_MAX_PLACES = 6
"""One cause gives at most this many findings, so that the answer stays short."""
_MAX_OTHER_PLACES = 3
_MIN_SAMPLES = 3
"""One or two stack samples may fall on a line by chance."""
_LONG_CALL_US = 100_000
"""A native call this long holds the GIL and is sampled only once, so it counts with fewer samples."""


@dataclass(kw_only=True)
class Cost(Problem):
    """Time that a rank spends in one cause."""

    causes: ClassVar[tuple[Cause, ...]]
    """The causes that one fix addresses together."""
    min_share: ClassVar[float] = thresholds.MIN_GAIN
    """The share of the step from which they count."""
    what_happens: ClassVar[str]
    """A clause for the message, such as "tensors are copied". `{device}` stands for "GPU"."""
    event_noun: ClassVar[str | None] = None
    """What one event of the cause is called, if the evidence should count them."""
    is_split_by_function: ClassVar[bool] = False
    """The user's own code in different places needs different fixes, so each large place gets a finding."""
    can_share_its_fix: ClassVar[bool] = False
    """Costs with this flag become one finding where they have the same fix."""

    worst: RankFacts
    column: str
    """The finer cause that has most of the time."""
    is_whole_cause: bool = True
    other_places: list[Place] = field(default_factory=list)

    def __post_init__(self) -> None:
        times = {kind: causes.get(self.column, 0) for kind, causes in self._causes_by_kind.items()}
        for kind, time in times.items():
            if time > (1 - thresholds.MIN_SHARE_OF_CAUSE) * sum(times.values()):
                self.during = kind

    @classmethod
    def applies_to(cls, model: StepModel) -> bool:
        return True

    def plan_fix(self, model: StepModel, part: Floats) -> Change | None:
        """Return what the fix changes in `part` of each rank's time, or None if no fix applies.

        `self.fix` starts as the fix that treats the cause. A subclass may choose another from the evidence.
        """
        return shrink(model, self.causes, self.fix.kept, part)

    @property
    def symptom(self) -> Symptom:
        return self.worst.symptom(self.column)

    @property
    def culprit(self) -> str:
        """The name of the operator or the kernel that has most of the time."""
        return self.symptom.culprit[:MAX_NAME_LENGTH]

    @property
    def measured_steps(self) -> int:
        return self.worst.trace.measured_steps if self.worst.trace else 1

    def describe(self, wording: Wording) -> Description:
        what = wording.on_ranks(self.ranks, self.clause(wording))
        return Description(f"{what}{at_place(self.place)}. {self.takes(wording)}", self.evidence(wording))

    def clause(self, wording: Wording) -> str:
        """Say what happens, as in the middle of a sentence."""
        return self.what_happens.format(device=wording.device)

    def evidence(self, wording: Wording) -> list[str]:
        lines = self.evidence_of_cause(wording)
        if self.place and len(self.place.lines) > 1:
            other_lines = " and ".join(where for where, _ in self.place.lines[1:])
            lines.append(f"The same function has more of it at {other_lines}.")
        if self.other_places:
            lines.append(f"Also at: {', '.join(place.where for place in self.other_places)}.")
        return lines

    def evidence_of_cause(self, wording: Wording) -> list[str]:
        """Return the first lines of evidence. By default they count the cause's events."""
        count = self.symptom.count
        if not (self.event_noun and count):
            return []
        if count < self.measured_steps:
            line = f"It has {counted(count, self.event_noun)} in {self.measured_steps} steps."
        else:
            line = f"It has {wording.per_step(counted(round(count / self.measured_steps), self.event_noun))}."
        if self.culprit:
            line += f" Most of the time is in {self.culprit}."
        return [line]

    def best_event(self) -> tuple[int, Event] | None:
        event = self.symptom.event
        return (self.worst.number, event) if event else None

    def to_finding(self, wording: Wording) -> Finding:
        finding = super().to_finding(wording)
        finding.evidence += wording.note_on_steps()
        by_kind = self._causes_by_kind
        if len(by_kind) > 1 and any(self.column in causes for causes in by_kind.values()):
            shares = [
                f"{causes.get(self.column, 0) / sum(causes.values()):.0%} of {kind}" for kind, causes in by_kind.items()
            ]
            finding.message += f" It is {' and '.join(shares)}."
        # Other causes, such as an optimizer or a copy, mostly have one line, which a single sample shows.
        can_be_anywhere = self.is_split_by_function or self.column in SMALL_OPS
        if can_be_anywhere and self.place and _may_be_chance(self.place, self.measured_steps):
            finding.message += f" The line is uncertain, since it rests on {counted(self.place.samples, 'sample')}."
        return finding

    @property
    def _causes_by_kind(self) -> dict[ServingStepKind, dict[str, float]]:
        """For prefill and for decoding, the time in each cause. It is empty for a job that does not generate."""
        return self.worst.trace.causes_by_kind if self.worst.trace else {}


class _Part(NamedTuple):
    """A part of a cause's time that gets a finding of its own."""

    shares: Floats
    """For each rank, how much of its time in the cause this is."""
    function: str | None = None
    is_rest: bool = False
    """It is what is left beside the large functions."""

    @property
    def is_whole_cause(self) -> bool:
        return self.function is None and not self.is_rest


def find_costs(model: StepModel, kinds: Iterable[type[Cost]], wanted: set[FindingCause | None]) -> list[Candidate]:
    """Return the costs that are large enough. The `wanted` findings make a rank late, so they count at any size."""
    candidates = []
    for kind in kinds:
        is_wanted = any(finding_id(cause) in wanted for cause in kind.causes)
        min_us = 0 if is_wanted else model.least_us(kind.min_share, spread_us=0)
        if model.mean(*kind.causes).max() <= min_us or not kind.applies_to(model):
            continue
        for part in _parts(model, kind, min_us):
            if candidate := _candidate(model, kind, part):
                candidates.append(candidate)
    return _with_shared_fix_joined(model, candidates)


def _parts(model: StepModel, kind: type[Cost], min_us: float) -> Iterator[_Part]:
    shares_by_function = _shares_by_function(model, kind.causes) if kind.is_split_by_function else {}
    cause_us = model.mean(*kind.causes)
    times_us = {function: (shares * cause_us).max() for function, shares in shares_by_function.items()}
    largest = sorted(times_us, key=lambda function: -times_us[function])[:_MAX_PLACES]
    large = [function for function in largest if times_us[function] >= model.least_us(thresholds.MIN_PLACE_SHARE)]
    if len(large) < 2:
        yield _Part(np.ones(len(model.ranks)))
        return
    for function in large:
        yield _Part(shares_by_function[function], function)
    rest = np.maximum(1 - np.sum([shares_by_function[function] for function in large], 0), 0)
    if (rest * cause_us).max() >= max(min_us, model.least_us(thresholds.MIN_COMMON_SHARE)):
        yield _Part(rest, is_rest=True)


def _shares_by_function(model: StepModel, causes: tuple[Cause, ...]) -> dict[str, Floats]:
    """Return each function's share of each rank's time in these causes."""
    shares: defaultdict[str, Floats] = defaultdict(lambda: np.zeros(len(model.ranks)))
    recorded_us = model.graph.means[:, columns(*causes)].sum(1)
    for index, rank in enumerate(model.ranks):
        places = rank.places_of(*causes)
        whole_us = max(recorded_us[index], sum(place.time_us for place in places), thresholds.TINY)
        for place in places:
            if not _may_be_chance(place, model.graph.steps[index]):
                shares[_fixed_with(place, places).function][index] += place.time_us / whole_us
    return shares


def _may_be_chance(place: Place, steps: int) -> bool:
    return 0 < place.samples < _MIN_SAMPLES and place.time_us * steps < _LONG_CALL_US


def _fixed_with(place: Place, places: list[Place]) -> Place:
    """Return the place whose fix covers this one. A line that makes a batch is fixed together with what it calls."""
    for called in places:
        if place.where in called.callers and called.role == place.role == "prepares":
            return called
    return place


def _candidate(model: StepModel, kind: type[Cost], part: _Part) -> Candidate | None:
    times_us = model.mean(*kind.causes) * part.shares
    index = int(times_us.argmax())
    worst = model.ranks[index]
    column = max(kind.causes, key=lambda cause: model.mean(cause)[index])
    recorded_us = model.graph.means[index, columns(*kind.causes)].sum() * part.shares[index]
    places = [
        place
        for place in worst.places_of(*kind.causes)
        if part.is_whole_cause or place.function == part.function
        if place.time_us >= thresholds.MIN_SHARE_OF_CAUSE * recorded_us
    ]
    id = finding_id(column)
    assert id is not None
    cost = kind(
        id=id,
        ranks=model.affected(times_us),
        share=model.share(times_us[index]),
        fix=fix_for("cause", column),
        time_us=float(times_us[index]),
        place=places[0] if places else None,
        worst=worst,
        column=column,
        is_whole_cause=part.is_whole_cause,
        other_places=places[1:][:_MAX_OTHER_PLACES],
    )
    change = cost.plan_fix(model, part.shares)
    if change is None:
        return None

    by_step_us = model.times[index, : model.graph.steps[index]][:, columns(*kind.causes)].sum(1) * part.shares[index]
    candidate = Candidate(cost, change, spread_us=standard_error(by_step_us))
    if part.function:
        candidate.min_gain = thresholds.MIN_PLACE_SHARE
    if model.is_unrecorded and column in SMALL_OPS:
        candidate.overhead_doubt_us = thresholds.OVERHEAD_SPREAD * recorded_us
    return candidate


def _with_shared_fix_joined(model: StepModel, candidates: list[Candidate]) -> list[Candidate]:
    """Join the costs that one change removes, as torch.compile both fuses operators and dispatches fewer."""
    sharing = [
        candidate
        for candidate in candidates
        if isinstance(candidate.problem, Cost) and candidate.problem.can_share_its_fix
    ]
    if len(sharing) < 2 or len({candidate.problem.fix.id for candidate in sharing}) > 1:
        return candidates
    largest = max(sharing, key=lambda candidate: candidate.problem.time_us)
    largest.change = together([candidate.change for candidate in sharing])
    largest.problem.time_us = sum(candidate.problem.time_us for candidate in sharing)
    largest.problem.share = model.share(largest.problem.time_us)
    return [candidate for candidate in candidates if candidate is largest or candidate not in sharing]
