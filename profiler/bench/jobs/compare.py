"""Compare whole jobs: run rounds until the answer is clear or the time is up, look for its reason, and show it.

The first command is the baseline. Each round gives one ratio of step times for each other command, and the verdict
comes from a confidence interval over those ratios. The result is shown in a terminal, or as Markdown for a pull
request.
"""

import math
import os
import re
import string
import tempfile
import time
from collections.abc import Callable, Sequence
from statistics import fmean, median
from typing import Literal, NamedTuple, cast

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
from profiler.records.step_on import STEP_ENDS
from profiler.report.console import new_table, say, strip_control_codes

JobVerdict = Literal["baseline", "faster", "slower", "no difference", "cannot tell"]
LossVerdict = Literal["agree", "differ", "unseeded", "unseen"]

MIN_LAUNCHES = 5
# Each look at the intervals is a chance to be wrong. The looks after each round share this part of the risk, and the
# look when the time is up has the rest. So the confidence holds wherever the comparison stops.
_RISK_SHARE_OF_EARLY_LOOKS = 0.4
# A job's head start widens the interval by no more than this share.
_MAX_HEAD_START = 0.5
# An answer is clear if its whole interval is this close to 1, or if its margin is below this share of the change.
_CLEARLY_ALIKE = 0.02
_CLEAR_MARGIN_SHARE = 0.5
# Mixed precision and fused kernels move a loss by less than this share.
_LOSS_TOLERANCE = 0.01
# Losses differ only if they are this many times as far apart as those of one command's own launches.
_MIN_DIFFERENCE_OVER_SPREAD = 5
# At most this many causes, and as many places, are named. Each must make up this share of the step's change.
_MAX_REASONS = 3
_MIN_SHARE_OF_THE_CHANGE = 0.2
_MARKDOWN_SPECIAL_CHARACTER = re.compile(r"([\\`*_\[\]<>|&#~@$!])")


class Losses(Struct):
    """How a job's first losses compare with the baseline's."""

    verdict: LossVerdict
    """It is `unseeded` if the launches of one command differ as much, and `unseen` if no finite loss was read."""
    largest_difference: float | None = None
    """It is given as a share of the baseline's largest loss."""
    step: int | None = None
    """The step with that difference."""


class JobResult(Struct, kw_only=True):
    """The result for one of the compared commands."""

    name: str
    latency: LatencyStats
    """The statistics of its timed steps."""
    ratio: float
    """Its mean step over the first command's. `low` and `high` bound it."""
    low: float
    high: float
    verdict: JobVerdict
    """It is `cannot tell` if the interval is too wide to say `no difference`."""
    start_up_seconds: float
    """The time from the launch until the first step had ended."""
    peak_host_bytes: int
    peak_device_bytes: int | None
    first_losses: list[float | None]
    losses: Losses | None
    """How they compare with the baseline's. The baseline itself has None."""
    causes: list[Change] = []
    """With `places`, this is what changed most between a capture of the baseline and one of this job."""
    places: list[Change] = []


class JobComparison(Struct, kw_only=True):
    """The result for each command, by name, with the baseline first. `--json` prints this."""

    results: dict[str, JobResult]
    launches: int
    """How often each command was launched."""
    timed_steps: tuple[int, int]
    """The first and the last step that any launch timed."""
    confidence: float = CONFIDENCE
    warnings: list[str] = []


class _StepLosses(NamedTuple):
    """The losses of one step, from each launch that had one."""

    step: int
    before: list[float]
    after: list[float]


def compare_jobs(
    commands: Sequence[Command],
    seconds: float,
    seed: int,
    files: UserFiles | None,
    captures_folder: str,
    is_decided: Callable[[JobResult], bool],
    tell: Callable[[str], None],
) -> JobComparison:
    """Compare each command with the first, until all results are decided or about `seconds` have passed.

    `tell` is given lines about the progress. Raises ProfilerError if a command fails, or makes too few steps.
    """
    names = [command.name for command in commands]
    runner = Rounds(commands, seed, files, tell)
    rounds: list[list[Timing]] = []
    start = time.monotonic()
    while True:
        timings = runner.run()
        rounds.append(timings)
        spent_seconds = time.monotonic() - start
        step_times = ", ".join(f"{sum(timing.steps) / len(timing.steps) * 1e3:.4g}" for timing in timings)
        tell(f"Launch {len(rounds)} of each, after {spent_seconds:.0f} s: {step_times} ms a step.")
        if len(rounds) < MIN_LAUNCHES:
            continue
        round_seconds = spent_seconds / len(rounds)
        is_time_up = spent_seconds + round_seconds > seconds
        comparison = judge_rounds(names, rounds, is_last_look=is_time_up)
        _baseline, *others = comparison.results.values()
        if is_time_up or all(map(is_decided, others)):
            break
    if reason := runner.reason_to_alternate:
        comparison.warnings.append(f"{reason} They were launched alternately, so the interval is wider.")
    try:
        _explain(comparison, commands, runner, captures_folder, tell)
    except (ProfilerError, OSError) as error:
        comparison.warnings.append(f"The captures that would say why have failed. {error}")
    return comparison


