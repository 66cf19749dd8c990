"""
The watcher's thread that polls the control folder, and writes the rank's status there.

There is no leader to lose. Whichever rank first sees a request proposes the next plan, with a start step far enough
ahead for all to read it in time, and the file system lets only one proposal through.

One rank's status in the control folder.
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
from profiler.common.ranks import format_ranks, said_by_rank, select_ranks
from profiler.common.units import printable
from profiler.records.attempt import Ending
from profiler.records.control import JobChannel, OptionChanges, Plan, Request, Status
from profiler.records.journal_notes import (
    GOT_SIGTERM,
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
from profiler.watcher.planning import FILE_NAME, Pace, RequestFile, make_plan
from profiler.watcher.record_files import shared_folder

_WRITES_PER_SECOND = 64


class Health(NamedTuple):
    """What the monitor knows of the rank just now."""

    is_hanging: bool = False
    is_quiet: bool = False
    is_at_work: bool = False
    where: str | None = None


_NOTHING_KNOWN = Health()


def listening_ranks(job: JobDescription) -> list[int]:
    return list(range(job.world_size)) if job.monitor.enable else select_ranks(job.ranks, job.world_size)


class StatusFile:
    def __init__(self, job: JobDescription) -> None:
        listening = listening_ranks(job)
        self.channel = JobChannel(Path(job.dynamic_param.config_path), job.run)
        self.interval_seconds = max(2.0, len(listening) / _WRITES_PER_SECOND)
        self._job, self._listening = job, format_ranks(listening)
        self._written: tuple[float, object] = (0.0, None)

    def report(
        self,
        state: CaptureState,
        step: int,
        steps_per_second: float | None,
        cause: str | None = None,
        ending: Ending | None = None,
        health: Health = _NOTHING_KNOWN,
    ) -> None:
        """It is written if it has news, and otherwise once in each interval."""
        job, (written_at, written) = self._job, self._written
        news = (state, cause, ending, health.is_at_work, step == job.first_step)
        if news == written and time.monotonic() - written_at < self.interval_seconds:
            return
        self._written = (time.monotonic(), news)
        self.channel.write_status(
            Status(
                rank=job.rank,
                world_size=job.world_size,
                listening_ranks=self._listening,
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
                is_at_work=health.is_at_work,
            )
        )


_SMALL_JOB_RANKS = 64
_RANKS_THAT_READ_THE_FILE = 4
_RANKS_THAT_MAY_WORK_ALONE = 16
_MONITOR_STEPS = 3
_FOR_MEMORY = OptionChanges(with_cpu=True, with_memory=True, with_stack=True)


def reads_request_file(job: JobDescription) -> bool:
    return job.is_dynamic and job.rank in listening_ranks(job)[:_RANKS_THAT_READ_THE_FILE]


class Listener:
    def __init__(self, job: JobDescription, step: Callable[[], int], send: Callable[[Message], bool]) -> None:
        self._job, self._step, self._send = job, step, send
        self._listening, self._status = listening_ranks(job), StatusFile(job)
        self._channel, self._schedule = self._status.channel, Schedule(job.schedule, job.first_step)
        self._poll_seconds = 0.25 if len(self._listening) <= _SMALL_JOB_RANKS else 0.5
        file = RequestFile(Path(job.dynamic_param.config_path), job.static_param, job.request_file_at_start)
        self._file = file if reads_request_file(job) else None
        self._pace = Pace(job.first_step, time.monotonic())
        self._plans: list[Plan] = []
        self._plans_passed_on = 0
        self._granted: set[int] = set()
        self._automatic_at: list[float] = []
        self._wishes: deque[CaptureWanted] = deque(maxlen=16)
        self._edits: deque[tuple[str, Request | str]] = deque(maxlen=16)
        self._state = CaptureState("idle", {}, None)
        self._health, self._is_suspended = Health(), False
        self.a_peer_is_at_work = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def update(self, notes: list[Note], health: Health, is_suspended: bool) -> None:
        """From the watcher's main thread."""
        self._health, self._is_suspended = health, is_suspended
        for note in notes:
            if isinstance(note, CaptureState):
                self._state = note
            elif isinstance(note, CaptureWanted):
                self._wishes.append(note)
            elif isinstance(note, PlannedWindow):
                self._schedule.add(Window(note.start, note.end, self._job.static_param, note.source))

    def finish(self, ended: Ended) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()
        is_dead = ended.was_killed and ended.reason != GOT_SIGTERM
        state = replace(self._state, state="silent" if is_dead else "stopped")
        with self._absorbing("Writing the status"):
            self._status.report(state, self._step(), None, ended.reason, ended.ending)
        if self._wishes:
            text = (
                f"The job stopped at step {self._step()}, before the capture that {self._wishes[0].source} asked for."
            )
            self._send(LogLine(logging.WARNING, said_by_rank(self._job.rank, self._job.world_size, text)))

    def _run(self) -> None:
        seconds = 0.0
        while not self._closing.wait(seconds):
            seconds = self._poll_seconds
            with self._absorbing("Reading the control folder"):
                self._poll()
            with self._absorbing("Writing the status"):
                self._report()

    @contextlib.contextmanager
    def _absorbing(self, activity: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._send(Fault(f"{activity} failed: {describe(error)}. The job goes on.", f"{activity} {type(error)}"))

    def _report(self) -> None:
        state, step = self._state, self._step()
        if self._is_suspended:
            self._status.report(replace(state, state="silent"), step, None, "the job is suspended")
        elif self._health.is_hanging:
            self._status.report(replace(state, state="hanging"), step, 0.0, health=self._health)
        else:
            self._status.report(state, step, self._pace.steps_per_second(time.monotonic()), health=self._health)

    def _poll(self) -> None:
        self._pace.observe(self._step(), time.monotonic())
        for window in self._schedule.pending():
            if window.end <= self._step():
                self._schedule.finish(window)
        # The ranks that evaluate or save while others wait are among the first.
        peers = (
            self._channel.read_statuses(_RANKS_THAT_MAY_WORK_ALONE)
            if self._health.is_quiet and not self._health.is_hanging and self._job.world_size > 1
            else {}
        )
        self.a_peer_is_at_work = any(
            seen.alive and seen.status.is_at_work for rank, seen in peers.items() if rank != self._job.rank
        )
        numbers, request_ids = self._channel.look()
        self._adopt(numbers[-1] if numbers else 0)
        self._notice_edit()
        for request_id in request_ids:
            if self._serve(request_id, self._read(partial(self._channel.read_request, request_id))):
                self._channel.withdraw(request_id)
        while self._edits and self._serve(*self._edits[0]):
            self._edits.popleft()
        while self._wishes and self._grant(self._wishes[0]):
            self._wishes.popleft()

    def _notice_edit(self) -> None:
        file = self._file
        if file and file.may_have_changed() and (edit := file.new_edit()):
            request = self._read(lambda: file.read(self._job.static_param.save_path))
            if request is not None:
                self._edits.append((edit, f"{FILE_NAME}: {request}" if isinstance(request, str) else request))
            elif self._job.rank == self._listening[0]:
                text = (
                    f"{FILE_NAME} has start_step 0, which asks for nothing. Use -1 for a capture as soon as possible."
                )
                self._send(LogLine(logging.INFO, text))

    @staticmethod
    def _read(read: Callable[[], Request | None]) -> Request | str | None:
        """The request, why it is unusable, or None if there is none."""
        try:
            request = read()
            msgspec.json.encode(request)  # What could not go into a plan must not block the queue.
            return request
        except FileNotFoundError:
            return None
        except (ValueError, OSError, RecursionError) as error:
            return f"it cannot be read: {printable(str(error)).rstrip('.')}"

    def _grant(self, asked: CaptureWanted) -> bool:
        """A wish that arose inside this rank. False means: try again at the next poll."""
        length = self._job.static_param.end_step - self._job.static_param.start_step
        length = max(length, _MONITOR_STEPS) if asked.source == "monitor" else length
        steps = asked.steps or min(length, self._job.dynamic_param.max_steps)
        changes = _FOR_MEMORY if asked.is_for_memory else OptionChanges()
        request = Request(source=asked.source, steps=steps, options=changes)
        for number, plan in enumerate(self._plans):
            # Another rank asked for the same. A job gets only one capture for its memory.
            is_new = plan.start_step >= asked.at_step and number not in self._granted
            if plan.request == request and (is_new or asked.is_for_memory):
                self._granted.add(number)
                return True
        if asked.source == "monitor":
            limits, earlier = self._job.monitor, self._automatic_at
            is_too_soon = earlier and time.monotonic() - earlier[-1] < limits.cooldown_seconds
            if len(earlier) >= limits.max_captures or (is_too_soon and not asked.is_for_memory):
                return True
        number = len(self._plans)
        is_served = self._serve(f"{asked.source}-{number}", request)
        if is_served:
            self._granted.add(number)
        return is_served

    def _serve(self, request_id: str, request: Request | str | None) -> bool:
        """False means: try again at the next poll."""
        if request is None or any(plan.request_id == request_id for plan in self._plans):
            return True
        if isinstance(request, str):
            plan = Plan(request_id=request_id, refused=request)
        else:
            # Alone, a rank only needs the time to write the plan.
            lead_seconds = 2 * self._poll_seconds + 0.5 if len(self._listening) > 1 else 0.25
            ahead = self._pace.steps_ahead(lead_seconds, time.monotonic())
            if ahead is None and request.start_step is None:
                return False
            step = self._furthest_step()
            taken = max((plan.end_step for plan in self._plans if plan.start_step <= step + (ahead or 0)), default=0)
            plan = make_plan(request_id, request, self._job, self._schedule, max(step + (ahead or 0), taken), step)
        number = len(self._plans) + 1
        is_ours = self._channel.propose(number, plan)
        if is_ours and plan.refused:
            self._send(LogLine(logging.WARNING, f"A request was refused: {plan.refused}. The job goes on."))
        elif is_ours:
            steps = f"steps {plan.start_step} to {plan.end_step - 1}"
            self._send(
                LogLine(logging.INFO, f"Capturing {steps} on rank {plan.ranks} (asked by: {plan.request.source}).")
            )
        self._adopt(number)
        return is_ours

    def _furthest_step(self) -> int:
        """Ranks that no collective keeps together drift apart. In a small job it is cheap to look."""
        step = self._step()
        if not 1 < len(self._listening) <= _SMALL_JOB_RANKS:
            return step
        others = [
            seen for seen in self._channel.read_statuses().values() if seen.alive and seen.status.rank != self._job.rank
        ]
        ahead = [
            seen.status.step
            + int((seen.status.steps_per_second or 0) * min(seen.age_seconds, self._status.interval_seconds))
            for seen in others
            if seen.status.step > step
        ]
        return max([self._step(), *ahead])

    def _adopt(self, latest: int) -> None:
        while len(self._plans) < latest and (plan := self._channel.read_plan(len(self._plans) + 1)):
            self._plans.append(plan)
            if not plan.refused:
                self._schedule.add(Window(plan.start_step, plan.end_step, self._job.static_param, plan.request.source))
                self._automatic_at += [time.monotonic()] * (plan.request.source == "monitor")
        for number in range(self._plans_passed_on + 1, len(self._plans) + 1):
            if not self._send(NewPlan(number, self._plans[number - 1])):
                break
            self._plans_passed_on = number
