"""The thread that polls the control folder, so that step() never touches the file system.

There is no leader to lose. Whichever rank first sees a request proposes the next plan, with a start step far enough
ahead for all to read it in time, and the file system lets only one proposal through.
"""

import contextlib
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from profiler.capture.clock import StepClock
from profiler.capture.control.pace import Pace
from profiler.capture.control.planning import make_plan, window_of
from profiler.capture.control.request_file import FILE_NAME, RequestFile
from profiler.capture.process.capture_signal import take_signal
from profiler.capture.process.threads import Deadline, on_main_thread
from profiler.capture.publishing.ledger import Ledger
from profiler.capture.publishing.output import Output
from profiler.capture.schedule import Schedule, Window
from profiler.config.schema import ProfilerConfig
from profiler.logs import log
from profiler.ranks import format_ranks, parse_ranks, select_ranks
from profiler.store.control import JOBS_FOLDER, JobChannel, Outcome, Plan, Request, Status
from profiler.store.files import make_shared_folder, require_writable
from profiler.store.places import printable

SMALL_JOB_RANKS = 64
STATUS_WRITES_PER_SECOND = 64
FILE_WATCHERS = 4
_OUTCOMES_SHOWN = 8
_MONITOR_STEPS = 3


@dataclass(frozen=True)
class _OwnRequest:
    """A request that arose inside this process. Other ranks may have had the same one."""

    source: str
    steps: int
    at_step: int


