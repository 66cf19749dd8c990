"""Poll the control folder for requests and plans, and write the rank's status there.

There is no leader to lose. Whichever rank first sees a request proposes the next plan, with a start step far enough
ahead for all to read it in time, and the file system lets only one proposal through.
"""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from profiler.common.errors import describe
from profiler.common.ranks import format_ranks, select_ranks, with_rank_prefix
from profiler.common.stacks import Location
from profiler.common.units import printable
from profiler.records.attempt import Ending
from profiler.records.control import JobChannel, OptionChanges, Plan, Request, Status
from profiler.records.journal_notes import (
    CaptureState,
    CaptureWanted,
    Ended,
    Fault,
    JobDescription,
    LogLine,
    Message,
    NewPlan,
    Note,
    PlannedWindow,
)
from profiler.records.schedule import Schedule, Window
from profiler.watcher.planning import REQUEST_FILE_NAME, Pace, RequestFile, make_plan
from profiler.watcher.record_files import shared_folder

# Each rank writes its status in this interval, unless all ranks together would then write more often than the limit.
_MIN_STATUS_INTERVAL_SECONDS = 2.0
_MAX_STATUS_WRITES_PER_SECOND = 64
# A job with more ranks than this polls less often, and its ranks do not read each other's steps.
_MAX_RANKS_OF_A_SMALL_JOB = 64
_POLL_SECONDS = 0.25
_POLL_SECONDS_OF_A_LARGE_JOB = 0.5
# A capture starts this many polls ahead, and a margin more, so that every rank has read its plan by then.
_LEAD_POLLS = 2
_LEAD_MARGIN_SECONDS = 0.5
# Alone, a rank only needs the time to write the plan.
_LEAD_SECONDS_ALONE = 0.25
# Only this many of the first ranks read profiler_config.json.
_RANKS_THAT_READ_THE_FILE = 4
# The ranks that evaluate or save while others wait are among the first, so only that many statuses are read.
_RANKS_THAT_MAY_WORK_ALONE = 16
# This bounds the requests that wait for a plan.
_MAX_QUEUED_REQUESTS = 16
# A capture that the monitor asks for has at least this many steps.
_MIN_MONITOR_STEPS = 3
_OPTIONS_FOR_MEMORY = OptionChanges(with_cpu=True, with_memory=True, with_stack=True)


class Health(NamedTuple):
    """What the monitor knows of the rank just now. `HangWatch` describes the flags."""

    is_hanging: bool = False
    is_quiet: bool = False
    is_at_work: bool = False
    where: str | None = None
    location: Location | None = None


_NOTHING_KNOWN = Health()


class _Unreadable(NamedTuple):
    """A request that cannot be used. It is answered by a plan that refuses it."""

    reason: str


def listening_ranks(job: JobDescription) -> list[int]:
    """Return the ranks that have a watcher. With the monitor, all have."""
    if job.monitor.enable:
        return list(range(job.world_size))
    return select_ranks(job.ranks, job.world_size)


def reads_request_file(job: JobDescription) -> bool:
    """Return whether this rank reads profiler_config.json."""
    return job.is_dynamic and job.rank in listening_ranks(job)[:_RANKS_THAT_READ_THE_FILE]


class StatusFile:
    """One rank's status in the control folder."""

    def __init__(self, job: JobDescription) -> None:
        ranks = listening_ranks(job)
        self.channel = JobChannel(Path(job.dynamic_param.config_path), job.run)
        self.interval_seconds = max(_MIN_STATUS_INTERVAL_SECONDS, len(ranks) / _MAX_STATUS_WRITES_PER_SECOND)
        self._job = job
        self._listening_ranks = format_ranks(ranks)
        self._written_at = 0.0
        self._written_news: object = None

    def report(
        self,
        state: CaptureState,
        step: int,
        steps_per_second: float | None,
        cause: str | None = None,
        ending: Ending | None = None,
        health: Health = _NOTHING_KNOWN,
    ) -> None:
        """Write the status if it has news, and otherwise once in each interval."""
        job = self._job
        news = (state, cause, ending, health.is_at_work, step == job.first_step)
        if news == self._written_news and time.monotonic() - self._written_at < self.interval_seconds:
            return
        self._written_at = time.monotonic()
        self._written_news = news
        status = Status(
            rank=job.rank,
            world_size=job.world_size,
            listening_ranks=self._listening_ranks,
            host=job.host,
            pid=job.process,
            step=step,
            steps_per_second=steps_per_second,
            state=state.state,
            last_error=state.last_error,
            interval_seconds=self.interval_seconds,
            outcomes=state.outcomes,
            records=str(shared_folder(job)) if job.monitor.enable else None,
            cause=cause,
            ending=ending,
            first_step=job.first_step,
            where=health.where,
            location=health.location,
            is_at_work=health.is_at_work,
            captures_seconds=True,
        )
        self.channel.write_status(status)


