"""
Run rounds until the answer is clear or the time is up, and then look for the reason.

A comparison of jobs, for a terminal and for a pull request.

What the rounds of a comparison show.
"""

import math
import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from statistics import fmean, median

from msgspec import Struct
from rich.console import Console

from profiler.analysis.diff import Change, diff_captures
from profiler.analysis.loading.collect import analyse
from profiler.bench.jobs.launch import Command
from profiler.bench.jobs.rounds import Rounds, Timing
from profiler.bench.jobs.user_files import UserFiles
from profiler.common.errors import ProfilerError
from profiler.common.statistics import (
    CONFIDENCE,
    MAX_ALIKE,
    MIN_DIFFERENCE,
    Interval,
    LatencyStats,
    interval_of_mean,
    latency_stats,
    shared_risk,
)
from profiler.common.units import duration, size
from profiler.report.console import new_table, say, strip_control_codes

MIN_LAUNCHES = 5
# Each look at the intervals is a chance to be wrong. The looks after each round share this part of the risk, and the
# look when the time is up has the rest. So the confidence holds wherever the comparison stops.
_SHARE_OF_EARLY_LOOKS = 0.4
# Mixed precision and fused kernels move a loss by less than this.
_LOSS_TOLERANCE = 0.01
_TIMES_OWN_SPREAD = 5


class Losses(Struct):
    verdict: str
    """`agree`, `differ`, `unseeded` if the launches of one command differ as much, or `unseen`."""
    largest_difference: float | None = None
    """As a share of the baseline's largest loss."""
    step: int | None = None
    """Where that is."""


class JobResult(Struct, kw_only=True):
    name: str
    latency: LatencyStats
    """Of its timed steps."""
    ratio: float
    """Its mean step over the first command's. `low` and `high` bound it."""
    low: float
    high: float
    verdict: str
    """`baseline`, `faster`, `slower`, `no difference`, or `cannot tell` if the interval is too wide for that."""
    start_up_seconds: float
    """From the launch until the first step had ended."""
    peak_host_bytes: int
    peak_device_bytes: int | None
    first_losses: list[float | None]
    losses: Losses | None
    """Against the baseline's."""
    causes: list[Change] = []
    """With `places`, what changed most between a capture of the baseline and one of this job."""
    places: list[Change] = []


class JobComparison(Struct, kw_only=True):
    results: dict[str, JobResult]
    launches: int
    """Of each command."""
    timed_steps: tuple[int, int]
    """The first and the last that any launch timed."""
    confidence: float = CONFIDENCE
    warnings: list[str] = []


def judge_rounds(names: Sequence[str], rounds: Sequence[Sequence[Timing]], is_last_look: bool) -> JobComparison:
    count, by_command = len(rounds), list(zip(*rounds, strict=True))
    # Over all counts from MIN_LAUNCHES on, the early shares add up to 1.
    early_share = (MIN_LAUNCHES - 1) / (count * (count - 1))
    share = 1 - _SHARE_OF_EARLY_LOOKS if is_last_look else _SHARE_OF_EARLY_LOOKS * early_share
    risk, baseline = share * shared_risk(len(names) - 1), by_command[0]
    results = {}
    for name, own in zip(names, by_command, strict=True):
        interval = interval_of_mean([fmean(b.steps) / fmean(a.steps) for a, b in zip(baseline, own, strict=True)], risk)
        if own is not baseline:
            old, new = (min(max(timing.head_start for timing in side), 0.5) for side in (baseline, own))
            interval = Interval(interval.low * (1 - old), interval.ratio, interval.high / (1 - new))
        results[name] = JobResult(
            name=name,
            latency=latency_stats(seconds for timing in own for seconds in timing.steps),
            ratio=interval.ratio,
            low=interval.low,
            high=interval.high,
            verdict="baseline" if own is baseline else _verdict(interval),
            start_up_seconds=round(median(timing.start_up_seconds for timing in own), 3),
            peak_host_bytes=max(timing.peak_host_bytes for timing in own),
            peak_device_bytes=max(timing.peak_device_bytes or 0 for timing in own) or None,
            first_losses=max((timing.losses for timing in own), key=len),
            losses=None
            if own is baseline
            else compare_losses(*([one.losses for one in side] for side in (baseline, own))),
        )
    timings = [timing for own in by_command for timing in own]
    steps = min(one.first_step for one in timings), max(one.first_step + len(one.steps) - 1 for one in timings)
    warnings = [
        f"`{name}` runs its own code on other threads, whose reads go on between its turns. So it can look up to "
        f"{share:.0%} faster than it is, and the interval is widened by that."
        for name, own in zip(names, by_command, strict=True)
        if (share := max(timing.head_start for timing in own)) >= MIN_DIFFERENCE
    ]
    return JobComparison(results=results, launches=count, timed_steps=steps, warnings=warnings)


