"""Run rounds until the answer is clear or the time is up, and then look for the reason."""

import os
import tempfile
import time
from collections.abc import Callable, Sequence

from profiler.analysis.diff import Change, diff_captures
from profiler.analysis.loading.collect import analyse
from profiler.comparison.launch import Command
from profiler.comparison.result import LEAST_LAUNCHES, JobComparison, JobResult, judge_rounds
from profiler.comparison.rounds import Rounds
from profiler.comparison.user_files import UserFiles
from profiler.errors import ProfilerError

_MOST_REASONS, _LEAST_SHARE_OF_THE_CHANGE = 3, 0.2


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
        if count >= LEAST_LAUNCHES:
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
        if len(own) == len(by_pair) and min(one.change_us / change_us for one in own) >= _LEAST_SHARE_OF_THE_CHANGE:
            reasons.append(own[len(own) // 2])
    return sorted(reasons, key=lambda one: -abs(one.change_us))[:_MOST_REASONS]