class Listener:
    """The watcher's thread for the control folder. The watcher's main thread calls the public methods."""

    def __init__(self, job: JobDescription, current_step: Callable[[], int], send: Callable[[Message], bool]) -> None:
        self.a_peer_is_at_work = False
        """While this rank is quiet, another makes progress in a long step."""
        self._job = job
        self._current_step = current_step
        self._send = send
        self._listening_ranks = listening_ranks(job)
        self._is_small_job = len(self._listening_ranks) <= _MAX_RANKS_OF_A_SMALL_JOB
        self._poll_seconds = _POLL_SECONDS if self._is_small_job else _POLL_SECONDS_OF_A_LARGE_JOB
        self._status_file = StatusFile(job)
        self._channel = self._status_file.channel
        self._request_file: RequestFile | None = None
        if reads_request_file(job):
            control_folder = Path(job.dynamic_param.config_path)
            self._request_file = RequestFile(control_folder, job.static_param, job.request_file_at_start)
        self._schedule = Schedule(job.schedule, job.first_step)
        self._pace = Pace(job.first_step, time.monotonic())

        self._plans: list[Plan] = []
        """All plans so far. A plan's number is its index plus one."""
        self._adopted_at: list[float] = []
        """When each plan was read, on the monotonic clock."""
        self._plans_sent = 0
        self._used_plan_indexes: set[int] = set()
        """The plans that have answered a request from inside this rank."""
        self._monitor_capture_times: list[float] = []
        self._own_requests: deque[CaptureWanted] = deque(maxlen=_MAX_QUEUED_REQUESTS)
        self._file_requests: deque[tuple[str, Request | _Unreadable]] = deque(maxlen=_MAX_QUEUED_REQUESTS)

        self._state = CaptureState("idle", {}, None)
        self._health = _NOTHING_KNOWN
        self._is_suspended = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def update(self, notes: list[Note], health: Health, is_suspended: bool) -> None:
        """Take what is new in the journal, and what the monitor knows."""
        self._health = health
        self._is_suspended = is_suspended
        for note in notes:
            if isinstance(note, CaptureState):
                self._state = note
            elif isinstance(note, CaptureWanted):
                self._own_requests.append(note)
            elif isinstance(note, PlannedWindow):
                self._schedule.add(Window(note.start, note.end, self._job.static_param, note.source))

    def finish(self, ended: Ended) -> None:
        """End the thread, and write the rank's last status."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()
        is_dead = ended.was_killed and not ended.got_sigterm
        state = replace(self._state, state="silent" if is_dead else "stopped")
        with self._reporting_errors("Writing the status"):
            self._status_file.report(state, self._current_step(), None, ended.reason, ended.ending)
        if self._own_requests:
            source = self._own_requests[0].source
            text = f"The job stopped at step {self._current_step()}, before the capture that {source} asked for."
            self._send(LogLine(logging.WARNING, with_rank_prefix(self._job.rank, self._job.world_size, text)))

    def _run(self) -> None:
        wait_seconds = 0.0
        while not self._closing.wait(wait_seconds):
            wait_seconds = self._poll_seconds
            with self._reporting_errors("Reading the control folder"):
                self._poll()
            with self._reporting_errors("Writing the status"):
                self._write_status()

    @contextlib.contextmanager
    def _reporting_errors(self, activity: str) -> Iterator[None]:
        """Send an exception to the job as a fault, and go on."""
        try:
            yield
        except Exception as error:
            self._send(Fault(f"{activity} failed: {describe(error)}. The job goes on.", f"{activity} {type(error)}"))

    def _write_status(self) -> None:
        state = self._state
        step = self._current_step()
        if self._is_suspended:
            self._status_file.report(replace(state, state="silent"), step, None, "the job is suspended")
        elif self._health.is_hanging:
            self._status_file.report(replace(state, state="hanging"), step, 0.0, health=self._health)
        else:
            self._status_file.report(state, step, self._pace.steps_per_second(time.monotonic()), health=self._health)

    def _poll(self) -> None:
        self._pace.observe(self._current_step(), time.monotonic())
        for window in self._schedule.pending():
            if window.end <= self._current_step():
                self._schedule.finish(window)
        self.a_peer_is_at_work = self._is_a_peer_at_work()

        plan_numbers, request_ids = self._channel.look()
        self._adopt_plans(plan_numbers[-1] if plan_numbers else 0)
        self._queue_file_request()
        for request_id in request_ids:
            request = _read_request(partial(self._channel.read_request, request_id))
            if request is None or self._serve(request_id, request):
                self._channel.withdraw(request_id)
        while self._file_requests and self._serve(*self._file_requests[0]):
            self._file_requests.popleft()
        while self._own_requests and self._serve_own_request(self._own_requests[0]):
            self._own_requests.popleft()

    def _is_a_peer_at_work(self) -> bool:
        if not self._health.is_quiet or self._health.is_hanging or self._job.world_size <= 1:
            return False
        statuses = self._channel.read_statuses(_RANKS_THAT_MAY_WORK_ALONE)
        return any(seen.alive and seen.status.is_at_work for rank, seen in statuses.items() if rank != self._job.rank)

    def _queue_file_request(self) -> None:
        """Queue the request in profiler_config.json, if the file has been edited."""
        file = self._request_file
        if file is None or not file.may_have_changed():
            return
        edit_id = file.new_edit()
        if edit_id is None:
            return
        request = _read_request(partial(file.read, self._job.static_param.save_path))
        if isinstance(request, _Unreadable):
            request = _Unreadable(f"{REQUEST_FILE_NAME}: {request.reason}")
        if request is not None:
            self._file_requests.append((edit_id, request))
        elif self._job.rank == self._listening_ranks[0]:
            advice = "Use -1 for a capture as soon as possible."
            self._send(LogLine(logging.INFO, f"{REQUEST_FILE_NAME} has start_step 0, which asks for nothing. {advice}"))

    def _serve_own_request(self, wanted: CaptureWanted) -> bool:
        """Serve a request that arose inside this rank. Return False to try again at the next poll."""
        request = self._request_for(wanted)
        for index, plan in enumerate(self._plans):
            # Another rank may have asked for the same. A job gets only one capture for its memory.
            if wanted.seconds:
                is_current = time.monotonic() < self._adopted_at[index] + wanted.seconds
            else:
                is_current = plan.start_step >= wanted.at_step
            is_new = is_current and index not in self._used_plan_indexes
            if plan.request == request and (is_new or wanted.is_for_memory):
                self._used_plan_indexes.add(index)
                return True
        if wanted.source == "monitor" and not self._may_monitor_capture(wanted.is_for_memory):
            return True
        index = len(self._plans)
        is_served = self._serve(f"{wanted.source}-{index}", request)
        if is_served:
            self._used_plan_indexes.add(index)
        return is_served

    def _request_for(self, wanted: CaptureWanted) -> Request:
        if wanted.seconds:
            return Request(source=wanted.source, seconds=wanted.seconds)
        default_steps = self._job.static_param.end_step - self._job.static_param.start_step
        if wanted.source == "monitor":
            default_steps = max(default_steps, _MIN_MONITOR_STEPS)
        steps = wanted.steps or min(default_steps, self._job.dynamic_param.max_steps)
        options = _OPTIONS_FOR_MEMORY if wanted.is_for_memory else OptionChanges()
        return Request(source=wanted.source, steps=steps, options=options)

    def _may_monitor_capture(self, is_for_memory: bool) -> bool:
        """Return whether the monitor's limits allow another capture. One for memory needs no cooldown."""
        limits = self._job.monitor
        earlier_times = self._monitor_capture_times
        if len(earlier_times) >= limits.max_captures:
            return False
        if is_for_memory or not earlier_times:
            return True
        return time.monotonic() - earlier_times[-1] >= limits.cooldown_seconds

    def _serve(self, request_id: str, request: Request | _Unreadable) -> bool:
        """Propose a plan for a request, unless it has one. Return False to try again at the next poll."""
        if any(plan.request_id == request_id for plan in self._plans):
            return True
        plan = self._make_plan(request_id, request)
        if plan is None:
            return False
        number = len(self._plans) + 1
        is_accepted = self._channel.propose(number, plan)
        if is_accepted and plan.refused:
            self._send(LogLine(logging.WARNING, f"A request was refused: {plan.refused}. The job goes on."))
        elif is_accepted:
            seconds = plan.request.seconds
            extent = f"{seconds:g} s" if seconds else f"steps {plan.start_step} to {plan.end_step - 1}"
            text = f"Capturing {extent} on rank {plan.ranks} (asked by: {plan.request.source})."
            self._send(LogLine(logging.INFO, text))
        self._adopt_plans(number)
        return is_accepted

    def _make_plan(self, request_id: str, request: Request | _Unreadable) -> Plan | None:
        """Return the plan for a request, or None while the job's pace is needed and not known."""
        if isinstance(request, _Unreadable):
            return Plan(request_id=request_id, refused=request.reason)
        if len(self._listening_ranks) > 1:
            lead_seconds = _LEAD_POLLS * self._poll_seconds + _LEAD_MARGIN_SECONDS
        else:
            lead_seconds = _LEAD_SECONDS_ALONE
        steps_ahead = self._pace.steps_ahead(lead_seconds, time.monotonic())
        if steps_ahead is None and request.start_step is None and request.seconds is msgspec.UNSET:
            return None
        step = self._furthest_step()
        reachable_step = step + (steps_ahead or 0)
        taken_until = max((plan.end_step for plan in self._plans if plan.start_step <= reachable_step), default=0)
        return make_plan(request_id, request, self._job, self._schedule, max(reachable_step, taken_until), step)

    def _furthest_step(self) -> int:
        """Estimate the step of the rank that is furthest on.

        Ranks that no collective keeps together drift apart. Only in a small job is it cheap to look.
        """
        own_step = self._current_step()
        if len(self._listening_ranks) <= 1 or not self._is_small_job:
            return own_step
        peer_steps = []
        for seen in self._channel.read_statuses().values():
            status = seen.status
            if seen.alive and status.rank != self._job.rank and status.step > own_step:
                age_seconds = min(seen.age_seconds, self._status_file.interval_seconds)
                peer_steps.append(status.step + int((status.steps_per_second or 0) * age_seconds))
        # This rank has gone on while the statuses were read.
        return max([self._current_step(), *peer_steps])

    def _adopt_plans(self, latest_number: int) -> None:
        """Read the plans up to that number, and send the job those that it has not had."""
        while len(self._plans) < latest_number:
            plan = self._channel.read_plan(len(self._plans) + 1)
            if plan is None:
                break
            self._plans.append(plan)
            self._adopted_at.append(time.monotonic())
            if not plan.refused and not plan.request.seconds:
                self._schedule.add(Window(plan.start_step, plan.end_step, self._job.static_param, plan.request.source))
                if plan.request.source == "monitor":
                    self._monitor_capture_times.append(time.monotonic())
        for number in range(self._plans_sent + 1, len(self._plans) + 1):
            if not self._send(NewPlan(number, self._plans[number - 1])):
                break
            self._plans_sent = number


def _read_request(read: Callable[[], Request | None]) -> Request | _Unreadable | None:
    """Return the request, why it is unusable, or None if there is none."""
    try:
        request = read()
        # What could not go into a plan must not block the queue.
        msgspec.json.encode(request)
    except FileNotFoundError:
        return None
    except (ValueError, OSError, RecursionError) as error:
        return _Unreadable(f"it cannot be read: {printable(str(error)).rstrip('.')}")
    return request