def is_clear(result: JobResult) -> bool:
    """More launches would not change what a user makes of it."""
    interval = Interval(result.low, result.ratio, result.high)
    return interval.is_within(0.02) or math.log(result.high / result.ratio) < abs(math.log(result.ratio)) / 2


def compare_losses(before: list[list[float | None]], after: list[list[float | None]]) -> Losses:
    """Each has the first losses of each of its launches."""
    steps = []
    for step in range(max(map(len, before))):
        old, new = (
            [loss for one in side for loss in one[step : step + 1] if loss is not None] for side in (before, after)
        )
        if old and new:
            if all(map(math.isfinite, old)) != all(map(math.isfinite, new)):
                return Losses("differ", None, step)
            steps += [(step, old, new)] * all(map(math.isfinite, old))
    if not steps:
        return Losses("unseen")
    scale = max(abs(fmean(old)) for _, old, _ in steps) or 1.0
    difference, step = max((abs(fmean(new) - fmean(old)) / scale, step) for step, old, new in steps)
    spread = max(max(side) - min(side) for _, *sides in steps for side in sides) / scale
    if difference > max(_LOSS_TOLERANCE, _TIMES_OWN_SPREAD * spread):
        return Losses("differ", difference, step)
    return Losses("agree" if max(difference, spread) <= _LOSS_TOLERANCE else "unseeded", difference, step)


def _verdict(interval: Interval) -> str:
    is_too_wide = interval.verdict == "no difference" and not interval.is_within(MAX_ALIKE)
    return "cannot tell" if is_too_wide else interval.verdict


def render(comparison: JobComparison, console: Console) -> None:
    for line in _verdicts(comparison):
        say(console, line, "bold")
    console.print()
    headers, *rows = _table(comparison)
    console.print(new_table(headers, rows))
    console.print()
    for line in _details(comparison):
        say(console, line)


def markdown(comparison: JobComparison) -> str:
    headers, *rows = _table(comparison)
    table = [headers, ["---"] * len(headers), *([_escaped(cell) for cell in row] for row in rows)]
    parts = [
        *map(_escaped, _verdicts(comparison)),
        "\n".join(f"| {' | '.join(row)} |" for row in table),
        "\n".join(f"- {_escaped(line)}" for line in (*_details(comparison), *comparison.warnings)),
    ]
    return "\n\n".join(parts)


def change_of(result: JobResult) -> str:
    low, ratio, high = (f"{value - 1:+.1%}" for value in (result.low, result.ratio, result.high))
    return f"{ratio} ({low} to {high})"


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~@$!])", r"\\\1", strip_control_codes(text))


def _label(number: int) -> str:
    return chr(ord("A") + number) if number < 26 else f"Job {number + 1}"


def _verdicts(comparison: JobComparison) -> list[str]:
    lines = []
    for number, result in list(enumerate(comparison.results.values()))[1:]:
        label, change = _label(number), f"its step changes by {change_of(result)}"
        if result.verdict == "cannot tell":
            line = f"It cannot be told whether {label} differs from A: {change}. Give more --seconds."
        elif result.verdict == "no difference":
            line = f"{label} shows no difference in speed from A: {change}."
        else:
            line = f"{label} is {result.verdict} than A: {change}."
        computes_something_else = result.losses and result.losses.verdict == "differ"
        lines.append(line + " But it computes something else." * bool(computes_something_else))
    return lines


def _table(comparison: JobComparison) -> list[list[str]]:
    results = list(comparison.results.values())
    has_device = any(result.peak_device_bytes for result in results)
    change = f"Change ({comparison.confidence:.0%} interval)"
    rows = [["Command", "Step", change, "Start-up", "Peak memory", *["Peak device memory"] * has_device]]
    for number, result in enumerate(results):
        rows.append(
            [
                f"{_label(number)}: {result.name}",
                duration(result.latency.mean_ms * 1e3),
                change_of(result) if number else "",
                duration(result.start_up_seconds * 1e6),
                size(result.peak_host_bytes),
                *[size(result.peak_device_bytes or 0)] * has_device,
            ]
        )
    return rows


