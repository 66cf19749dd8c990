"""What only a monitored run shows, since it lies outside the usual step: stalls that recur, and lasting slowdowns."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeVar, get_args

from msgspec.structs import replace

from profiler.analysis import thresholds
from profiler.analysis.findings import compiling
from profiler.analysis.findings.fixes import SAVES_NEARLY_ALL, Fix, Kept, define_fix, fix_for
from profiler.analysis.findings.problem import Description, Evidence, Gain, Problem
from profiler.analysis.findings.python_time import FREEZE_GC
from profiler.analysis.findings.wording import Wording, agreeing, at_place, sentences
from profiler.analysis.ids import Interlude
from profiler.analysis.rank_summary import Place
from profiler.common.units import counted, duration, utc_time
from profiler.records.compile_history import CompiledFunction
from profiler.records.monitor_record import COMPILE_STALL, GC_STALL, MonitorRecord, Slowdown, Stall
from profiler.storage.layout import CAPTURE_NAME

MIN_STALL_US = 200_000
"""Over the whole run. Less is lost to the scheduler in any run."""
_MAX_STALL_OVER_INTERLUDE = 1.25
"""Slow steps that take up to this many times as long as the checkpoints in them are those checkpoints."""
_MIN_RECOMPILES = 2
"""One recompile is usual: torch makes a shape dynamic only once it has seen it change."""
_SAME_SLOWDOWN_STEPS = 30
"""Ranks notice one slowdown within this many steps of each other."""
_MIN_LINE_SHARE = 0.2
"""A line with this share of a stall's time is a part of that stall. Less may be the usual work of its steps."""
_MIN_REGULAR_GAPS = 3
"""It takes this many equal gaps between slow steps to show a period."""
_MAX_SHORT_STALL_US = 250_000
"""A longer stall has several samples in each of its steps, which show all of its lines."""
_MAX_RATIO_OF_LIKE_STALLS = 1.5
"""The slow steps of one stall take about as long, whichever line they were blamed on."""
_MAX_SLOWDOWNS = 3
_MAX_LISTED_STEPS = 6

SAVE_IN_BACKGROUND = define_fix(
    "save_in_background",
    "Save with torch.distributed.checkpoint.async_save(state, checkpoint_id=path).",
    Kept(0.5, 0.2, 0.05),
    treats={"interlude": ["checkpoint"]},
)
VALIDATE_LESS_OFTEN = define_fix(
    "validate_less_often",
    "Validate a fifth as often, or on a fifth of the data.",
    Kept(0.3, 0.2, 0.15),
    treats={"interlude": ["validation"]},
)
UNDO_CHANGE = define_fix(
    "undo_change",
    "Undo what changed at that step. {capture} shows the slower steps.",
    SAVES_NEARLY_ALL,
)
LOOK_INTO_STALL = define_fix(
    "look_into_stall",
    "No change is known to be safe there, since the job may need that work. See what makes that line slow in those "
    "steps.",
    SAVES_NEARLY_ALL,
    is_remedy=False,
)
FIND_WHAT_GROWS = define_fix(
    "find_what_grows",
    "Look for what grows from step to step there, such as a list that is gone through whole, or a tensor that is "
    "concatenated.",
    SAVES_NEARLY_ALL,
    is_remedy=False,
)


@dataclass(kw_only=True)
class Stalls(Problem):
    """Slow steps that all have one place, or the same few."""

    count: int
    total_us: float
    steps: list[int]
    """The latest of them."""
    other_lines: list[str] = field(default_factory=list)
    """The lines beside `place` that have much of the time."""

    def describe(self, wording: Wording) -> Description:
        each = f"{duration(self.total_us / self.count)} {_how_often(self.steps)}"
        total = f"That is {duration(self.total_us)} in all, {self.share:.0%} of the run."
        seen = f"It was seen in {counted(self.count, 'step')}."
        if self.steps:
            seen += f" The latest: {_listed(self.steps)}."
        places = at_place(self.place) + "".join(f" and at {line}" for line in self.other_lines)
        return Description(f"{self.clause(each, wording)}{places}. {total}", [seen])

    def clause(self, each: str, wording: Wording) -> str:
        """Begin the message. `each` says how long one stall takes, and how often one comes."""
        clause = f"{wording.subject(self.ranks)} {agreeing(len(self.ranks), 'stalls', 'stall')} for {each}"
        if self.cause == "gc_pause":
            clause += ", in garbage collection"
        return clause


