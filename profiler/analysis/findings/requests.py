"""A server's requests: their latency, what the slow ones do that the usual ones do not, and lasting slowdowns.

Slow requests are a finding only where the job's own code is their cause. Where the load is, or the samples are too
few to tell, the answer says so beside the latency.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from profiler.analysis import thresholds
from profiler.analysis.findings.fixes import Fix, define_fix
from profiler.analysis.findings.problem import Description, Evidence, Problem
from profiler.analysis.findings.python_time import FREEZE_GC, MOVE_THREAD_TO_PROCESS
from profiler.analysis.findings.stalls import UNDO_CHANGE
from profiler.analysis.findings.wording import Wording, sentences
from profiler.analysis.rank_summary import Place
from profiler.analysis.summary import RequestLatency, SlowRequestCause, SlowRequests
from profiler.common.units import counted, duration
from profiler.common.waits import WAIT_NAMES
from profiler.records.monitor_record import (
    Histogram,
    MonitorRecord,
    RequestGroup,
    RequestLine,
    Requests,
    RequestScope,
    Slowdown,
)

_MIN_SLOW_REQUESTS = 3
"""Fewer can be the scheduler's doing."""
_MIN_EXTRA_US = 100_000
"""Of all slow requests together. Less is lost to the scheduler in any run."""
_TAIL_SHARE = 0.01
"""Slow requests that are this share of all set the 99th percentile, and matter whatever their time."""
_MIN_SAMPLES = 10
"""With fewer samples in a group of requests, its shares by line mean little."""
_MIN_LINE_SAMPLES = 5
"""A line that fewer samples show is not named."""
_MIN_STANDARD_ERRORS = 2.5
"""Chance sets two equal shares this far apart in under 1% of the runs."""
_MAIN_CAUSE_SHARE = 0.5
"""Garbage collection or overlap is the cause of an extra time of which it explains this share."""
_MIN_LINE_SHARE = 0.25
"""A line with less of the extra time is not named."""
_NEW_WORK_FACTOR = 3
"""A line is other work if it has this many times the share of slow requests that it has of usual ones."""
_NO_ROOM_FACTOR = 10
"""A line that takes this many usual requests' time is other work, unless the load explains it."""
_LIKE_LOAD = 1.5
"""Slow requests have the usual load while there are fewer than this many times as many at once."""
_LARGER_INPUT_FACTOR = 1.5
"""Inputs that differ by less cannot make a request twice as long."""

_COVERS: dict[RequestScope, str] = {
    "event_loop": "That is the time in the server's application, without the wait before the event loop takes it up.",
    "http": "That is the time in the HTTP handler, from the request's first line to the end of the answer.",
    "connection": "That is the time in the handler of a connection.",
    "work_item": "That is the time on a thread of the pool, without the wait for a free one.",
    "handed_on": "That is the time in the server's handlers, with their wait for the thread or task that steps.",
    "queue": "That is the time from one Queue.get() of a thread to its next, without the wait in the queue.",
    "span": "That is the time from a request's first span to its step.",
    "model": "That is the time from the model's call to the step, without the rest of the handler.",
    "step": (
        "That is the time from a thread's step to its next, with any wait for a request. To leave that out, put "
        "prof.span() around the handler."
    ),
}

MOVE_OUT_OF_REQUEST = define_fix(
    "move_out_of_request",
    "If that work does not depend on the request, as a cache's refill does not, do it ahead of time or in the "
    "background. If it does, limit or split the inputs that make it long.",
)
SHORTEN_LOCK = define_fix(
    "shorten_lock",
    "Do the slow work before taking the lock, and hold it only to swap the result in.",
)
BOUND_INPUTS = define_fix(
    "bound_inputs",
    "Limit or split the largest inputs, or serve them apart, so that the others do not wait for them.",
)


class _SlowLine(NamedTuple):
    """The lines of one function that do the same kind of work, named by the costliest."""

    line: RequestLine
    slow_us: float
    """Their time in one slow request."""
    usual_us: float
    is_new_work: bool


class _Explanation(NamedTuple):
    cause: SlowRequestCause
    lines: list[_SlowLine]