# The verdict.


def judge_rounds(names: Sequence[str], rounds: Sequence[Sequence[Timing]], is_last_look: bool) -> JobComparison:
    """Return what the rounds so far show. Each round has one timing for each name."""
    timings_by_command = list(zip(*rounds, strict=True))
    risk = _share_of_risk(len(rounds), is_last_look) * shared_risk(len(names) - 1)
    results = {}
    warnings = []
    for name, timings in zip(names, timings_by_command, strict=True):
        results[name] = _judge_command(name, timings, timings_by_command[0], risk)
        if (step_on := timings[0].step_on) and step_on != "optimizer":
            warnings.append(f"Each timed step of `{name}` ends with {STEP_ENDS[step_on]}. --step-on chooses another.")
        head_start = _largest_head_start(timings)
        if head_start >= MIN_DIFFERENCE:
            warnings.append(
                f"`{name}` runs its own code on other threads, whose reads go on between its turns. So it can look up "
                f"to {head_start:.0%} faster than it is, and the interval is widened by that."
            )
    all_timings = [timing for timings in rounds for timing in timings]
    first_step = min(timing.first_step for timing in all_timings)
    last_step = max(timing.first_step + len(timing.steps) - 1 for timing in all_timings)
    return JobComparison(results=results, launches=len(rounds), timed_steps=(first_step, last_step), warnings=warnings)


def is_clear(result: JobResult) -> bool:
    """Return whether more launches would not change what a user makes of the result."""
    if Interval(result.low, result.ratio, result.high).is_within(_CLEARLY_ALIKE):
        return True
    margin = math.log(result.high / result.ratio)
    change = abs(math.log(result.ratio))
    return margin < change * _CLEAR_MARGIN_SHARE


def compare_losses(before: list[list[float | None]], after: list[list[float | None]]) -> Losses:
    """Return whether two commands compute the same. Each argument has the first losses of each of its launches."""
    steps = []
    for step in range(max(map(len, before))):
        losses = _StepLosses(step, _losses_in_step(before, step), _losses_in_step(after, step))
        if not losses.before or not losses.after:
            continue
        is_finite_before = all(map(math.isfinite, losses.before))
        is_finite_after = all(map(math.isfinite, losses.after))
        if is_finite_before != is_finite_after:
            return Losses("differ", None, step)
        if is_finite_before:
            steps.append(losses)
    if not steps:
        return Losses("unseen")

    scale = max(abs(fmean(losses.before)) for losses in steps) or 1.0
    differences = [(abs(fmean(losses.after) - fmean(losses.before)) / scale, losses.step) for losses in steps]
    difference, step = max(differences)
    spread = max(_spread_between_launches(losses) for losses in steps) / scale
    if difference > max(_LOSS_TOLERANCE, _MIN_DIFFERENCE_OVER_SPREAD * spread):
        return Losses("differ", difference, step)
    if max(difference, spread) <= _LOSS_TOLERANCE:
        return Losses("agree", difference, step)
    return Losses("unseeded", difference, step)


def _share_of_risk(round_count: int, is_last_look: bool) -> float:
    """Return the share of the whole risk that this look at the intervals may take."""
    if is_last_look:
        return 1 - _RISK_SHARE_OF_EARLY_LOOKS
    # Over all counts from MIN_LAUNCHES on, these shares add up to 1.
    share_among_early_looks = (MIN_LAUNCHES - 1) / (round_count * (round_count - 1))
    return _RISK_SHARE_OF_EARLY_LOOKS * share_among_early_looks