@dataclass(kw_only=True)
class Interludes(Stalls):
    """Checkpoints, validations or the first batches of epochs. They cost the run even where they make no step slow."""

    restarts_workers: bool = False

    def clause(self, each: str, wording: Wording) -> str:
        if self.cause != "first_batch":
            return f"A {self.cause} takes {each}"
        if self.restarts_workers:
            return f"The DataLoader starts new workers for each epoch, so its first batch takes {each}"
        return f"An epoch's first batch takes {each}"

    def advice(self, wording: Wording) -> str:
        return "DataLoader(..., persistent_workers=True)." if self.restarts_workers else super().advice(wording)


@dataclass(kw_only=True)
class Recompiles(Stalls):
    function: CompiledFunction

    def describe(self, wording: Wording) -> Description:
        what = wording.on_ranks(self.ranks, compiling.recompiled_clause(self.function))
        if not self.function.where:
            what += at_place(self.place)
        total = f"That took {duration(self.total_us)} in all, {self.share:.0%} of the run."
        evidence = [f"It made these steps slow: {_listed(self.steps)}."] if self.steps else []
        return Description(sentences(f"{what}.", total, compiling.failed_guard(self.function)), evidence)


@dataclass(kw_only=True)
class LastingSlowdown(Problem):
    slowdown: Slowdown
    capture: str | None
    """The name of the capture that it set off."""
    rises: int = 1
    """How many slowdowns at one place `slowdown` adds up."""

    def describe(self, wording: Wording) -> Description:
        slowdown = self.slowdown
        paces = f"from {duration(slowdown.before_us)} to {duration(slowdown.after_us)}"
        when = f"at step {slowdown.step} ({utc_time(slowdown.at)})"
        if self.rises > 1:
            what = f"Steps have slowed again and again, {paces} in all. That first showed {when}."
        else:
            what = f"Steps slowed {paces} {when}."
        if self.place:
            growth = wording.time_per_step(slowdown.grew_us)
            why = wording.on_ranks(self.ranks, f"the time at {self.place.where} grew by {growth}.")
        else:
            why = f"No line of the job's own code was seen to grow, so it may be the network or a {wording.device}."
        return Description(f"{what} {why}", [f"Its capture is {self.capture}."] if self.capture else [])

    def advice(self, wording: Wording) -> str:
        return self.fix.advice.format(capture="Its capture" if self.capture else "A capture (profiler trigger)")


def find_stalls(evidence: Evidence) -> list[Stalls]:
    stalls = list(_slow_steps_by_place(evidence.records))
    interludes = list(_interludes(evidence.records))
    for interlude in interludes:
        # In a plain loop, a checkpoint is also a slow step, which has its line.
        if same := next((stall for stall in stalls if _is_made_by(stall, interlude)), None):
            interlude.place = same.place
            stalls.remove(same)
    return [*stalls, *interludes]


def _is_made_by(stall: Stalls, interlude: Interludes) -> bool:
    shares_steps = not set(stall.steps).isdisjoint(interlude.steps)
    return stall.cause is None and shares_steps and stall.share <= _MAX_STALL_OVER_INTERLUDE * interlude.share