@dataclass(kw_only=True)
class SlowRequestsProblem(Problem):
    requests: Requests
    explanation: _Explanation

    def describe(self, wording: Wording) -> Description:
        slow = self.requests.slow
        usual = self.requests.usual
        evidence = [
            f"Stack samples: {slow.samples:,} in the slow requests, and {usual.samples:,} in the usual ones.",
            f"Requests in flight: {_in_flight(slow):.1f} during a slow one, and {_in_flight(usual):.1f} otherwise.",
        ]
        return Description(wording.on_ranks(self.ranks, _slow_text(self.requests, self.explanation)), evidence)

    def advice(self, wording: Wording) -> str:
        if self.fix is FREEZE_GC:
            return "Call gc.freeze() once the model is loaded, and remove any gc.collect() from the handler."
        return super().advice(wording)


@dataclass(kw_only=True)
class SlowerRequests(Problem):
    slowdown: Slowdown

    def describe(self, wording: Wording) -> Description:
        slowdown = self.slowdown
        what = (
            f"requests slowed from {duration(slowdown.before_us)} to {duration(slowdown.after_us)} at about step "
            f"{slowdown.step}, with as many running beside them as before."
        )
        if slowdown.where:
            why = f"The time at {slowdown.where} grew by {duration(slowdown.grew_us)} a request."
        else:
            why = "The samples show no one line that grew."
        return Description(sentences(wording.on_ranks(self.ranks, what), why), [])

    def advice(self, wording: Wording) -> str:
        return self.fix.advice.format(capture="A capture (profiler trigger)")


def summarise_requests(records: list[MonitorRecord]) -> RequestLatency | None:
    """Return the latency of all ranks' requests together, or None if the job serves none."""
    served = [record.requests for record in records if record.requests and record.requests.latency.count]
    if not served:
        return None
    busiest = max(served, key=lambda requests: requests.latency.count)
    latency = Histogram()
    for requests in served:
        latency.add(requests.latency)
    summary = RequestLatency(
        scope=busiest.scope,
        count=latency.count,
        per_second=sum(requests.latency.count / max(requests.elapsed_us, 1) for requests in served) * 1e6,
        mean_us=latency.total / latency.count,
        p50_us=latency.percentile(50),
        p90_us=latency.percentile(90),
        p99_us=latency.percentile(99),
        max_us=latency.largest,
    )
    bound = "at most " if summary.scope == "step" else ""
    summary.message = (
        f"A request takes {bound}{duration(summary.p50_us)} at the median (p50), {duration(summary.p90_us)} at p90 and "
        f"{duration(summary.p99_us)} at p99, over {counted(summary.count, 'request')}. {_COVERS[summary.scope]}"
    )
    if worst := _with_slowest_requests(records):
        summary.slow = _summarise_slow(worst[1])
    return summary


def find_slow_requests(evidence: Evidence) -> Iterator[Problem]:
    worst = _with_slowest_requests(evidence.records)
    if worst is None:
        return
    record, requests = worst
    explanation = _explain(requests)
    fix = _fix_for(explanation)
    if fix is None:
        return
    line = _blamed_line(explanation)
    yield SlowRequestsProblem(
        id="slow_requests",
        ranks=[record.rank],
        share=_extra_share(requests),
        fix=fix,
        time_us=_extra_us(requests) * _slow_share(requests),
        place=Place.of_line(line.where, line.location, line.callers) if line else None,
        cause="gc_pause" if explanation.cause == "gc_pause" else None,
        requests=requests,
        explanation=explanation,
    )


def find_slower_requests(evidence: Evidence) -> Iterator[Problem]:
    for record in evidence.records:
        if slowdown := record.requests and record.requests.slowdown:
            lost_us = max(slowdown.after_us - slowdown.before_us, 0)
            yield SlowerRequests(
                id="slowdown",
                ranks=[record.rank],
                share=lost_us / max(slowdown.after_us, 1),
                fix=UNDO_CHANGE,
                time_us=lost_us,
                place=Place.of_line(slowdown.where, slowdown.location),
                slowdown=slowdown,
            )


def _with_slowest_requests(records: list[MonitorRecord]) -> tuple[MonitorRecord, Requests] | None:
    """Return the rank whose slow requests cost most, if any has enough of them to speak of."""
    served = [(record, record.requests) for record in records if record.requests and _has_tail(record.requests)]
    return max(served, key=lambda pair: _extra_us(pair[1]) * pair[1].slow.count, default=None)


