"""Put the threads of a job that do the same work together, and say which of them set its pace."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from profiler.attach.ranks import find_difference
from profiler.attach.roles import LOADER_WORKER, find_ranks, role_of
from profiler.attach.sampling import SampledProcess
from profiler.attach.thread_times import Threads, seconds_by_line, threads_of
from profiler.common.units import printable, ranks_label
from profiler.common.waits import ThreadState

MIN_BUSY = 0.05
"""Threads that run for less than this share of the time are idle."""

# A thread that only looks after others spends this share of its time at one line.
_NEARLY_ALL = 0.99
# An event loop that waits for this share of its time leaves the work to others.
_MIN_EVENT_LOOP_WAIT = 0.5
# A thread that waits for these is the one that the job's pace depends on, however little it runs.
_WAITS_OF_A_LOOP: tuple[ThreadState, ...] = ("loader", "peers", "gpu", "queue")


@dataclass(eq=False)
class Team:
    """The threads of one name, in the processes of one role."""

    name: str
    members: list[Threads]

    @cached_property
    def running_seconds(self) -> float:
        return sum(threads.running_seconds for threads in self.members)

    @property
    def busy(self) -> float:
        """The share of the time in which they run."""
        return self.running_seconds / sum(max(threads.process.seconds, threads.seconds) for threads in self.members)

    @property
    def has_user_code(self) -> bool:
        return any(threads.has_user_code for threads in self.members)


class Job:
    """The sampled processes, with their roles, their ranks and their teams."""

    def __init__(self, processes: list[SampledProcess]) -> None:
        """`processes` has parents before their children."""
        self.processes = processes
        self.threads = {process.pid: threads_of(process) for process in processes}
        self.roles = {process.pid: printable(role_of(process, self.threads[process.pid])) for process in processes}
        self.leaders = {pid: _leader_of(threads) for pid, threads in self.threads.items() if threads}
        """For each process that has samples, the threads that speak for it."""
        self.ranks = find_ranks(self.threads, self.roles)
        self.rank_leaders = {rank: self.leaders[pid] for pid, rank in self.ranks.numbers.items()}
        self.difference = find_difference(self.rank_leaders)
        self.teams = self._form_teams()
        self.team_of = {threads: team for team in self.teams for threads in team.members}

    def pace_setter(self) -> Team:
        """Return the ranks, or else the first threads that do more than look after others."""
        if self.rank_leaders:
            rank = self.difference.rank if self.difference else min(self.rank_leaders)
            return self.team_of[self.rank_leaders[rank]]
        working = [threads for threads in self.leaders.values() if not _only_looks_on(threads)]
        candidates = working or list(self.leaders.values())
        return self.team_of[next((threads for threads in candidates if threads.has_user_code), candidates[0])]

    def descendants(self, ancestor: SampledProcess) -> list[Threads]:
        """Return the leaders of the processes below one."""
        family = {ancestor.pid}
        for process in self.processes:
            if process.parent in family:
                family.add(process.pid)
        return [leader for pid, leader in self.leaders.items() if pid in family and pid != ancestor.pid]

    def _form_teams(self) -> list[Team]:
        members_by_key = defaultdict(list)
        for pid, all_threads in self.threads.items():
            rank = self.ranks.numbers.get(pid)
            differs = self.difference is not None and rank == self.difference.rank
            # A child of a bare fork has the role of its parent, and other work.
            is_root = pid == self.processes[0].pid and rank is None
            for threads in all_threads:
                members_by_key[self.roles[pid], threads.name, rank is None, differs, is_root].append(threads)
        return [Team(self._name(members), members) for members in members_by_key.values()]

    def _name(self, members: list[Threads]) -> str:
        """Return a name such as `rank 1`, `the 4 processes rollout` or `the thread prefetch of ranks 0-3`."""
        pids = [threads.process.pid for threads in members]
        role = self.roles[pids[0]]
        if pids[0] in self.ranks.numbers:
            name = ranks_label([self.ranks.numbers[pid] for pid in pids]).lower()
        elif role == LOADER_WORKER:
            name = "the DataLoader's workers"
        elif len(pids) > 1:
            name = f"the {len(pids)} processes {role}"
        else:
            name = f"the process {role}"
        if members[0].is_main:
            return name
        threads_name = f"the {'threads' if members[0].count > 1 else 'thread'} {members[0].name}"
        return f"{threads_name} of {name}" if len(self.leaders) > 1 else threads_name


def _leader_of(threads: list[Threads]) -> Threads:
    """Return a process's main thread, unless that leaves the work to others. `threads` has the busiest after it."""
    first = threads[0]
    busiest = next((other for other in threads[1:] if other.has_user_code), None)
    if busiest is None or not _stays_at_one_line(first):
        return first
    if _only_looks_on(first) and not _only_looks_on(busiest):
        return busiest
    is_event_loop = first.share_of("socket") >= _MIN_EVENT_LOOP_WAIT
    # The time of a pool is only that in which it has work, so this holds however few the requests are.
    is_at_work = busiest.running_seconds >= MIN_BUSY * busiest.seconds
    return busiest if is_event_loop and is_at_work else first


def _only_looks_on(threads: Threads) -> bool:
    """Return whether threads only wait for others to do the work, as a launcher or an idle helper does."""
    if threads.running_seconds >= MIN_BUSY * threads.process.seconds:
        return False
    if not threads.has_user_code:
        return True
    waits_as_a_loop = sum(map(threads.share_of, _WAITS_OF_A_LOOP)) >= _NEARLY_ALL
    return _stays_at_one_line(threads) and not waits_as_a_loop


def _stays_at_one_line(threads: Threads) -> bool:
    if not threads.has_user_code:
        return True
    return max(seconds_by_line(threads.times).values()) >= _NEARLY_ALL * threads.seconds