def _slow_steps_by_place(records: list[MonitorRecord]) -> Iterator[Stalls]:
    by_function: defaultdict[str, list[tuple[MonitorRecord, Stall]]] = defaultdict(list)
    for record in records:
        for function, stall in _joined_stalls(record).items():
            by_function[function].append((record, stall))

    for function, of_ranks in by_function.items():
        record, worst = max(of_ranks, key=lambda pair: pair[1].extra_us)
        is_gc = function == GC_STALL
        stalls = _over_the_run(
            Stalls,
            record,
            worst.extra_us,
            FREEZE_GC if is_gc else LOOK_INTO_STALL,
            id="stall",
            ranks=affected_ranks({other.rank: stall.extra_us for other, stall in of_ranks}),
            place=Place.of_line(worst.where, worst.location, worst.stack),
            cause="gc_pause" if is_gc else None,
            count=max(worst.count, 1),
            steps=worst.steps,
            other_lines=[line for line in _main_lines(worst) if line != worst.where],
        )
        if stalls.share >= thresholds.MIN_GAIN and stalls.total_us >= MIN_STALL_US:
            yield stalls


def _joined_stalls(record: MonitorRecord) -> dict[str, Stall]:
    """Return a rank's stalls. One that has two lines, and was blamed now on one and now on the other, comes once."""
    joined: dict[str, Stall] = {}
    for key, stall in sorted(record.stalls.items(), key=lambda pair: -pair[1].extra_us):
        is_a_hang = stall.count <= 1 and any(hang.step in stall.steps for hang in record.hangs)
        if key == COMPILE_STALL or is_a_hang:
            continue
        for larger_key, larger in joined.items():
            have_both_lines = _has_much_in(stall, larger_key) and _has_much_in(larger, key)
            if have_both_lines or _take_turns(larger, stall):
                joined[larger_key] = _sum_of_stalls(larger, stall)
                break
        else:
            joined[key] = stall
    return joined


def _has_much_in(stall: Stall, function: str) -> bool:
    time_us = sum(line.extra_us for line in stall.lines if line.function == function)
    return time_us > 0 and time_us >= _MIN_LINE_SHARE * sum(line.extra_us for line in stall.lines)


def _take_turns(first: Stall, second: Stall) -> bool:
    """Return whether two like stalls have one period together, and none of their own.

    That is all that shows of a stall so short that each of its steps has only one sample.
    """
    if not (first.lines and second.lines and first.steps and second.steps):
        return False
    shorter_us, longer_us = sorted(stall.extra_us / max(stall.count, 1) for stall in (first, second))
    if longer_us > min(_MAX_RATIO_OF_LIKE_STALLS * shorter_us, _MAX_SHORT_STALL_US):
        return False
    # Each keeps only its latest steps.
    known_from = max((stall.steps[0] for stall in (first, second) if stall.count > len(stall.steps)), default=0)
    together = sorted(step for step in first.steps + second.steps if step >= known_from)
    return _has_a_period(together) and not _has_a_period(first.steps) and not _has_a_period(second.steps)


def _has_a_period(steps: list[int]) -> bool:
    gaps = [after - before for before, after in pairwise(steps)]
    return len(gaps) >= _MIN_REGULAR_GAPS and len(set(gaps)) == 1


def _sum_of_stalls(larger: Stall, smaller: Stall) -> Stall:
    return replace(
        larger,
        count=larger.count + smaller.count,
        extra_us=larger.extra_us + smaller.extra_us,
        steps=sorted(larger.steps + smaller.steps)[-max(len(larger.steps), len(smaller.steps), _MAX_LISTED_STEPS) :],
        lines=larger.lines + smaller.lines,
    )


def _main_lines(stall: Stall) -> list[str]:
    times_us = Counter[str]()
    for line in stall.lines:
        times_us[line.where] += round(line.extra_us)
    return [where for where, time_us in times_us.most_common() if time_us > _MIN_LINE_SHARE * times_us.total()]


