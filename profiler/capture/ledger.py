"""
What the job is told at stop(): which windows it never reached, and where its traces are.

What became of each capture, and every fault of profiling.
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
from profiler.common.logs import log, say_what_to_run
from profiler.common.ranks import format_ranks, said_by_rank
from profiler.config.schema import ProfilerConfig
from profiler.records.schedule import Schedule

State = Literal["recording", "exported", "published", "partial", "failed", "skipped", "missed"]
_MAX_REMEMBERED_FAULTS = 100


@dataclass
class Capture:
    """One capture on this rank."""

    steps: list[int]
    """The global steps that it holds, or was meant to hold."""
    state: State
    paths: list[str] = field(default_factory=list)
    """The published trace. While it is not published, the raw export if there is one."""
    error: str | None = None
    """Why it failed, was skipped, or is partial."""


class Ledger:
    def __init__(
        self,
        captures: list[Capture],
        clock: StepClock,
        rank: int,
        world_size: int,
        strict: bool,
        on_event: Callable[[Event], None],
    ) -> None:
        self.own_captures: list[Capture] = []
        """Those of this session, out of all the profiler's."""
        self.by_plan: dict[int, Capture] = {}
        self.last_error: str | None = None
        self.on_event = on_event
        self.on_change: Callable[[], None] = lambda: None
        """Called from any thread, when a capture has moved on or there is a new error."""
        self._all_captures = captures
        self._clock = clock
        self._rank, self._world_size = rank, world_size
        self._strict = strict
        self._logged: set[str] = set()
        self._unraised: list[str] = []

    @property
    def must_raise(self) -> bool:
        return bool(self._unraised)

    def add(self, capture: Capture, plan: int | None) -> Capture:
        self._all_captures.append(capture)
        self.own_captures.append(capture)
        if plan is not None:
            self.by_plan[plan] = capture
        return capture

    def warn(self, message: str, cause: str | None = None) -> None:
        """Log once for each cause."""
        self.last_error = message
        if (cause or message) not in self._logged:
            if len(self._logged) >= _MAX_REMEMBERED_FAULTS:
                self._logged.clear()
            self._logged.add(cause or message)
            log.warning("%s", said_by_rank(self._rank, self._world_size, message))
        self.on_change()

    def fault(self, message: str, cause: str | None = None) -> None:
        """From any thread. Under `strict`, the next step() or stop() raises it."""
        self.warn(message, cause)
        if self._strict:
            self._unraised.append(message)
            self._clock.wake = 0

    def settle(self, capture: Capture, state: State) -> None:
        """The capture has reached its last state."""
        is_news, capture.state = state != capture.state or state in ("missed", "skipped", "failed"), state
        if is_news:
            message = f"The capture at step {capture.steps[0]}: {state}{f' ({capture.error})' * bool(capture.error)}."
            self.on_event(Event("capture", self._rank, capture.steps[0], message, paths=tuple(capture.paths)))
        self.on_change()

    def fail(self, capture: Capture, state: State, cause: str) -> None:
        capture.error = cause
        self.settle(capture, state)
        verb = {"skipped": "was skipped", "missed": "was missed", "failed": "failed"}.get(state, "has a fault")
        self.fault(f"The capture at step {capture.steps[0]} {verb}: {cause}.", re.sub(r"\d+", "", cause))

    @contextlib.contextmanager
    def absorbing(self, activity: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_meant_for_the_job(error):
                raise
            log.debug("%s failed", activity, exc_info=True)
            self.fault(f"{activity} failed: {describe(error)}. The job goes on.", f"{activity} {type(error)}")

    def raise_if_strict(self) -> None:
        if self._unraised:
            messages, self._unraised = self._unraised, []
            error = ProfilerError(" ".join(dict.fromkeys(messages)))
            error.is_for_the_job = True
            raise error


_NO_STEP = "Call step() after each step. To record one block of code, use `with profiler.record() as recording:`."


def note_windows_not_reached(
    ledger: Ledger, schedule: Schedule, config: ProfilerConfig, first_step: int, step: int, is_first_rank: bool
) -> None:
    """What is true of the whole job is logged by its first rank alone."""
    while pending := schedule.pending():
        window = pending[0]
        schedule.finish(window)
        if window.start < step:
            cause = f"the job passed its window at step {window.start} while the recorder was not free"
        elif window.source != "schedule" or not ledger.own_captures:
            cause = f"the job stopped at step {step}, before its window at step {window.start}"
        else:
            schedule.end_static()
            continue
        ledger.add(Capture(list(range(window.start, window.end)), "missed", error=cause), window.plan)
    missed = [capture for capture in ledger.own_captures if capture.state == "missed"]
    if not is_first_rank:
        return
    if missed and len(missed) == len(ledger.own_captures):
        remedy = _NO_STEP if step == first_step else "Lower static_param.start_step, or run for longer."
        if "another profiler" in (missed[-1].error or ""):
            remedy = "Torch allows one at a time, so use the other outside this one's window."
        ledger.warn(f"Nothing was captured: {missed[-1].error}. {remedy}")
    elif not ledger.own_captures and config.profile_type == "static":
        ledger.warn(
            f"Nothing was captured: the job started at step {first_step}, after its last window. "
            f"start_step ({config.static_param.start_step}) and end_step count global steps."
        )


def say_where_traces_are(ledger: Ledger, save_path: str) -> None:
    saved = [one for one in ledger.own_captures if one.state in ("published", "partial") and one.paths]
    if saved:
        steps = saved[-1].steps
        latest = f"step{'s' * (len(steps) > 1)} {format_ranks(steps)}"
        what = f"Captured {latest}" if len(saved) == 1 else f"Made {len(saved)} captures, the latest of {latest}"
        say_what_to_run(f"{what}, in {os.path.dirname(saved[-1].paths[-1])}", save_path)
