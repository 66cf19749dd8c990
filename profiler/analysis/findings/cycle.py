"""The work between bursts of steps, such as the rollouts of reinforcement learning. Only a monitored run shows it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low

from profiler.analysis import thresholds
from profiler.analysis.findings.fixes import define_fix
from profiler.analysis.findings.problem import Description, Evidence, Problem
from profiler.analysis.findings.stalls import MIN_STALL_US, affected_ranks
from profiler.analysis.findings.wording import Wording
from profiler.analysis.rank_summary import Place
from profiler.common.units import counted, duration
from profiler.records.monitor_record import Cycle

_FEW_SAMPLES = 50
"""With fewer, a line's share may be off by more than 15 points."""

SPEED_UP_BETWEEN_STEPS = define_fix(
    "speed_up_between_steps",
    "Make that code faster, beginning with what is costliest in it. Training may need its results, so keep how "
    "often it runs.",
    is_remedy=False,
)


@dataclass(kw_only=True)
class BetweenSteps(Problem):
    cycle: Cycle
    step_us: float
    """The run's mean step, which has its share of this work."""

    @property
    def urgency_us(self) -> float:
        return self.time_us

    def describe(self, wording: Wording) -> Description:
        cycle = self.cycle
        where = f" ({cycle.function})" if cycle.function else ""
        each = duration(cycle.total_us / cycle.count)
        message = wording.on_ranks(self.ranks, f"{self._when()}, the job spends {each} on other work{where}.")
        message += f" That is {self.share:.0%} of the mean step of {duration(self.step_us)}."
        evidence = [
            f"It was seen {counted(cycle.count, 'time')}, with about {round(cycle.passes / cycle.count):,} forward "
            "passes or batches each."
        ]
        if cycle.where and cycle.line_share is None:
            message += f" It is called at {cycle.where}."
        elif cycle.where:
            message += f" Its costliest line is {cycle.where}, with {cycle.line_share:.0%} of it."
            if cycle.samples < _FEW_SAMPLES:
                evidence.append(f"The line's share rests on only {counted(cycle.samples, 'sample')}.")
        return Description(message, evidence)

    def _when(self) -> str:
        steps = self.cycle.steps
        gaps = [after - before for before, after in pairwise(steps)]
        if not gaps:
            return f"in step {steps[0]}" if steps else "between steps"
        usual_gap = median_low(gaps)
        if usual_gap == 1:
            return "in some steps"
        about = "" if gaps.count(usual_gap) > len(gaps) / 2 else "about "
        return f"between bursts of {about}{counted(usual_gap, 'step')}"


def find_work_between_steps(evidence: Evidence) -> Iterator[BetweenSteps]:
    """What a faster version of the user's code would save is not known, so this has no gain."""
    cycles = {record.rank: record.cycle for record in evidence.records if record.cycle and record.cycle.count}
    if not cycles or not evidence.step_us:
        return
    times_us = {rank: cycle.total_us for rank, cycle in cycles.items()}
    worst = max(evidence.records, key=lambda record: times_us.get(record.rank, -1))
    cycle = cycles[worst.rank]
    time_us = cycle.total_us / max(sum(stretch.steps for stretch in worst.stretches), 1)
    share = min(time_us / evidence.step_us, 1)
    if share >= thresholds.MIN_COMMON_SHARE and cycle.total_us >= MIN_STALL_US:
        yield BetweenSteps(
            id="between_steps",
            ranks=affected_ranks(times_us),
            share=share,
            fix=SPEED_UP_BETWEEN_STEPS,
            time_us=time_us,
            place=Place.of_line(cycle.where, cycle.location),
            cycle=cycle,
            step_us=evidence.step_us,
        )
