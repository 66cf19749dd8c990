"""Find one rank's costliest lines in its measured steps: from our stack samples, or else from torch's stacks."""

from collections import Counter

import numpy as np
from msgspec.structs import replace

from profiler.analysis.lines import Lines, lines_of
from profiler.analysis.rank.host_time import HostTime
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.locator import NOWHERE, Locator, StackSamples
from profiler.analysis.rank.rank_trace import RankTrace
from profiler.common.waits import ThreadState
from profiler.records.stack_times import StackTally
from profiler.trace.table import Ints, Mask

# Torch's stacks are looked at in this many moments.
_MOMENTS = 2000

_Waits = dict[ThreadState, Intervals]


def find_lines(trace: RankTrace, measured: Intervals, host: HostTime, sampled: StackSamples, locator: Locator) -> Lines:
    # Only the trace shows these waits, since a thread spins in them or stands inside an operator.
    waits: _Waits = {"peers": host.in_communication, "gpu": trace.host_time(host.blocking_calls)}
    if sampled.count:
        try:
            return _lines_of_samples(trace, measured, waits, sampled, locator)
        except IndexError:
            return Lines()  # The samples are damaged.
    if len(locator.functions) and measured.total:
        return _lines_of_functions(measured, waits, host, locator)
    return Lines()


def _lines_of_samples(
    trace: RankTrace, measured: Intervals, waits: _Waits, sampled: StackSamples, locator: Locator
) -> Lines:
    samples = sampled.samples
    states = list(samples.state) or _running_states(locator.sampled_operators < 0)
    for wait in samples.loader_waits:
        states[wait.sample] = "loader"
    _mark_waits(states, sampled.at, waits)
    tally = StackTally()
    tally.add_samples(
        replace(samples, state=states, kernel_share=samples.kernel_share or [0.0] * sampled.count),
        np.flatnonzero(measured.holds(sampled.at)).tolist(),
        trace.has_backward,
    )
    return lines_of(tally.stored(sampled.names.files.namesakes))


def _lines_of_functions(measured: Intervals, waits: _Waits, host: HostTime, locator: Locator) -> Lines:
    moments = np.linspace(measured.start[0], measured.end[-1], _MOMENTS, endpoint=False).astype(np.int64)
    moments = moments[measured.holds(moments)]
    states = _running_states(host.between_operators.holds(moments))
    _mark_waits(states, moments, waits)
    tally = StackTally()
    for (spot, state), count in Counter(zip(locator.of_moments(moments).tolist(), states, strict=True)).items():
        location = None if spot == NOWHERE else locator.spots[spot].location
        tally.add([location] if location else [], state, time_ns=count, samples=0)
    return lines_of(tally.stored([]))


def _running_states(is_in_python: Mask) -> list[ThreadState]:
    return ["python" if is_python else "operators" for is_python in is_in_python.tolist()]


def _mark_waits(states: list[ThreadState], moments: Ints, waits: _Waits) -> None:
    for kind, time in waits.items():
        for index in np.flatnonzero(time.holds(moments)).tolist():
            states[index] = kind
