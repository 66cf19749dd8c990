"""What a detector is given, and what it returns.

A detector looks at the `Evidence`, and returns `Problem`s. These are data. Only when the engine has chosen and ordered
them does each make its sentences, and with them the `Finding` that users see. No code reads those sentences.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from profiler.analysis.findings.fixes import Fix
from profiler.analysis.findings.wording import Wording, between, roughly
from profiler.analysis.ids import FindingCause, FindingId
from profiler.analysis.rank_summary import Event, Place, RankSummary
from profiler.analysis.summary import Alternative, CaptureSummary, Finding, WallClock
from profiler.records.monitor_record import MonitorRecord
from profiler.trace.classify import ServingStepKind

if TYPE_CHECKING:
    from profiler.analysis.model.step_model import StepModel

_HIDDEN_RATIO = 2
"""A problem is hidden by another if its fix saves this many times as much once the other is fixed."""
_NEGLIGIBLE_SHARE = 0.1
"""Where earlier fixes leave less than this of a fix's best gain, no figure is given for it."""


@dataclass(kw_only=True)
class Evidence:
    """All that is known of a capture, or of a monitored run. What one of them lacks is left empty."""

    model: "StepModel | None" = None
    """The usual step of all ranks, on which fixes are replayed."""
    traces: list[RankSummary] = field(default_factory=list)
    records: list[MonitorRecord] = field(default_factory=list)
    alive_ranks: set[int] = field(default_factory=set)
    wall_clock: WallClock | None = None
    captures: list[CaptureSummary] = field(default_factory=list)
    """Those that were taken during the monitored run, oldest first."""
    step_us: float | None = None
    """The step time of the answer, where that is the monitor's and not the model's."""
    weight: float = 1.0
    """This turns a time in a capture's steps into one in the answer's step."""


@dataclass(frozen=True)
class Gain:
    """How much shorter a fix makes a step."""

    likely_us: float = 0.0
    low_us: float = 0.0
    high_us: float = 0.0
    with_others_us: float = 0.0
    """What the fix saves once all others are made. It is more where another problem hides this one."""
    is_additional: bool = False
    """An earlier fix saves some of the same time, which is left out here."""

    def weighed(self, factor: float, step_us: float) -> "Gain":
        """Return the gain times that factor, but no more than the step."""
        return Gain(
            likely_us=min(self.likely_us * factor, step_us),
            low_us=min(self.low_us * factor, step_us),
            high_us=min(self.high_us * factor, step_us),
            with_others_us=min(self.with_others_us * factor, step_us),
            is_additional=self.is_additional,
        )


class Description(NamedTuple):
    message: str
    evidence: list[str]


@dataclass(kw_only=True)
class Problem:
    """Something worth telling the user. A subclass adds the facts that it needs, and words them in `describe`."""

    id: FindingId
    ranks: list[int]
    share: float
    """The part of the step in which it occurs."""
    fix: Fix
    time_us: float = 0.0
    """That part of a step, on the worst rank."""
    place: Place | None = None
    cause: FindingCause | None = None
    gain: Gain = Gain()
    explains: "Problem | None" = None
    """The late rank for which this problem is the reason."""
    alternative: tuple[Fix, Gain] | None = None
    """Another fix, in place of `fix`."""
    during: ServingStepKind | None = None
    """`prefill` or `decode`, if nearly all of it lies there."""

    can_cost_more_than_its_time: ClassVar[bool] = False

    @property
    def urgency_us(self) -> float:
        """The answer lists the problems by this, largest first."""
        return self.gain.likely_us

    def weigh(self, factor: float, step_us: float) -> None:
        """Turn the problem's time and gains into those for the answer's step."""
        self.time_us = min(self.time_us * factor, step_us)
        self.gain = self.gain.weighed(factor, step_us)
        if self.alternative:
            fix, gain = self.alternative
            self.alternative = (fix, gain.weighed(factor, step_us))

    def describe(self, wording: Wording) -> Description:
        """Say what is slow and where, and give the evidence."""
        raise NotImplementedError

    def advice(self, wording: Wording) -> str:
        """Say what to change. A subclass can fit the fix's general advice to the job."""
        return self.fix.advice.replace("{device}", wording.device)

    def saving(self, wording: Wording) -> str:
        """Say what the fix saves, or nothing if that is not known."""
        gain = self.gain
        if not gain.high_us:
            return ""
        if gain.with_others_us > _HIDDEN_RATIO * gain.likely_us:
            with_others = wording.per_step(roughly(gain.with_others_us))
            return f"Alone it saves little, and with the other fixes about {with_others}."
        if not gain.is_additional:
            likely = wording.per_step(roughly(gain.likely_us))
        elif gain.likely_us < _NEGLIGIBLE_SHARE * gain.high_us:
            return "The fixes above save most of the same time."
        else:
            likely = f"{roughly(gain.likely_us)} more"
        subject = "Saves" if self.fix.is_remedy else "Removing the delay would save"
        return f"{subject} about {likely} ({between(gain.low_us, gain.high_us)})."

    def takes(self, wording: Wording) -> str:
        """Return a sentence on how much of a step the problem takes."""
        if self.gain.with_others_us > _HIDDEN_RATIO * self.time_us:
            return "Another problem hides most of that time now."
        verb = "takes up to" if len(self.ranks) > 1 else "takes"
        return f"That {verb} {wording.time_per_step(self.time_us)} ({self.share:.0%})."

    def set_gain(self, gain: Gain) -> None:
        self.gain = gain

    def best_place(self) -> Place | None:
        return self.place

    def best_event(self) -> tuple[int, Event] | None:
        """Return a rank, and the event in its trace that shows the problem best."""
        return None

    def to_finding(self, wording: Wording) -> Finding:
        message, evidence = self.describe(wording)
        place = self.best_place()
        if place and place.callers:
            evidence.append(f"That line is called from {', from '.join(reversed(place.callers))}.")
        alternative = None
        if self.alternative:
            fix, gain = self.alternative
            alternative = Alternative(fix.id, round(gain.likely_us, 3), round(gain.low_us, 3), round(gain.high_us, 3))
            saves = f"{wording.per_step(roughly(gain.likely_us))} ({between(gain.low_us, gain.high_us)})"
            evidence.insert(0, f"Another fix, which saves about {saves}: {fix.advice}")
        return Finding(
            id=self.id,
            fix=self.fix.id,
            ranks=self.ranks,
            where=place.where if place else None,
            location=place.location if place else None,
            gain_us=round(self.gain.likely_us, 3),
            gain_low_us=round(self.gain.low_us, 3),
            gain_high_us=round(self.gain.high_us, 3),
            share=round(self.share, 6),
            message=message,
            advice=self.advice(wording),
            saving=self.saving(wording),
            evidence=evidence,
            cause=self.cause,
            explains=self.explains.id if self.explains else None,
            alternative=alternative,
            during=self.during,
            event=self.best_event(),
        )