class Listener:
    def __init__(
        self,
        config: ProfilerConfig,
        output: Output,
        clock: StepClock,
        schedule: Schedule,
        ledger: Ledger,
        expect: Callable[[Window, bool], None],
        describe_state: Callable[[], str],
    ) -> None:
        self._config, self._output, self._clock, self._schedule, self._ledger = config, output, clock, schedule, ledger
        self._expect, self._describe_state = expect, describe_state
        self._rank, self._world_size = output.position.rank, output.position.world_size
        everyone = list(range(self._world_size))
        self._listening = everyone if config.monitor.enable else select_ranks(config.ranks, self._world_size)
        self._poll_seconds = 0.25 if len(self._listening) <= SMALL_JOB_RANKS else 0.5
        self._status_seconds = max(2.0, len(self._listening) / STATUS_WRITES_PER_SECOND)
        control = Path(config.dynamic_param.config_path).absolute()
        self._channel = JobChannel(control, output.run)
        with contextlib.suppress(OSError):  # The next line says what is wrong.
            if control.parent == output.root:
                make_shared_folder(control)
            make_shared_folder(control / JOBS_FOLDER)
        require_writable(self._channel.inbox, "dynamic_param.config_path")
        watches_file = config.profile_type == "dynamic" and self._rank in self._listening[:FILE_WATCHERS]
        self._file = RequestFile(control, config.static_param) if watches_file else None
        self._pace = Pace(clock.step, time.monotonic())
        self._plans: list[Plan] = []
        self._granted: set[int] = set()
        self._automatic_at: list[float] = []
        self._own_requests: deque[_OwnRequest] = deque(maxlen=16)
        self._edits: deque[tuple[str, Request | str]] = deque(maxlen=16)
        self._reported: tuple[float, Any] = (0.0, None)
        self.release_signal: Callable[[], None] = lambda: None
        self.records: str | None = None
        # A held lock is much cheaper to wait on than an Event.
        self._closing = threading.Lock()
        self._closing.acquire()
        self._thread = threading.Thread(target=self._run, name="profiler-listener", daemon=True)

    @property
    def has_peers(self) -> bool:
        return len(self._listening) > 1

    def start(self) -> None:
        self._take_signal()
        with self._ledger.absorbing("Writing the status"):
            self._report(self._describe_state())
        self._thread.start()

    def ask(self, source: str, steps: int | None = None) -> None:
        """Ask for a capture on all selected ranks. Safe in a signal handler."""
        length = self._config.static_param.end_step - self._config.static_param.start_step
        usual = min(
            max(length, _MONITOR_STEPS) if source == "monitor" else length, self._config.dynamic_param.max_steps
        )
        self._own_requests.append(_OwnRequest(source, steps or usual, self._clock.step))

    def close(self, deadline: Deadline) -> None:
        self.release_signal()
        with contextlib.suppress(RuntimeError):
            self._closing.release()
        self._thread.join(min(max(deadline.left, 0.5), 5))
        if self._own_requests:
            self._ledger.warn(
                f"The job stopped at step {self._clock.step}, before the capture that {self._own_requests[0].source} "
                "asked for."
            )

    def _take_signal(self) -> None:
        name = self._config.dynamic_param.signal
        if name and not on_main_thread():
            self._ledger.warn(
                f"dynamic_param.signal ({name}) is off: Python only lets start() take it on the main thread."
            )
        elif name:
            self.release_signal = take_signal(name, lambda: self.ask("signal"))

    def _run(self) -> None:
        while not self._closing.acquire(timeout=self._poll_seconds):
            with self._ledger.absorbing("Reading the control folder"):
                self._poll()
            with self._ledger.absorbing("Writing the status"):
                self._report(self._describe_state())
        with self._ledger.absorbing("Writing the status"):
            self._report("stopped")

    def _poll(self) -> None:
        self._pace.observe(self._clock.step, time.monotonic())
        numbers, request_ids = self._channel.look()
        self._adopt(numbers[-1] if numbers else 0)
        self._notice_edit()
        for request_id in request_ids:
            if self._serve(request_id, self._read(partial(self._channel.read_request, request_id))):
                self._channel.withdraw(request_id)
        while self._edits and self._serve(*self._edits[0]):
            self._edits.popleft()
        while self._own_requests and self._grant(self._own_requests[0]):
            self._own_requests.popleft()

    def _notice_edit(self) -> None:
        file = self._file
        if file and file.may_have_changed() and (edit := file.new_edit()):
            request = self._read(lambda: file.read(self._output.save_path))
            if request is not None:
                self._edits.append((edit, f"{FILE_NAME}: {request}" if isinstance(request, str) else request))
            elif self._rank == self._listening[0]:
                log.info(
                    "%s has start_step 0, which asks for nothing. Use -1 for a capture as soon as possible.", FILE_NAME
                )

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

    def _grant(self, asked: _OwnRequest) -> bool:
        for number, plan in enumerate(self._plans):
            is_alike = (plan.request.source, plan.request.steps) == (asked.source, asked.steps)
            if is_alike and plan.start_step >= asked.at_step and number not in self._granted:
                self._granted.add(number)  # Another rank asked for the same.
                return True
        if asked.source == "monitor":
            limits, earlier = self._config.monitor, self._automatic_at
            if len(earlier) >= limits.max_captures or (
                earlier and time.monotonic() - earlier[-1] < limits.cooldown_seconds
            ):
                return True
        number = len(self._plans)
        is_served = self._serve(f"{asked.source}-{number}", Request(source=asked.source, steps=asked.steps))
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
            lead_seconds = 2 * self._poll_seconds + 0.5 if self.has_peers else 0.25
            ahead = self._pace.steps_ahead(lead_seconds, time.monotonic())
            if ahead is None and request.start_step is None:
                return False
            step = self._furthest_step()
            taken = max((plan.end_step for plan in self._plans if plan.start_step <= step + (ahead or 0)), default=0)
            plan = make_plan(
                request_id,
                request,
                self._config,
                self._world_size,
                self._schedule,
                max(step + (ahead or 0), taken),
                step,
            )
        number = len(self._plans) + 1
        is_ours = self._channel.propose(number, plan)
        if is_ours and plan.refused:
            log.warning("A request was refused: %s. The job goes on.", plan.refused)
        elif is_ours:
            log.info(
                "Capturing steps %d to %d on rank %s (asked by: %s).",
                plan.start_step,
                plan.end_step - 1,
                plan.ranks,
                plan.request.source,
            )
        self._adopt(number)
        return is_ours

    def _furthest_step(self) -> int:
        """Ranks that no collective keeps together drift apart. In a small job it is cheap to look."""
        step = self._clock.step
        if not self.has_peers or len(self._listening) > SMALL_JOB_RANKS:
            return step
        others = [
            seen for seen in self._channel.read_statuses().values() if seen.alive and seen.status.rank != self._rank
        ]
        ahead = [
            seen.status.step + int((seen.status.steps_per_second or 0) * min(seen.age_seconds, self._status_seconds))
            for seen in others
            if seen.status.step > step
        ]
        return max([self._clock.step, *ahead])

    def _adopt(self, latest: int) -> None:
        while len(self._plans) < latest and (plan := self._channel.read_plan(len(self._plans) + 1)):
            self._plans.append(plan)
            if plan.refused:
                self._ledger.last_error = f"A request was refused: {plan.refused}."
                continue
            if plan.request.source == "monitor":
                self._automatic_at.append(time.monotonic())
            self._expect(window_of(len(self._plans), plan, self._config), self._rank in parse_ranks(plan.ranks))

    def _report(self, state: str) -> None:
        latest = list(self._ledger.by_plan.items())[-_OUTCOMES_SHOWN:]
        outcomes = {number: Outcome(capture.state, capture.paths, capture.error) for number, capture in latest}
        news = (state, outcomes, self._ledger.last_error)
        written_at, last_news = self._reported
        if news == last_news and time.monotonic() - written_at < self._status_seconds:
            return
        self._reported = (time.monotonic(), news)
        self._channel.write_status(
            Status(
                rank=self._rank,
                world_size=self._world_size,
                listening_ranks=format_ranks(self._listening),
                host=socket.gethostname(),
                pid=os.getpid(),
                step=self._clock.step,
                steps_per_second=0.0 if state == "hanging" else self._pace.steps_per_second(time.monotonic()),
                state=state,
                last_error=self._ledger.last_error,
                interval_seconds=self._status_seconds,
                outcomes=outcomes,
                records=self.records,
            )
        )