def _details(comparison: JobComparison) -> list[str]:
    first, last = comparison.timed_steps
    lines = [f"Each was launched {comparison.launches} times, and timed between steps {first} and {last}."]
    for number, result in enumerate(comparison.results.values()):
        if result.losses:
            lines.append(_losses(_label(number), result.losses))
        lines += [
            f"In the captures, {_label(number)} spends {duration(abs(one.change_us))} a step "
            f"{'more' if one.change_us > 0 else 'less'} in {one.name}."
            for one in (*result.causes, *result.places)
        ]
        if result.verdict in ("faster", "slower") and not (result.causes or result.places):
            lines.append(f"Short captures of each do not show why {_label(number)} is {result.verdict}.")
    return lines


def _losses(label: str, losses: Losses) -> str:
    share = "" if losses.largest_difference is None else f" by {losses.largest_difference:.2%}"
    return {
        "agree": f"The first losses of {label} and A agree. They differ{share} at most.",
        "differ": f"The first losses of {label} and A differ{share}, in step {losses.step}.",
        "unseeded": f"Whether {label} computes the same as A cannot be told: the losses differ from launch to launch. "
        "Set a seed in both.",
        "unseen": f"Whether {label} computes the same as A was not checked: backward() got no finite loss.",
    }[losses.verdict]


_MAX_REASONS, _MIN_SHARE_OF_THE_CHANGE = 3, 0.2


def compare_jobs(
    commands: Sequence[Command],
    seconds: float,
    seed: int,
    files: UserFiles | None,
    captures_folder: str,
    is_decided: Callable[[JobResult], bool],
    tell: Callable[[str], None],
) -> JobComparison:
    """The first command is the baseline. Raises ProfilerError if one fails, or makes too few steps."""
    names, runner, rounds = [command.name for command in commands], Rounds(commands, seed, files, tell), []
    began = time.monotonic()
    while True:
        rounds.append(runner.run())
        spent, count = time.monotonic() - began, len(rounds)
        paces = ", ".join(f"{sum(one.steps) / len(one.steps) * 1e3:.4g}" for one in rounds[-1])
        tell(f"Launch {count} of each, after {spent:.0f} s: {paces} ms a step.")
        if count >= MIN_LAUNCHES:
            is_time_up = spent + spent / count > seconds
            comparison = judge_rounds(names, rounds, is_last_look=is_time_up)
            if is_time_up or all(map(is_decided, list(comparison.results.values())[1:])):
                break
    if runner.why_apart:
        comparison.warnings.append(f"{runner.why_apart} They were launched alternately, so the interval is wider.")
    try:
        _explain(comparison, commands, runner, captures_folder, tell)
    except (ProfilerError, OSError) as error:
        comparison.warnings.append(f"The captures that would say why have failed. {error}")
    return comparison


def _explain(
    comparison: JobComparison, commands: Sequence[Command], runner: Rounds, folder: str, tell: Callable[[str], None]
) -> None:
    results = list(comparison.results.values())
    changed = [number for number, result in enumerate(results) if result.verdict in ("faster", "slower")]
    if not changed:
        return
    tell("Capturing a few steps of each, to see why.")
    os.makedirs(folder, exist_ok=True)
    # A folder of its own keeps these apart from an earlier comparison's.
    folder = tempfile.mkdtemp(prefix="compare-", dir=os.path.abspath(folder))
    folders = {commands[number]: os.path.join(folder, f"command{number + 1}") for number in (0, *changed)}
    runner.capture(folders, results[0].latency.mean_ms / 1e3)
    baseline, *others = (
        sorted(analyse(own).captures, key=lambda one: one.ranks[0].origin_ns) for own in folders.values()
    )
    for number, captures in zip(changed, others, strict=True):
        result, diffs = results[number], list(map(diff_captures, baseline, captures))
        change_us = (result.ratio - 1) * results[0].latency.mean_ms * 1e3
        result.causes = _reasons([diff.causes for diff in diffs], change_us)
        result.places = _reasons([diff.places for diff in diffs], change_us)


def _reasons(by_pair: list[list[Change]], change_us: float) -> list[Change]:
    """Those that point the same way as the step's change in every pair of captures, and are a good part of it."""
    reasons = []
    for name in {change.name for change in by_pair[0]}:
        own = sorted((one for changes in by_pair for one in changes if one.name == name), key=lambda one: one.change_us)
        if len(own) == len(by_pair) and min(one.change_us / change_us for one in own) >= _MIN_SHARE_OF_THE_CHANGE:
            reasons.append(own[len(own) // 2])
    return sorted(reasons, key=lambda one: -abs(one.change_us))[:_MAX_REASONS]