def _has_tail(requests: Requests) -> bool:
    if requests.slow.count < _MIN_SLOW_REQUESTS or not requests.usual.total_us:
        return False
    if _extra_us(requests) * requests.slow.count < _MIN_EXTRA_US:
        return False
    return _slow_share(requests) >= _TAIL_SHARE or _extra_share(requests) >= thresholds.MIN_GAIN


def _explain(requests: Requests) -> _Explanation:
    """Choose the cause of the slow requests. What was measured in each comes before what samples show."""
    slow = requests.slow
    usual = requests.usual
    main_part_us = _MAIN_CAUSE_SHARE * _extra_us(requests)
    if _gc_us(slow) - _gc_us(usual) >= main_part_us:
        return _Explanation("gc_pause", [])

    lines = _slow_lines(requests)
    own = [line for line in lines if not line.line.is_beside]
    usual_size = _input_size(usual)
    if usual_size and _input_size(slow) >= _LARGER_INPUT_FACTOR * usual_size:
        return _Explanation("larger_input", own[:1])

    beside = [line for line in lines if line.line.is_beside and line.is_new_work]
    if new_work := [line for line in own if line.is_new_work]:
        holders = beside[:1] if new_work[0].line.waits_for == "lock" else []
        return _Explanation("other_work", new_work + holders)
    if _mean_us(usual) * (_in_flight(slow) / max(_in_flight(usual), 1) - 1) >= main_part_us:
        return _Explanation("overlap", [])
    # A thread that runs what requests run is serving another one.
    served = {line.function for line in requests.lines if not line.is_beside}
    if background := [line for line in beside if not line.line.waits_for and line.line.function not in served]:
        return _Explanation("other_thread", background[:1])
    if min(slow.samples, usual.samples) < _MIN_SAMPLES:
        return _Explanation("unknown", [])
    return _Explanation("same_work", own[:1])


def _slow_lines(requests: Requests) -> list[_SlowLine]:
    """Return the places that have much of a slow request's extra time, costliest first."""
    slow = requests.slow
    usual = requests.usual
    # A function's lines that usual requests seldom run are added up, since a refill has many lines with a part each.
    groups: defaultdict[object, list[RequestLine]] = defaultdict(list)
    for line in requests.lines:
        # From step to step, a wait may be for the next request.
        if requests.scope == "step" and line.waits_for:
            continue
        is_rare = line.slow_samples * usual.samples >= _NEW_WORK_FACTOR * line.usual_samples * slow.samples
        groups[line.function, line.waits_for, line.is_beside, is_rare].append(line)

    found = []
    for lines in groups.values():
        samples = sum(line.slow_samples for line in lines)
        usual_samples = sum(line.usual_samples for line in lines)
        # Two threads beside a request can be in one function at once.
        slow_us = min(samples / max(slow.samples, 1), 1) * _mean_us(slow)
        usual_us = min(usual_samples / max(usual.samples, 1), 1) * _mean_us(usual)
        if samples < _MIN_LINE_SAMPLES or slow_us - usual_us < _MIN_LINE_SHARE * _extra_us(requests):
            continue
        is_new_work = _is_far_more_common(samples, slow.samples, usual_samples, usual.samples)
        # Usual requests can be too short to be sampled. Then none of them has room for a line that takes this long.
        if usual.samples < _MIN_SAMPLES and not usual_samples and _in_flight(slow) < _LIKE_LOAD * _in_flight(usual):
            is_new_work |= slow_us >= _NO_ROOM_FACTOR * _mean_us(usual)
        costliest = max(lines, key=lambda line: line.slow_samples)
        found.append(_SlowLine(costliest, slow_us, usual_us, is_new_work))
    return sorted(found, key=lambda line: line.usual_us - line.slow_us)


