"""One launch of one command. It makes steps when it is given a turn, and stands still in between."""

import contextlib
import select
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import msgspec

from profiler.comparison.command_secrets import hide_secrets
from profiler.comparison.processes import Processes
from profiler.errors import ProfilerError
from profiler.integrations.run_orders import COMPARE_VARIABLE, python_path_with_site
from profiler.plurals import counted
from profiler.store.turns import SOCKET_NAME, JobClock, LaunchOrders, Report, Turn

_LOOK_SECONDS = 0.1
# Ranks that have not made their first step this long after another are taken to make none.
_JOINING_SECONDS = 20.0
# A script whose loop is over is given this long to fail.
_EXIT_SECONDS = 5.0
_FETCH_SECONDS = 5.0


@dataclass(frozen=True)
class Command:
    name: str
    text: str
    on_forward: bool = False
    only: str | None = None
    step_timeout: float = 600.0

    def without_secrets(self, text: str) -> str:
        return hide_secrets(text, self.text)


class CommandFailedError(ProfilerError):
    def __init__(self, message: str, output: list[str]) -> None:
        super().__init__(message)
        self.output = output
        """Its last lines."""


class ScriptEndedError(Exception):
    """It has come to its own end, without a fault."""

    def __init__(self, launch: "Launch") -> None:
        self.launch = launch


class Launch:
    """`while_waiting` is called a few times a second while this launch runs."""

    def __init__(
        self, command: Command, variables: dict[str, str], while_waiting: Callable[["Launch"], None], will_capture: bool
    ) -> None:
        self.command, self.steps = command, 0
        self.start_up_seconds, self.peak_host_bytes, self.has_busy_threads = 0.0, 0, False
        self._while_waiting, self._reports = while_waiting, dict[socket.socket, Report]()
        self._stopped_at: int | None = None
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="compare-")))
            self._clock = stack.enter_context(contextlib.closing(JobClock(str(folder))))
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            self._listener.bind(str(folder / SOCKET_NAME))
            self._listener.listen(1024)
            orders = LaunchOrders(str(folder), command.on_forward, command.only, will_capture)
            environment = {
                **variables,
                COMPARE_VARIABLE: msgspec.json.encode(orders).decode(),
                "PYTHONPATH": python_path_with_site(),
            }
            self._began_ns = time.monotonic_ns()
            self._processes = Processes(command.text, environment, folder / "output")
            stack.callback(self._processes.end)
            self._undo = stack.pop_all()

    @property
    def losses(self) -> list[float | None]:
        """The mean over the ranks that have one."""
        by_step = zip(*(report.losses for report in self._reports.values()), strict=False)
        return [fmean(known) if (known := [one for one in step if one is not None]) else None for step in by_step]

    @property
    def peak_device_bytes(self) -> int | None:
        return max((report.peak_device_bytes or 0 for report in self._reports.values()), default=0) or None

    @property
    def must_run_soon(self) -> bool:
        """A collective that is in flight between two turns would time out."""
        timeouts = [one.group_timeout_seconds for one in self._reports.values() if one.group_timeout_seconds]
        stopped = (time.monotonic_ns() - self._stopped_at) / 1e9 if self._stopped_at else 0
        return stopped > min(timeouts, default=float("inf")) / 3

    def wait_for_first_step(self) -> None:
        self._await_reports(set(), lambda: not self._reports)
        until, expected = time.monotonic() + _JOINING_SECONDS, max(one.ranks_on_host for one in self._reports.values())
        self._await_reports(set(), lambda: len(self._reports) < expected and time.monotonic() < until)
        self.steps, self.start_up_seconds = 1, (self._last_end() - self._began_ns) / 1e9

    def take_turn(self, steps: int, capture_to: str | None = None) -> list[float]:
        """Returns the seconds of each step. They add up to the time until the last rank's device had finished."""
        began = time.monotonic_ns()
        for member in self._reports:
            with contextlib.suppress(OSError):  # Reading from it says what has happened.
                member.send(msgspec.msgpack.encode(Turn(steps, capture_to)), socket.MSG_NOSIGNAL)
        members = set(self._reports)
        if self._stopped_at:
            self._stopped_at = None
            self._clock.resume()
            self._processes.signal_stepping(signal.SIGCONT)
        awaited = set(members)
        self._await_reports(awaited, lambda: bool(awaited), steps)
        self.steps += steps
        ends = [max(ends) for ends in zip(*(self._reports[one].step_ends_ns for one in members), strict=False)]
        return [max(later - earlier, 1) / 1e9 for earlier, later in pairwise([began, *ends])]

    def stand_still(self) -> None:
        self._clock.stop(_FETCH_SECONDS)
        self._processes.signal_stepping(signal.SIGSTOP)
        self._stopped_at = time.monotonic_ns()

    def note_memory(self) -> None:
        now = self._processes.host_bytes({report.process for report in self._reports.values()})
        self.peak_host_bytes = max(self.peak_host_bytes, now)

    def close(self) -> None:
        self._undo.close()
        for member in self._reports:
            member.close()

    def _last_end(self) -> int:
        return max(report.step_ends_ns[-1] for report in self._reports.values())

    def _await_reports(self, awaited: set[socket.socket], is_waiting: Callable[[], bool], steps: int = 1) -> None:
        """Those that have reported are taken out of `awaited`. Others may join meanwhile."""
        until = time.monotonic() + self.command.step_timeout
        while is_waiting():
            ready = select.select([self._listener, *awaited], [], [], _LOOK_SECONDS)[0]
            for sender in ready:
                self._read_report(self._listener.accept()[0] if sender is self._listener else sender)
                awaited.discard(sender)
            if ready:
                continue
            if self._processes.exit_status() is not None:
                raise self._ending()
            if time.monotonic() > until:
                seconds = f"{self.command.step_timeout:g} s (--step-timeout)"
                raise self._failure(
                    f"did not finish {counted(steps, 'step')} in {seconds}, after step {self.steps}."
                    if self.steps
                    else f"made no step in {seconds}. {self._where_steps_come_from()}"
                )
            self._while_waiting(self)

    def _read_report(self, sender: socket.socket) -> None:
        try:
            report = self._reports[sender] = msgspec.msgpack.decode(sender.recv(1 << 20), type=Report)
        except (OSError, msgspec.DecodeError):
            raise self._ending() from None
        self._processes.add_group(report.process_group)
        self.has_busy_threads |= report.has_busy_threads

    def _ending(self) -> Exception:
        until = time.monotonic() + _EXIT_SECONDS
        while self._processes.exit_status() is None and time.monotonic() < until:
            time.sleep(0.01)
        if status := self._processes.exit_status():
            when = f"some time after step {self.steps}" if self.steps else "before its first step"
            how = f"was killed by signal {-status}" if status < 0 else f"failed with exit status {status}"
            return self._failure(f"{how} {when}. Run it by itself, and fix that first.")
        if not self._reports:
            return self._failure(f"ended without a step. {self._where_steps_come_from()}")
        return ScriptEndedError(self)

    def _where_steps_come_from(self) -> str:
        source = "a model's forward pass" if self.command.on_forward else "an optimizer's step()"
        return (
            f"A step ends at {source}{f' (--only {self.command.only})' * bool(self.command.only)} or at "
            "Profiler.step(), in a Python process on this host that has step-profiler installed."
            + " For inference, use --step-on forward."
            * (not self.command.on_forward)
        )

    def _failure(self, what: str) -> CommandFailedError:
        hide = self.command.without_secrets
        return CommandFailedError(
            f"`{hide(self.command.text)}` {what}", list(map(hide, self._processes.end_of_output()))
        )