def _judge_command(name: str, timings: Sequence[Timing], baseline: Sequence[Timing], risk: float) -> JobResult:
    ratios = [fmean(after.steps) / fmean(before.steps) for before, after in zip(baseline, timings, strict=True)]
    interval = interval_of_mean(ratios, risk)
    verdict: JobVerdict = "baseline"
    losses = None
    if timings is not baseline:
        interval = _widen_by_head_starts(interval, timings, baseline)
        verdict = _verdict_of(interval)
        losses = compare_losses([timing.losses for timing in baseline], [timing.losses for timing in timings])
    return JobResult(
        name=name,
        latency=latency_stats(seconds for timing in timings for seconds in timing.steps),
        ratio=interval.ratio,
        low=interval.low,
        high=interval.high,
        verdict=verdict,
        start_up_seconds=round(median(timing.start_up_seconds for timing in timings), 3),
        peak_host_bytes=max(timing.peak_host_bytes for timing in timings),
        peak_device_bytes=max(timing.peak_device_bytes or 0 for timing in timings) or None,
        first_losses=max((timing.losses for timing in timings), key=len),
        losses=losses,
    )


def _widen_by_head_starts(interval: Interval, timings: Sequence[Timing], baseline: Sequence[Timing]) -> Interval:
    """Return the interval, widened by how much faster each of the two commands may have looked than it is."""
    baseline_head_start = min(_largest_head_start(baseline), _MAX_HEAD_START)
    head_start = min(_largest_head_start(timings), _MAX_HEAD_START)
    return Interval(interval.low * (1 - baseline_head_start), interval.ratio, interval.high / (1 - head_start))


def _largest_head_start(timings: Sequence[Timing]) -> float:
    return max(timing.head_start for timing in timings)


def _verdict_of(interval: Interval) -> JobVerdict:
    if interval.verdict == "no difference" and not interval.is_within(MAX_ALIKE):
        return "cannot tell"
    return cast(JobVerdict, interval.verdict)


def _losses_in_step(launches: list[list[float | None]], step: int) -> list[float]:
    losses = [first_losses[step] for first_losses in launches if step < len(first_losses)]
    return [loss for loss in losses if loss is not None]


def _spread_between_launches(losses: _StepLosses) -> float:
    spread_before = max(losses.before) - min(losses.before)
    spread_after = max(losses.after) - min(losses.after)
    return max(spread_before, spread_after)


def _has_changed(result: JobResult) -> bool:
    return result.verdict in ("faster", "slower")


# The reason.


def _explain(
    comparison: JobComparison,
    commands: Sequence[Command],
    runner: Rounds,
    captures_folder: str,
    tell: Callable[[str], None],
) -> None:
    """Capture the baseline and each job that is faster or slower, and fill in that job's `causes` and `places`."""
    results = list(comparison.results.values())
    changed_indexes = [index for index, result in enumerate(results) if _has_changed(result)]
    if not changed_indexes:
        return
    tell("Capturing a few steps of each, to see why.")
    os.makedirs(captures_folder, exist_ok=True)
    # A folder of its own keeps these captures apart from an earlier comparison's.
    parent = tempfile.mkdtemp(prefix="compare-", dir=os.path.abspath(captures_folder))
    folders = {commands[index]: os.path.join(parent, f"command{index + 1}") for index in (0, *changed_indexes)}
    baseline_ms = results[0].latency.mean_ms
    runner.capture(folders, baseline_ms / 1e3)

    captures_by_command = []
    for folder in folders.values():
        captures = analyse(folder).captures
        captures_by_command.append(sorted(captures, key=lambda capture: capture.ranks[0].origin_ns))
    baseline_captures, *changed_captures = captures_by_command
    for index, captures in zip(changed_indexes, changed_captures, strict=True):
        result = results[index]
        diffs = [diff_captures(before, after) for before, after in zip(baseline_captures, captures, strict=False)]
        step_change_us = (result.ratio - 1) * baseline_ms * 1e3
        result.causes = _find_reasons([diff.causes for diff in diffs], step_change_us)
        result.places = _find_reasons([diff.places for diff in diffs], step_change_us)


