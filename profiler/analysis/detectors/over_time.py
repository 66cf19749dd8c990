"""What only a whole run shows: stalls that recur, and lasting slowdowns. They lie outside the usual step."""

from collections import defaultdict
from collections.abc import Iterator

from profiler.analysis import thresholds
from profiler.analysis.detectors.compiling import fix_for_recompiles
from profiler.analysis.detectors.fixes import KEPT
from profiler.analysis.problems import Gain, LastingSlowdown, Stalls
from profiler.analysis.rank_summary import Place
from profiler.records.monitor_record import COMPILE_STALL, GC_STALL, MonitorRecord, Slowdown, Stall
from profiler.storage.layout import CAPTURE_NAME

_INTERLUDE_FIX = {
    "checkpoint": "save_in_background",
    "validation": "validate_less_often",
    "first_batch": "persistent_workers",
}
_MAX_SLOWDOWNS = 3


def find_stalls(records: list[MonitorRecord]) -> list[Stalls]:
    by_place: defaultdict[str, list[tuple[MonitorRecord, Stall]]] = defaultdict(list)
    for record in records:
        for function, stall in record.stalls.items():
            if function != COMPILE_STALL and (
                stall.count > 1 or not any(hang.step in stall.steps for hang in record.hangs)
            ):
                by_place[function].append((record, stall))
    found = []
    for function, own in by_place.items():
        record, worst = max(own, key=lambda pair: pair[1].extra_us)
        ranks = [one.rank for one, stall in own if stall.extra_us >= thresholds.AFFECTED_SHARE * worst.extra_us]
        cause, fix = ("gc_pause", "freeze_gc") if function == GC_STALL else (None, "run_less_often")
        stalls = _stalls(record, ranks, worst.extra_us, worst.count, worst.steps, cause, fix)
        stalls.place = Place.of_line(worst.line, worst.stack)
        if stalls.share >= thresholds.MIN_GAIN and stalls.total_us >= thresholds.MIN_STALL_US:
            found.append(stalls)
    for interlude in _interludes(records):
        # In a plain loop, a checkpoint is also a slow step, which has its line.
        same = [
            one
            for one in found
            if one.cause is None and set(one.steps) & set(interlude.steps) and one.share <= 1.25 * interlude.share
        ]
        interlude.place = same[0].place if same else interlude.place
        found = [one for one in found if one not in same[:1]] + [interlude]
    return found


def find_recompiles(records: list[MonitorRecord]) -> Stalls | None:
    """One recompile is usual: torch makes a shape dynamic only once it has seen it change.

    At the limit the recompiles are over, so their time is no gain for later steps.
    """
    times = {one.rank: sum(own.recompile_us for own in one.compiled.functions) for one in records if one.compiled}
    record = max(records, key=lambda one: times.get(one.rank, 0))
    function = record.compiled.most_recompiled if record.compiled else None
    if function is None or function.recompiles < 2 or function.has_hit_limit:
        return None
    ranks = [rank for rank, time in times.items() if time >= thresholds.AFFECTED_SHARE * times[record.rank]]
    slow, fix = record.stalls.get(COMPILE_STALL), fix_for_recompiles(record.compiled)
    stalls = _stalls(
        record, ranks, times[record.rank], function.recompiles, slow.steps if slow else [], "recompile", fix
    )
    stalls.id, stalls.function = "recompile", function
    stalls.place = (
        Place.of_line(slow.line, slow.stack) if slow and not function.where else Place.of_line(function.where)
    )
    return stalls if stalls.share >= thresholds.MIN_GAIN else None


def _interludes(records: list[MonitorRecord]) -> Iterator[Stalls]:
    """These are mostly no slow steps, but they cost the run all the same."""
    for name, fix in _INTERLUDE_FIX.items():
        if timed := [record for record in records if name in record.timers and record.timers[name].count]:
            record = max(timed, key=lambda one: one.timers[name].total)
            worst = record.timers[name]
            ranks = [one.rank for one in timed if one.timers[name].total >= thresholds.AFFECTED_SHARE * worst.total]
            steps = record.interlude_steps.get(name, [])
            stalls = _stalls(record, ranks, worst.total, worst.count, steps, name, fix)
            parts = (
                [
                    one
                    for one in record.spent.parts
                    if one.activity == name.replace("validation", "evaluation") and one.where
                ]
                if record.spent
                else []
            )
            stalls.place = Place.of_line(max(parts, key=lambda part: part.seconds).where) if parts else None
            if name == "first_batch":
                stalls.id, stalls.restarts_workers = (
                    "data_loading",
                    bool(record.spent and record.spent.restarts_workers),
                )
            if stalls.share >= thresholds.MIN_COMMON_SHARE and stalls.total_us >= thresholds.MIN_STALL_US:
                yield stalls


def _stalls(
    record: MonitorRecord, ranks: list[int], total_us: float, count: int, steps: list[int], cause: str | None, fix: str
) -> Stalls:
    """Set against all of that rank's steps, counted or not."""
    each_step = total_us / max(sum(one.steps for one in record.stretches), 1)
    return Stalls(
        id="stall",
        ranks=ranks,
        share=min(total_us / max(sum(one.total_us for one in record.stretches), 1), 1),
        time_us=each_step,
        cause=cause,
        fix=fix,
        gain=_gain(each_step, fix),
        count=max(count, 1),
        total_us=total_us,
        steps=steps,
    )


def _gain(time_us: float, fix: str) -> Gain:
    """All ranks stand still meanwhile, so no other chain can take over and a replay would add nothing."""
    low, likely, high = (time_us * (1 - kept) for kept in KEPT[fix])
    return Gain(likely_us=likely, low_us=low, high_us=high, with_others_us=likely)


def find_slowdowns(records: list[MonitorRecord]) -> list[LastingSlowdown]:
    episodes: list[list[tuple[MonitorRecord, Slowdown]]] = []
    for pair in sorted(((one, own) for one in records for own in one.slowdowns), key=lambda pair: pair[1].step):
        if not episodes or pair[1].step - episodes[-1][0][1].step > thresholds.SAME_SLOWDOWN_STEPS:
            episodes.append([])
        episodes[-1].append(pair)
    lasting = [episode for episode in episodes if any(own.ended_step is None for _, own in episode)]
    return [_slowdown(episode) for episode in lasting[-_MAX_SLOWDOWNS:]]


def _slowdown(episode: list[tuple[MonitorRecord, Slowdown]]) -> LastingSlowdown:
    owners = [(record, own) for record, own in episode if own.where and not own.only_waited]
    record, worst = max(owners or episode, key=lambda pair: pair[1].grew_us)
    window = next((window for window in record.captures if window[0] >= worst.step), None)
    lost = max(worst.after_us - worst.before_us, 0)
    return LastingSlowdown(
        id="slowdown",
        ranks=sorted({one.rank for one, own in owners if own.grew_us >= thresholds.AFFECTED_SHARE * worst.grew_us}),
        share=lost / max(worst.after_us, 1),
        time_us=lost,
        place=Place.of_line(worst.where) if owners else None,
        fix="undo_change",
        gain=_gain(lost, "undo_change"),
        slowdown=worst,
        capture=CAPTURE_NAME.format(run=record.run, step=window[0]) if window else None,
    )