def _interludes(records: list[MonitorRecord]) -> Iterator[Interludes]:
    for name in get_args(Interlude):
        timed = [record for record in records if name in record.timers and record.timers[name].count]
        if not timed:
            continue
        worst = max(timed, key=lambda record: record.timers[name].total)
        is_first_batch = name == "first_batch"
        interludes = _over_the_run(
            Interludes,
            worst,
            worst.timers[name].total,
            fix_for("interlude", name),
            id="data_loading" if is_first_batch else "stall",
            ranks=affected_ranks({record.rank: record.timers[name].total for record in timed}),
            place=_place_of_interlude(worst, name),
            cause=name,
            count=worst.timers[name].count,
            steps=worst.interlude_steps.get(name, []),
            restarts_workers=bool(is_first_batch and worst.spent and worst.spent.restarts_workers),
        )
        if interludes.share >= thresholds.MIN_COMMON_SHARE and interludes.total_us >= MIN_STALL_US:
            yield interludes


def _place_of_interlude(record: MonitorRecord, name: Interlude) -> Place | None:
    """Return the line that has most of an interlude's time on the job's wall clock."""
    activity = "evaluation" if name == "validation" else name
    parts = record.spent.parts if record.spent else []
    placed = [part for part in parts if part.activity == activity and part.where]
    if not placed:
        return None
    longest = max(placed, key=lambda part: part.seconds)
    return Place.of_line(longest.where, longest.location)


def find_recompiles(evidence: Evidence) -> Iterator[Problem]:
    """Find a function that is compiled again and again. At torch's limit that is over, and later steps gain nothing."""
    times_us = {
        record.rank: sum(function.recompile_us for function in record.compiled.functions)
        for record in evidence.records
        if record.compiled
    }
    worst = max(evidence.records, key=lambda record: times_us.get(record.rank, 0), default=None)
    function = worst.compiled.most_recompiled if worst and worst.compiled else None
    if worst is None or function is None or function.recompiles < _MIN_RECOMPILES or function.has_hit_limit:
        return
    slow_steps = worst.stalls.get(COMPILE_STALL)
    place = Place.of_line(function.where, function.location)
    if place is None and slow_steps:
        place = Place.of_line(slow_steps.where, slow_steps.location, slow_steps.stack)
    recompiles = _over_the_run(
        Recompiles,
        worst,
        times_us[worst.rank],
        compiling.fix_for_recompiles(worst.compiled),
        id="recompile",
        ranks=affected_ranks(times_us),
        place=place,
        cause="recompile",
        count=function.recompiles,
        steps=slow_steps.steps if slow_steps else [],
        function=function,
    )
    if recompiles.share >= thresholds.MIN_GAIN:
        yield recompiles


def find_slowdowns(evidence: Evidence) -> list[LastingSlowdown]:
    noticed = [(record, slowdown) for record in evidence.records for slowdown in record.slowdowns]
    noticed.sort(key=lambda pair: pair[1].step)
    episodes: list[list[tuple[MonitorRecord, Slowdown]]] = []
    first_step = 0
    for record, slowdown in noticed:
        is_ranks_next = bool(episodes) and any(other is record for other, _ in episodes[-1])
        if not episodes or is_ranks_next or slowdown.step - first_step > _SAME_SLOWDOWN_STEPS:
            episodes.append([])
            first_step = slowdown.step
        episodes[-1].append((record, slowdown))
    lasting = [episode for episode in episodes if any(slowdown.ended_step is None for _, slowdown in episode)]
    problems: list[LastingSlowdown] = []
    for problem in map(_lasting_slowdown, lasting):
        for index, earlier in enumerate(problems):
            if _is_at_the_same_place(earlier, problem):
                problems[index] = _sum_of_slowdowns(earlier, problem)
                break
        else:
            problems.append(problem)
    return problems[-_MAX_SLOWDOWNS:]


def _is_at_the_same_place(earlier: LastingSlowdown, later: LastingSlowdown) -> bool:
    if earlier.place is None or later.place is None:
        return earlier.place is later.place
    return earlier.place.where == later.place.where