def _find_reasons(changes_by_pair: list[list[Change]], step_change_us: float) -> list[Change]:
    """Return the changes that, in every pair of captures, point the same way as the step's and are a good part of it.

    Each is given as it was in the median pair.
    """
    all_changes = [change for changes in changes_by_pair for change in changes]
    reasons = []
    for name in {change.name for change in changes_by_pair[0]}:
        changes = [change for change in all_changes if change.name == name]
        if len(changes) != len(changes_by_pair):
            continue
        smallest_share = min(change.change_us / step_change_us for change in changes)
        if smallest_share >= _MIN_SHARE_OF_THE_CHANGE:
            changes.sort(key=lambda change: change.change_us)
            reasons.append(changes[len(changes) // 2])
    reasons.sort(key=lambda change: -abs(change.change_us))
    return reasons[:_MAX_REASONS]


# Showing the result.


def render(comparison: JobComparison, console: Console) -> None:
    """Print the comparison in a terminal. Its warnings are left to the caller."""
    for line in _verdict_lines(comparison):
        say(console, line, "bold")
    console.print()
    headers, rows = _table(comparison)
    console.print(new_table(headers, rows))
    console.print()
    for line in _detail_lines(comparison):
        say(console, line)


def markdown(comparison: JobComparison) -> str:
    """Return the comparison, with its warnings, as Markdown for a pull request."""
    headers, rows = _table(comparison)
    table_lines = [_markdown_row(headers), _markdown_row(["---"] * len(headers))]
    for row in rows:
        table_lines.append(_markdown_row([_escape_markdown(cell) for cell in row]))
    notes = _detail_lines(comparison) + comparison.warnings
    paragraphs = [_escape_markdown(line) for line in _verdict_lines(comparison)]
    paragraphs.append("\n".join(table_lines))
    paragraphs.append("\n".join(f"- {_escape_markdown(note)}" for note in notes))
    return "\n\n".join(paragraphs)


def format_change(result: JobResult) -> str:
    """Return the change of the step with its interval, such as "-12.0% (-13.1% to -10.9%)"."""
    return f"{result.ratio - 1:+.1%} ({result.low - 1:+.1%} to {result.high - 1:+.1%})"


def _markdown_row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\1", strip_control_codes(text))


def _label(index: int) -> str:
    """Return the short name of the command at this position. The baseline is A."""
    if index < len(string.ascii_uppercase):
        return string.ascii_uppercase[index]
    return f"Job {index + 1}"


def _verdict_lines(comparison: JobComparison) -> list[str]:
    _baseline, *others = comparison.results.values()
    lines = []
    for index, result in enumerate(others, start=1):
        label = _label(index)
        change = f"its step changes by {format_change(result)}"
        if result.verdict == "cannot tell":
            line = f"It cannot be told whether {label} differs from A: {change}. Give more --seconds."
        elif result.verdict == "no difference":
            line = f"{label} shows no difference in speed from A: {change}."
        else:
            line = f"{label} is {result.verdict} than A: {change}."
        if result.losses and result.losses.verdict == "differ":
            line += " But it computes something else."
        lines.append(line)
    return lines


def _table(comparison: JobComparison) -> tuple[list[str], list[list[str]]]:
    """Return the table's headers and its rows."""
    results = comparison.results.values()
    has_device_memory = any(result.peak_device_bytes for result in results)
    headers = ["Command", "Step", f"Change ({comparison.confidence:.0%} interval)", "Start-up", "Peak memory"]
    if has_device_memory:
        headers.append("Peak device memory")
    rows = []
    for index, result in enumerate(results):
        row = [
            f"{_label(index)}: {result.name}",
            duration(result.latency.mean_ms * 1e3),
            format_change(result) if index else "",
            duration(result.start_up_seconds * 1e6),
            size(result.peak_host_bytes),
        ]
        if has_device_memory:
            row.append(size(result.peak_device_bytes or 0))
        rows.append(row)
    return headers, rows


def _detail_lines(comparison: JobComparison) -> list[str]:
    first_step, last_step = comparison.timed_steps
    lines = [f"Each was launched {comparison.launches} times, and timed between steps {first_step} and {last_step}."]
    for index, result in enumerate(comparison.results.values()):
        label = _label(index)
        if result.losses:
            lines.append(_describe_losses(label, result.losses))
        reasons = result.causes + result.places
        for reason in reasons:
            amount = duration(abs(reason.change_us))
            direction = "more" if reason.change_us > 0 else "less"
            lines.append(f"In the captures, {label} spends {amount} a step {direction} in {reason.name}.")
        if _has_changed(result) and not reasons:
            lines.append(f"Short captures of each do not show why {label} is {result.verdict}.")
    return lines


def _describe_losses(label: str, losses: Losses) -> str:
    amount = "" if losses.largest_difference is None else f" by {losses.largest_difference:.2%}"
    if losses.verdict == "agree":
        return f"The first losses of {label} and A agree. They differ{amount} at most."
    if losses.verdict == "differ":
        return f"The first losses of {label} and A differ{amount}, in step {losses.step}."
    if losses.verdict == "unseeded":
        return (
            f"Whether {label} computes the same as A cannot be told: the losses differ from launch to launch. "
            "Set a seed in both."
        )
    return f"Whether {label} computes the same as A was not checked: backward() got no finite loss."
