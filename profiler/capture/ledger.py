"""The record of what became of each capture, and of every fault of profiling.

A fault never stops the job. It is logged once, shown by `profiler status`, and raised from step() or stop() only under
`strict`. At stop(), the job is also told from this record which windows it never reached, and where its traces are.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from profiler.capture.clock import StepClock
from profiler.capture.events import Event
from profiler.capture.guard import is_meant_for_the_job
from profiler.common.errors import ProfilerError, describe
from profiler.common.logs import log, log_closing_message
from profiler.common.ranks import format_ranks, with_rank_prefix
from profiler.config.schema import ProfilerConfig
from profiler.records.schedule import Schedule

State = Literal["recording", "exported", "published", "partial", "failed", "skipped", "missed"]

ANOTHER_PROFILER_STARTED = "another profiler started in this process"
"""Why a window was ended to make way. It becomes a part of the capture's error."""

# The states of a capture that has left no trace, and how a warning words each.
_VERBS_OF_FAILURE: dict[State, str] = {"skipped": "was skipped", "missed": "was missed", "failed": "failed"}
# After this many different causes all are forgotten, so that a long job's memory of them stays small.
_MAX_REMEMBERED_CAUSES = 100


@dataclass
class Capture:
    """One capture on this rank. Checkpoints can hold one, so its module and fields must stay."""

    steps: list[int]
    """The global steps that it holds, or was meant to hold."""
    state: State
    paths: list[str] = field(default_factory=list)
    """The published trace. While it is not published, the raw export if there is one."""
    error: str | None = None
    """Why it failed, was skipped, or is partial."""
    seconds: float | None = None
    """How long it was to last, if it goes by time. `steps` then has the step in which it began."""


class Ledger:
    """The captures and faults of one session."""

    def __init__(
        self,
        captures: list[Capture],
        clock: StepClock,
        rank: int,
        world_size: int,
        strict: bool,
        on_event: Callable[[Event], None],
    ) -> None:
        """Begin a session's record. `captures` is the profiler's list, to which all of its sessions add."""
        self.session_captures: list[Capture] = []
        self.captures_by_plan: dict[int, Capture] = {}
        """The captures that were requested through the control folder, by the number of their plan there."""
        self.displaced_capture: Capture | None = None
        """The latest capture that had to make way for another profiler before it had recorded anything."""
        self.last_error: str | None = None
        self.on_event = on_event
        self.on_change: Callable[[], None] = lambda: None
        """This is called, from any thread, when a capture has changed its state or there is a new error."""
        self._all_captures = captures
        self._clock = clock
        self._rank = rank
        self._world_size = world_size
        self._strict = strict
        self._logged_causes: set[str] = set()
        self._faults_to_raise: list[str] = []

    def add(self, capture: Capture, plan: int | None) -> Capture:
        """Record a new capture, and return it."""
        self._all_captures.append(capture)
        self.session_captures.append(capture)
        if plan is not None:
            self.captures_by_plan[plan] = capture
        return capture

    def settle(self, capture: Capture, state: State) -> None:
        """Give the capture its final state, and send an event about it."""
        # A capture that was never recorded is added in its final state, and has had no event yet.
        is_news = state != capture.state or state in _VERBS_OF_FAILURE
        capture.state = state
        if is_news:
            first_step = capture.steps[0]
            detail = f" ({capture.error})" if capture.error else ""
            message = f"The capture at step {first_step}: {state}{detail}."
            self.on_event(Event("capture", self._rank, first_step, message, paths=tuple(capture.paths)))
        self.on_change()

    def fail(self, capture: Capture, state: State, cause: str) -> None:
        """Settle a capture that has gone wrong, and report that as a fault."""
        capture.error = cause
        self.settle(capture, state)
        verb = _VERBS_OF_FAILURE.get(state, "has a fault")
        # Causes that differ only in a step or a size are logged once.
        cause_without_numbers = re.sub(r"\d+", "", cause)
        self.fault(f"The capture at step {capture.steps[0]} {verb}: {cause}.", cause_without_numbers)

    def warn(self, message: str, cause: str | None = None) -> None:
        """Log a warning, once for each cause. Without a cause, the message counts as one."""
        self.last_error = message
        self.log_once(message, cause)
        self.on_change()

    def log_once(self, message: str, cause: str | None = None) -> None:
        """Log a warning that is no error, and that `status` does not show."""
        cause = cause or message
        if cause not in self._logged_causes:
            if len(self._logged_causes) >= _MAX_REMEMBERED_CAUSES:
                self._logged_causes.clear()
            self._logged_causes.add(cause)
            log.warning("%s", with_rank_prefix(self._rank, self._world_size, message))

    def fault(self, message: str, cause: str | None = None) -> None:
        """Warn of a fault, from any thread. Under `strict`, the next step() or stop() also raises it."""
        self.warn(message, cause)
        if self._strict:
            self._faults_to_raise.append(message)
            self._clock.wake = 0

    @contextlib.contextmanager
    def absorbing(self, activity: str) -> Iterator[None]:
        """Turn an error in the block into a fault, unless it is meant for the job. Unlike a Guard, turn nothing off."""
        try:
            yield
        except Exception as error:
            if is_meant_for_the_job(error):
                raise
            log.debug("%s failed", activity, exc_info=True)
            self.fault(f"{activity} failed: {describe(error)}. The job goes on.", f"{activity} {type(error)}")

    @property
    def must_raise(self) -> bool:
        """Whether `raise_if_strict` has a fault to raise."""
        return bool(self._faults_to_raise)

    def raise_if_strict(self) -> None:
        """Under `strict`, raise the faults since the last call as one ProfilerError."""
        if not self._faults_to_raise:
            return
        messages = self._faults_to_raise
        self._faults_to_raise = []
        distinct_messages = dict.fromkeys(messages)
        error = ProfilerError(" ".join(distinct_messages))
        error.is_for_the_job = True
        raise error