def _sum_of_slowdowns(earlier: LastingSlowdown, later: LastingSlowdown) -> LastingSlowdown:
    """Join the slowdowns at one place. The monitor notes steady growth anew each time that it has added enough."""
    first = earlier.slowdown
    last = later.slowdown
    grew_us = first.grew_us + last.grew_us
    slowdown = replace(first, after_us=last.after_us, grew_us=min(grew_us, max(last.after_us - first.before_us, 0)))
    ranks = sorted({*earlier.ranks, *later.ranks})
    fix = FIND_WHAT_GROWS if earlier.place else UNDO_CHANGE
    problem = _problem_of_slowdown(slowdown, ranks, earlier.place, earlier.capture, fix)
    problem.rises = earlier.rises + 1
    return problem


def _lasting_slowdown(episode: list[tuple[MonitorRecord, Slowdown]]) -> LastingSlowdown:
    """Describe one slowdown from what each rank noticed of it. The ranks that only waited are not to blame."""
    blamed = [(record, slowdown) for record, slowdown in episode if slowdown.where and not slowdown.only_waited]
    record, worst = max(blamed or episode, key=lambda pair: pair[1].grew_us)
    min_growth_us = thresholds.AFFECTED_SHARE * worst.grew_us
    captured_step = next((start for start, _ in record.captures if start >= worst.step), None)
    return _problem_of_slowdown(
        worst,
        ranks=sorted({other.rank for other, slowdown in blamed if slowdown.grew_us >= min_growth_us}),
        place=Place.of_line(worst.where, worst.location) if blamed else None,
        capture=None if captured_step is None else CAPTURE_NAME.format(run=record.run, step=captured_step),
        fix=UNDO_CHANGE,
    )


def _problem_of_slowdown(
    slowdown: Slowdown, ranks: list[int], place: Place | None, capture: str | None, fix: Fix
) -> LastingSlowdown:
    lost_us = max(slowdown.after_us - slowdown.before_us, 0)
    return LastingSlowdown(
        id="slowdown",
        ranks=ranks,
        share=lost_us / max(slowdown.after_us, 1),
        fix=fix,
        time_us=lost_us,
        place=place,
        gain=_gain(lost_us, fix),
        slowdown=slowdown,
        capture=capture,
    )


S = TypeVar("S", bound=Stalls)


def _over_the_run(kind: type[S], record: MonitorRecord, total_us: float, fix: Fix, **facts: Any) -> S:
    """Make a problem of this kind, whose time is set against all of that rank's steps, counted or not."""
    per_step_us = total_us / max(sum(stretch.steps for stretch in record.stretches), 1)
    run_us = max(sum(stretch.total_us for stretch in record.stretches), 1)
    return kind(
        share=min(total_us / run_us, 1),
        fix=fix,
        time_us=per_step_us,
        gain=_gain(per_step_us, fix),
        total_us=total_us,
        **facts,
    )


def _gain(time_us: float, fix: Fix) -> Gain:
    """All ranks stand still during a stall, so no other chain can take over, and a replay would add nothing."""
    low_us, likely_us, high_us = (time_us * (1 - kept) for kept in fix.kept)
    return Gain(likely_us=likely_us, low_us=low_us, high_us=high_us, with_others_us=likely_us)


def affected_ranks(times_us: dict[int, float]) -> list[int]:
    """Return the ranks that have nearly as much of the time as the worst."""
    min_us = thresholds.AFFECTED_SHARE * max(times_us.values())
    return [rank for rank, time_us in times_us.items() if time_us >= min_us]


def _how_often(steps: list[int]) -> str:
    if not steps:
        return "once"
    if len(steps) == 1:
        return f"once, in step {steps[0]}"
    gaps = [after - before for before, after in pairwise(steps)]
    usual_gap = sorted(gaps)[len(gaps) // 2]
    is_regular = gaps.count(usual_gap) > len(gaps) / 2
    return f"{'every' if is_regular else 'about every'} {counted(usual_gap, 'step')}"


def _listed(steps: list[int]) -> str:
    return ", ".join(map(str, steps[-_MAX_LISTED_STEPS:]))
