"""Make the answer of `profiler attach`. The classes here are its JSON."""

from collections import defaultdict

from msgspec import Struct
from msgspec.structs import asdict

from profiler.analysis.lines import Lines, lines_of
from profiler.analysis.summary import SCHEMA_VERSION
from profiler.attach.holders import Holders
from profiler.attach.refusals import why_unread
from profiler.attach.roles import claim_programs
from profiler.attach.sampling import SampledProcess
from profiler.attach.teams import MIN_BUSY, Job, Team
from profiler.attach.thread_times import Threads
from profiler.common.errors import ProfilerError
from profiler.common.stacks import FileNames, Location, is_user_code
from profiler.records.stack_times import StackTally

_MAX_OTHER_GROUPS = 4
# Other threads get their own lines if they hold up this share of the time, or run a library's code for that share.
_MIN_HELD_UP = 0.1
_MIN_BUSY_IN_LIBRARY = 0.25


class Group(Lines, kw_only=True):
    """Threads that do the same work, in one process or in several. The shares are of their time together."""

    name: str
    pids: list[int]
    busy: float
    """The share of the time in which they run."""


class AttachedProcess(Lines, kw_only=True):
    """Its lines are those of its main thread, unless that only waits for its other threads."""

    pid: int
    parent: int
    role: str
    rank: int | None
    cores: float
    """Its CPU time for each second."""
    has_ended: bool


class DifferingRank(Struct, kw_only=True):
    rank: int
    pid: int
    where: str
    location: Location
    share: float
    others_share: float
    """The median of the other ranks' shares at that line."""
    others_wait: float | None
    """The share of their time that the others wait for ranks, if this is the rank that they wait for."""


class Attached(Group, kw_only=True):
    """Its own lines are those of the threads that set the job's pace."""

    schema_version: int = SCHEMA_VERSION
    pid: int
    seconds: float
    looks: int
    """How many samples the split of those lines between operators, waiting and the kernel's work rests on."""
    differing_rank: DifferingRank | None
    others: list[Group]
    """The other threads and processes that work, or that hold up a wait."""
    processes: list[AttachedProcess]
    warnings: list[str]


def answer_for(processes: list[SampledProcess]) -> Attached:
    """`processes` has parents before their children. Raises ProfilerError if none has samples."""
    claim_programs(processes)
    job = Job(processes)
    if not job.leaders:
        failed = (process for process in processes if process.error and not process.has_ended)
        raise ProfilerError(why_unread(next(failed, processes[0])))
    return _Answer(job).make()


class _Answer:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._holders = Holders(job)
        self._seconds = max(process.seconds for process in job.processes)
        files = {frame.file for threads in job.team_of for time in threads.times for frame in time.stack}
        self._files = FileNames(filter(is_user_code, files))

    def make(self) -> Attached:
        first = self._job.pace_setter()
        return Attached(
            **asdict(self._group(first)),
            pid=self._job.processes[0].pid,
            seconds=self._seconds,
            looks=sum(threads.process.look_count for threads in first.members),
            differing_rank=self._differing_rank(),
            others=[self._group(team) for team in self._other_teams(first)],
            processes=[self._describe(process) for process in self._job.processes],
            warnings=_warnings(self._job),
        )

    def _other_teams(self, first: Team) -> list[Team]:
        """Return the other ranks, those who hold up the first team, and those who work, in that order."""
        job = self._job
        ranks = [job.team_of[leader] for leader in job.rank_leaders.values()]
        held_up_seconds: defaultdict[Team | None, float] = defaultdict(float)
        for threads in first.members:
            for time in threads.times:
                held_up_seconds[self._holders.of(threads, time).team] += time.seconds / len(first.members)
        holders = [team for team, seconds in held_up_seconds.items() if seconds >= _MIN_HELD_UP * self._seconds]
        working = [
            team
            for team in job.teams
            if team.running_seconds >= (MIN_BUSY if team.has_user_code else _MIN_BUSY_IN_LIBRARY) * self._seconds
        ]
        working.sort(key=lambda team: -team.running_seconds)
        # In a job that stands still, it matters where each of the user's threads stands.
        if not working:
            working = [team for team in job.teams if team.has_user_code]
        teams = [team for team in dict.fromkeys([*ranks, *holders, *working]) if team and team is not first]
        return teams[:_MAX_OTHER_GROUPS]

    def _group(self, team: Team) -> Group:
        pids = [threads.process.pid for threads in team.members]
        return Group(**asdict(self._lines(team.members)), name=team.name, pids=pids, busy=team.busy)

    def _lines(self, members: list[Threads]) -> Lines:
        tally = StackTally()
        samples = 0.0
        for threads in members:
            for time in threads.times:
                holder = self._holders.of(threads, time)
                # A sample can be split over several states. Rounding the running total keeps their number.
                whole_samples = round(samples + time.samples) - round(samples)
                samples += time.samples
                time_ns = round(time.seconds * 1e9)
                kernel_ns = round(time.kernel_seconds * 1e9)
                tally.add(time.stack, time.state, time_ns, kernel_ns, whole_samples, holder.name, holder.stack)
        return lines_of(tally.stored(self._files.namesakes))

    def _differing_rank(self) -> DifferingRank | None:
        difference = self._job.difference
        if difference is None:
            return None
        return DifferingRank(
            rank=difference.rank,
            pid=self._job.rank_leaders[difference.rank].process.pid,
            where=self._files.name_line(difference.line),
            location=difference.line,
            share=difference.share,
            others_share=difference.others_share,
            others_wait=difference.others_wait,
        )

    def _describe(self, process: SampledProcess) -> AttachedProcess:
        leader = self._job.leaders.get(process.pid)
        return AttachedProcess(
            **asdict(self._lines([leader] if leader else [])),
            pid=process.pid,
            parent=process.parent,
            role=self._job.roles[process.pid],
            rank=self._job.ranks.numbers.get(process.pid),
            cores=process.cpu_seconds / process.seconds if process.seconds else 0.0,
            has_ended=process.has_ended,
        )


def _warnings(job: Job) -> list[str]:
    root = job.processes[0]
    living = [process for process in job.processes if not process.has_ended]
    warnings = []
    if root.has_ended:
        warnings.append(f"Process {root.pid} ended after {root.seconds:.1f} s of sampling.")
    unread = [process for process in living if process.error and process.pid not in job.leaders]
    if unread:
        warnings.append(f"{len(unread)} of the job's processes could not be read. {why_unread(unread[0])}")
    suspended = " ".join(str(process.pid) for process in living if process.is_suspended)
    if suspended:
        warnings.append(f"A signal or a debugger has stopped the job. After a signal, run: kill -CONT {suspended}")
    if job.ranks.is_by_age:
        warnings.append("The ranks are numbered in the order in which they started, as mp.spawn numbers them.")
    return warnings
