"""Say which thread or process of the job holds up a wait.

From outside, nothing says who fills a queue. So this names the one that works, of those whom such a wait can be for,
and names nobody where several do.
"""

import functools
from collections import defaultdict
from typing import NamedTuple

from profiler.attach.roles import LOADER_WORKER
from profiler.attach.teams import MIN_BUSY, Job, Team
from profiler.attach.thread_times import Threads, Time, costliest_stack, has_user_code
from profiler.common.stacks import Stack
from profiler.common.waits import RUNNING_STATES, ThreadState

# A thread that waits for these is held up by nothing in the job, and so it can be where a wait ends.
_OUTSIDE_WAITS: tuple[ThreadState, ...] = ("sleep", "file", "socket", "gpu", "other")
# One is named only if it is this many times as active as the next.
_MIN_LEAD = 2
# Sleeping is weaker evidence than running, since threads that send heartbeats sleep too.
_WEIGHT_OF_OUTSIDE_WAIT = 0.25
# This many of the innermost frames say whose queue or lock a thread waits on.
_WAIT_FRAMES = 5


class Holder(NamedTuple):
    """Who holds up a wait. A program that is not Python has only a name."""

    name: str | None = None
    stack: Stack | None = None
    team: Team | None = None


_NOBODY = Holder()


class Holders:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._cached_find = functools.cache(self._find)

    def of(self, waiter: Threads, time: Time) -> Holder:
        if time.state in RUNNING_STATES or time.state in _OUTSIDE_WAITS:
            return _NOBODY
        is_between_processes = time.state == "process" or any(
            "/multiprocessing/" in frame.file and not frame.file.endswith("/process.py")
            for frame in time.stack[-_WAIT_FRAMES:]
        )
        return self._cached_find(waiter, time.state, is_between_processes)

    def _find(self, waiter: Threads, state: ThreadState, is_between_processes: bool) -> Holder:
        if state == "peers":
            return self._awaited_rank(waiter)
        for circle in self._circles(waiter, state, is_between_processes):
            work: defaultdict[Team, list[Time]] = defaultdict(list)
            for threads in circle:
                work[self._job.team_of[threads]] += _work_of(threads, counts_waits=state != "lock")
            weights = {team: _weight(times) for team, times in work.items()}
            ranked = sorted(weights, key=weights.__getitem__, reverse=True)
            if not ranked or weights[ranked[0]] <= MIN_BUSY * waiter.process.seconds * waiter.share_of(state):
                continue
            if len(ranked) > 1 and weights[ranked[0]] < _MIN_LEAD * weights[ranked[1]]:
                return _NOBODY
            return Holder(ranked[0].name, costliest_stack(work[ranked[0]]), ranked[0])
        return self._awaited_program(waiter) if state == "process" else _NOBODY

    def _circles(self, waiter: Threads, state: ThreadState, is_between_processes: bool) -> list[list[Threads]]:
        """Return those whom a wait can be for, the likeliest first."""
        job = self._job
        process = waiter.process
        descendants = job.descendants(process)
        loader_workers = [leader for leader in descendants if job.roles[leader.process.pid] == LOADER_WORKER]
        if state == "loader":
            return [loader_workers]
        descendants = [leader for leader in descendants if leader not in loader_workers]
        if not is_between_processes:
            own_threads = [threads for threads in job.threads[process.pid] if threads is not waiter]
            # A future does not say whether its pool has threads or processes.
            return [own_threads, descendants] if state == "thread" else [own_threads]
        if any(other.parent == process.pid for other in job.processes):
            return [descendants]
        parent_and_siblings = [
            leader
            for leader in job.leaders.values()
            if process.parent in (leader.process.pid, leader.process.parent)
            and job.team_of[leader] is not job.team_of[waiter]
        ]
        return [parent_and_siblings]

    def _awaited_rank(self, waiter: Threads) -> Holder:
        difference = self._job.difference
        if difference is None or difference.others_wait is None:
            return _NOBODY
        leader = self._job.rank_leaders[difference.rank]
        if leader.process is waiter.process:
            return _NOBODY
        team = self._job.team_of[leader]
        return Holder(team.name, costliest_stack(leader.times, difference.line), team)

    def _awaited_program(self, waiter: Threads) -> Holder:
        """Return the one program, other than Python, that the waiter's process has started."""
        children = [process for process in self._job.processes if process.parent == waiter.process.pid]
        programs = {self._job.roles[child.pid] for child in children if not child.is_python}
        return Holder(f"the process {programs.pop()}") if len(programs) == 1 else _NOBODY


def _work_of(threads: Threads, counts_waits: bool) -> list[Time]:
    """Return the time in which threads run, or in which the user's code waits for something outside the job."""
    return [
        time
        for time in threads.times
        if time.state in RUNNING_STATES or (counts_waits and time.state in _OUTSIDE_WAITS and has_user_code(time.stack))
    ]


def _weight(work: list[Time]) -> float:
    return sum(time.seconds * (1 if time.state in RUNNING_STATES else _WEIGHT_OF_OUTSIDE_WAIT) for time in work)
