"""Turn the time in each stack into the job's costliest lines. A capture, a run and `profiler attach` all use this."""

from collections import Counter, defaultdict
from typing import cast

from profiler.analysis.summary import Line, Lines
from profiler.common.stacks import FileNames, Location, innermost_user_frame
from profiler.common.waits import ThreadState, WaitKind
from profiler.records.stack_times import StackTime, StackTimes

_MAX_LINES = 20


def lines_of(stack_times: StackTimes) -> Lines:
    """Return the costliest lines, with their shares of all the time."""
    total_ns = sum(time.time_ns for time in stack_times.times)
    if not total_ns:
        return Lines()
    times_by_line: defaultdict[Location, list[StackTime]] = defaultdict(list)
    for time in stack_times.times:
        if stack := stack_times.stacks.stack(time.stack):
            times_by_line[innermost_user_frame(stack)].append(time)
    lines = [_line(location, times, total_ns) for location, times in times_by_line.items()]
    lines.sort(key=lambda line: -line.share)
    return Lines(lines=lines[:_MAX_LINES], samples=sum(time.samples for time in stack_times.times))


def _line(location: Location, times: list[StackTime], total_ns: int) -> Line:
    ns_by_state = Counter[ThreadState]()
    for time in times:
        ns_by_state[time.state] += time.time_ns - time.kernel_ns
    python_ns = ns_by_state.pop("python", 0)
    operators_ns = ns_by_state.pop("operators", 0)
    return Line(
        where=FileNames().name_line(location),
        location=location,
        share=sum(time.time_ns for time in times) / total_ns,
        python=python_ns / total_ns,
        operators=operators_ns / total_ns,
        waiting=ns_by_state.total() / total_ns,
        kernel=sum(time.kernel_ns for time in times) / total_ns,
        samples=sum(time.samples for time in times),
        waits_for=cast(WaitKind, ns_by_state.most_common(1)[0][0]) if ns_by_state else None,
    )