def note_windows_not_reached(ledger: Ledger, schedule: Schedule, last_step: int) -> None:
    """Record the windows that are still pending at stop() as missed.

    The rest of a repeating schedule is not missed, unless the session has no capture at all.
    """
    while pending := schedule.pending():
        window = pending[0]
        schedule.finish(window)
        if window.start < last_step:
            cause = f"the job passed its window at step {window.start} while the recorder was not free"
        elif window.source != "schedule" or not ledger.session_captures:
            cause = f"the job stopped at step {last_step}, before its window at step {window.start}"
        else:
            schedule.end_static()
            continue
        steps = list(range(window.start, window.end))
        ledger.add(Capture(steps, "missed", error=cause), window.plan)


def warn_if_nothing_was_captured(ledger: Ledger, config: ProfilerConfig, first_step: int, last_step: int) -> None:
    """Warn at stop() if every window was missed, or if all of them lay before the job's first step."""
    captures = ledger.session_captures
    if not captures:
        if config.profile_type == "static":
            ledger.warn(
                f"Nothing was captured: the job started at step {first_step}, after its last window. "
                f"start_step ({config.static_param.start_step}) and end_step count global steps."
            )
        return
    if any(capture.state != "missed" for capture in captures):
        return

    cause = captures[-1].error
    if captures[-1] is ledger.displaced_capture:
        remedy = "Torch allows one at a time, so use the other outside this one's window."
    elif last_step == first_step:
        remedy = "Call step() after each step. To record one block of code, use `with profiler.record() as recording:`."
    else:
        remedy = "Lower static_param.start_step, or run for longer."
    ledger.warn(f"Nothing was captured: {cause}. {remedy}")


def say_where_traces_are(ledger: Ledger, save_path: str) -> None:
    """Log the folder of the session's latest trace, and the command that analyses it."""
    saved_captures = [
        capture for capture in ledger.session_captures if capture.state in ("published", "partial") and capture.paths
    ]
    if not saved_captures:
        return
    latest = saved_captures[-1]
    noun = "steps" if len(latest.steps) > 1 else "step"
    extent = f"{latest.seconds:g} s" if latest.seconds else f"{noun} {format_ranks(latest.steps)}"
    if len(saved_captures) == 1:
        summary = f"Captured {extent}"
    else:
        summary = f"Made {len(saved_captures)} captures, the latest of {extent}"
    log_closing_message(f"{summary}, in {os.path.dirname(latest.paths[-1])}", save_path)