def _is_far_more_common(count: int, total: int, other_count: int, other_total: int) -> bool:
    """Return whether `count` is a far larger share of its samples than `other_count`, beyond what chance gives."""
    if not (total and other_total):
        return False
    share = min(count / total, 1)
    other_share = min(other_count / other_total, 1)
    pooled = (share * total + other_share * other_total) / (total + other_total)
    error = math.sqrt(max(pooled * (1 - pooled), 0) * (1 / total + 1 / other_total))
    return share >= _NEW_WORK_FACTOR * other_share and share - other_share >= _MIN_STANDARD_ERRORS * error


def _blamed_line(explanation: _Explanation) -> RequestLine | None:
    """Return the line to change. For a lock that is its holder's, where that has been seen."""
    lines = [slow_line.line for slow_line in explanation.lines]
    return next((line for line in lines if line.is_beside), lines[0] if lines else None)


def _fix_for(explanation: _Explanation) -> Fix | None:
    match explanation.cause:
        case "gc_pause":
            return FREEZE_GC
        case "larger_input":
            return BOUND_INPUTS
        case "other_thread":
            return MOVE_THREAD_TO_PROCESS
        case "other_work":
            return SHORTEN_LOCK if explanation.lines[0].line.waits_for == "lock" else MOVE_OUT_OF_REQUEST
    return None


def _summarise_slow(requests: Requests) -> SlowRequests:
    explanation = _explain(requests)
    line = _blamed_line(explanation)
    return SlowRequests(
        message=_slow_text(requests, explanation),
        cause=explanation.cause,
        count=requests.slow.count,
        mean_us=_mean_us(requests.slow),
        usual_us=_mean_us(requests.usual),
        samples=requests.slow.samples,
        where=line.where if line else None,
        location=line.location if line else None,
    )


def _slow_text(requests: Requests, explanation: _Explanation) -> str:
    slow = requests.slow
    usual = requests.usual
    what = (
        f"{slow.count:,} of {slow.count + usual.count:,} requests are slow: they take {duration(_mean_us(slow))} on "
        f"average, and the usual ones {duration(_mean_us(usual))}."
    )
    match explanation.cause:
        case "gc_pause":
            why = f"Python's garbage collection takes {duration(_gc_us(slow))} of a slow one."
        case "larger_input":
            why = (
                f"Their inputs are larger: the model is given {_input_size(slow):,.0f} values, against "
                f"{_input_size(usual):,.0f}."
            )
        case "overlap":
            why = (
                f"They come under more load: {_in_flight(slow):.1f} requests run at once during a slow one, against "
                f"{_in_flight(usual):.1f}."
            )
        case "same_work":
            why = "No line stands out in them. They run the same lines for longer, as on a busy host or a larger input."
        case "unknown":
            why = (
                f"There are too few stack samples to say why: {slow.samples:,} in the slow ones, and "
                f"{usual.samples:,} in the usual ones."
            )
        case "other_work" | "other_thread":
            why = ""
    return sentences(what, why, *map(_line_text, explanation.lines))


def _line_text(slow_line: _SlowLine) -> str:
    line = slow_line.line
    time = duration(slow_line.slow_us)
    if line.is_beside:
        return f"For {time} of a slow one, another thread is at {line.where}."
    does = f"waits {time} for {WAIT_NAMES[line.waits_for]}" if line.waits_for else f"spends {time}"
    if slow_line.usual_us:
        return f"A slow one {does} at {line.where}, and a usual one {duration(slow_line.usual_us)}."
    return f"A slow one {does} at {line.where}, where no usual one was seen."


def _mean_us(group: RequestGroup) -> float:
    return group.total_us / max(group.count, 1)


def _gc_us(group: RequestGroup) -> float:
    return group.gc_us / max(group.count, 1)


def _in_flight(group: RequestGroup) -> float:
    return group.in_flight / max(group.count, 1)


def _input_size(group: RequestGroup) -> float:
    return group.input_size / max(group.measured_inputs, 1)


def _extra_us(requests: Requests) -> float:
    """Return how much longer a slow request is than a usual one."""
    return _mean_us(requests.slow) - _mean_us(requests.usual)


def _slow_share(requests: Requests) -> float:
    return requests.slow.count / (requests.slow.count + requests.usual.count)


def _extra_share(requests: Requests) -> float:
    """Return the share of all requests' time that the slow ones take beyond the usual."""
    return _extra_us(requests) * requests.slow.count / (requests.slow.total_us + requests.usual.total_us)
