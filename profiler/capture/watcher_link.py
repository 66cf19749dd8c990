"""
The job's side of its watcher: the journal that it writes, and what it does with the watcher's messages.

Start the watcher, start it again if it dies, and pass on what it says.
"""

import contextlib
import ctypes
import dataclasses
import logging
import os
import re
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec

from profiler.capture.clock import StepClock
from profiler.capture.events import Event
from profiler.capture.ledger import Ledger
from profiler.capture.monitor import MonitorRecorder, describe_launch, time_before_start
from profiler.capture.output import Output
from profiler.capture.private.exit_and_fork import write_exit_status_to
from profiler.capture.private.signals import absorb_signal, take_signal
from profiler.capture.private.threads import Deadline, on_main_thread, start_thread, within
from profiler.common.helper_process import HelperProcess, calling_main
from profiler.common.logs import log
from profiler.common.ranks import parse_ranks
from profiler.common.units import printable
from profiler.config.schema import ProfilerConfig
from profiler.records import journal_notes as notes
from profiler.records.attempt import exit_status_path
from profiler.records.control import JOBS_FOLDER, JobChannel, Outcome
from profiler.records.journal import WATCHER_IS_UP, Journal, JournalWriter
from profiler.records.journal_notes import LogLine, Message
from profiler.records.memory import HeldMemory
from profiler.records.schedule import Window, window_of
from profiler.storage.file_systems import make_shared_folder, require_writable
from profiler.storage.layout import JOURNAL_SUFFIX, MONITOR_FOLDER, RANK_NAME, monitor_folder, note_destination
from profiler.watcher.arrivals import unix_offset_ns
from profiler.watcher.control import StatusFile, listening_ranks, reads_request_file
from profiler.watcher.job_process import JobProcess, find_py_spy
from profiler.watcher.main import finish_journal
from profiler.watcher.planning import RequestFile

_MAX_MESSAGE_BYTES = 1 << 18
_MAX_FAILURES = 3
_RESTART_SECONDS = 0.2
_PR_SET_PTRACER = 0x59616D61
_decode = msgspec.msgpack.Decoder(Message).decode


class WatcherProcess:
    def __init__(self, journal: Journal, receive: Callable[[Message], object], on_restart: Callable[[], None]) -> None:
        self._journal, self._receive, self._on_restart = journal, receive, on_restart
        self._closing, self._lock = threading.Event(), threading.Lock()
        self._process: HelperProcess | None = None
        self._socket: socket.socket | None = None
        self._has_finished = False
        try:
            self._start()
        except OSError as error:
            self._give_up(error)
        self._thread = start_thread("watcher", self._run)

    def wake(self) -> None:
        """Have it read the journal now. Safe in a signal handler."""
        with contextlib.suppress(OSError):
            if self._socket:
                self._socket.send(b"!", socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def close(self, deadline: Deadline) -> bool:
        """Once the journal has its last note. False if the watcher has left its work to the caller."""
        with self._lock:
            self._closing.set()
            # A watcher that is still starting would take longer than the work does.
            if self._journal.words[WATCHER_IS_UP]:
                self.wake()
            else:
                self._kill()
        self._thread.join(deadline.left)
        if self._thread.is_alive():
            self._kill()
            raise TimeoutError
        return self._has_finished

    def leave_in_child(self) -> None:
        if self._socket:
            self._socket.close()

    def _kill(self) -> None:
        if self._process:
            self._process.kill()

    def _start(self) -> None:
        self._journal.words[WATCHER_IS_UP], self._has_finished = 0, False
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(True)  # The job may have set a default timeout.
        with theirs, contextlib.ExitStack() as stack:
            theirs.setblocking(True)
            files = [self._journal.fileno()]
            with contextlib.suppress(OSError, AttributeError):  # Before Linux 5.3, or where a container refuses it.
                files.append(os.pidfd_open(os.getpid()))
                stack.callback(os.close, files[-1])
            socket.send_fds(self._socket, [b"!"], files)
            self._process = HelperProcess(
                calling_main("profiler.watcher.main", str(self._journal.path)), theirs.fileno()
            )
        _allow_py_spy(self._process.pid or 0)

    def _run(self) -> None:
        failures = 0
        while self._process and self._socket:
            with self._socket, contextlib.suppress(OSError):
                while message := self._socket.recv(_MAX_MESSAGE_BYTES):
                    self._receive(_decode(message))
            status = self._process.wait()
            self._has_finished = status == 0 and self._closing.is_set() and not self._journal.path.exists()
            failures += status > 0
            if self._closing.wait(_RESTART_SECONDS):
                return
            try:
                if failures >= _MAX_FAILURES:
                    raise ChildProcessError(f"it ended with status {status}")
                with self._lock:
                    if self._closing.is_set():
                        return
                    self._on_restart()
                    self._start()
            except OSError as error:
                self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self._process = None
        text = f"The watcher cannot be started ({error}). The job goes on, and its figures are written at stop()."
        self._receive(LogLine(logging.WARNING, text))


def _allow_py_spy(watcher: int) -> None:
    """Under Yama, a process must name the one that may read its stacks.

    It can only name one, and cannot ask which it has named. MPI and its transports need that for themselves.
    """
    with contextlib.suppress(OSError):
        is_needed = Path("/proc/sys/kernel/yama/ptrace_scope").read_text().strip() == "1" and find_py_spy()
        if is_needed and not re.search(rb"/lib(mpi|uc[st]|fabric)", Path("/proc/self/maps").read_bytes()):
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(watcher), 0, 0, 0)


_OUTCOMES_SHOWN = 8
_MIN_CLOSING_SECONDS, _MAX_CLOSING_SECONDS = 2.0, 10.0


class WatcherLink:
    """Raises ConfigError if the control folder cannot be written."""

    def __init__(
        self,
        config: ProfilerConfig,
        output: Output,
        clock: StepClock,
        ledger: Ledger,
        add_window: Callable[[Window, bool], None],
    ) -> None:
        self.monitor: MonitorRecorder | None = None
        self._config, self._output, self._clock, self._ledger = config, output, clock, ledger
        self._add_window, self._job = add_window, _describe_job(config, output, clock.step)
        self.has_peers = len(listening_ranks(self._job)) > 1
        self._journal: JournalWriter | None = None
        self._process: WatcherProcess | None = None
        self._state: Callable[[], str] = str
        self._noted_state: notes.CaptureState | None = None
        self._state_lock = threading.RLock()
        # A watcher that is started again repeats some of what the one before it has said.
        self._latest_plan, self._told = 0, deque[notes.Message](maxlen=256)
        self.ended_at = 0
        self._release_signal: Callable[[], None] = lambda: None
        _make_control_folder(self._job, output)

    def start(self, state: Callable[[], str]) -> None:
        job, self._state = self._job, state
        self._take_signal()
        with self._ledger.absorbing("Starting the watcher"):
            # These two are there when start() returns, so that a request can be made at once.
            if reads_request_file(job):
                job.request_file_at_start = RequestFile(Path(job.dynamic_param.config_path), job.static_param).create()
            StatusFile(job).report(notes.CaptureState(state(), {}, None), job.first_step, None)
            name = f"{job.run}-{RANK_NAME.format(rank=job.rank)}-{job.process}{JOURNAL_SUFFIX}"
            journal = self._journal = JournalWriter(self._output.journal_folder() / name, job)
            self._clock.words = journal.words
            self.note_state()
            if job.monitor.enable:
                self.monitor = MonitorRecorder(job, journal, self._clock)
            self._process = WatcherProcess(journal, self._receive, self._repeat_notes)

    def ask_for_capture(self, source: str, steps: int | None = None) -> None:
        """On all selected ranks. Safe in a signal handler."""
        self._note(notes.CaptureWanted(source, steps, self._clock.step))

    def note_window(self, window: Window) -> None:
        self._note(notes.PlannedWindow(window.warm_up_from, window.start, window.end, window.source))

    def note_shortage(self, held: list[HeldMemory]) -> None:
        self._note(notes.HeldAtError(held))

    def ignore_step(self) -> None:
        if journal := self._journal:
            journal.add_note(notes.IgnoredStep(self._clock.step))

    def note_state(self) -> None:
        ledger = self._ledger
        with self._state_lock:
            outcomes = {
                number: Outcome(one.state, list(map(printable, one.paths)), one.error and printable(one.error))
                for number, one in list(ledger.by_plan.items())[-_OUTCOMES_SHOWN:]
            }
            state = notes.CaptureState(self._state(), outcomes, ledger.last_error and printable(ledger.last_error))
            if self._journal and state != self._noted_state:
                self._noted_state = state
                self._note(state)

    def end_monitor(self) -> None:
        self.ended_at = time.monotonic_ns()
        self._note(notes.LastStep())
        if self.monitor:
            self.monitor.close()

    def close(self, deadline: Deadline, ended: notes.Ended) -> Path | None:
        """Wait until the last figures are written. Returns the monitor's folder, if there is one."""
        self._release_signal()
        self._clock.leave_journal()
        self.note_state()
        journal, self._journal = self._journal, None
        if journal is None:
            return None
        journal.add_note(ended)
        patience = Deadline(min(max(deadline.left, _MIN_CLOSING_SECONDS), _MAX_CLOSING_SECONDS))
        try:
            if not (self._process and self._process.close(patience)):
                within(patience.left, lambda: finish_journal(journal, JobProcess(os.getpid()), self._receive))
            if ended.ending == "ended":
                within(patience.left, self._have_exit_status_written)
        except TimeoutError:
            self._ledger.warn(
                f"The last figures are not written: {self._job.static_param.save_path} or the control folder does not "
                f"answer. To write them later, run on this host: profiler recover {journal.path.parent}"
            )
        finally:
            if self.monitor:
                self.monitor.keep_last_metrics()
            journal.close()
        return Path(self._job.monitor_folder) if self.monitor else None

    def leave_in_child(self) -> None:
        self._journal = None
        self._clock.leave_journal()
        if self.monitor:
            self.monitor.leave_in_child()
        if self._process:
            self._process.leave_in_child()
        self._release_signal()
        absorb_signal(self._config.dynamic_param.signal)

    def _have_exit_status_written(self) -> None:
        job = self._job
        write_exit_status_to(exit_status_path(StatusFile(job).channel.statuses, job.rank))
        if self.monitor:
            write_exit_status_to(exit_status_path(job.monitor_folder, job.rank))

    def _note(self, note: notes.Note) -> None:
        """One that the watcher should read at once."""
        if journal := self._journal:
            journal.add_note(note)
            if self._process:
                self._process.wake()

    def _take_signal(self) -> None:
        name = self._config.dynamic_param.signal
        if name and not on_main_thread():
            self._ledger.warn(
                f"dynamic_param.signal ({name}) is off: Python only lets start() take it on the main thread."
            )
        elif name:
            self._release_signal = take_signal(name, lambda: self.ask_for_capture("signal"))

    def _repeat_notes(self) -> None:
        """For a new watcher, since the journal may no longer have them."""
        self._noted_state = None
        self.note_state()
        if self.monitor:
            self.monitor.repeat_notes()

    def _receive(self, message: notes.Message) -> bool:
        with self._ledger.absorbing("Answering the watcher"):
            match message:
                case notes.Question(about) if self.monitor:
                    self.monitor.answer(about)
                case notes.NewPlan(number, plan) if plan.refused:
                    self._ledger.last_error = f"A request was refused: {plan.refused}."
                    self.note_state()
                case notes.NewPlan(number, plan):
                    is_ours = number > self._latest_plan and self._job.rank in parse_ranks(plan.ranks)
                    self._latest_plan = max(number, self._latest_plan)
                    self._add_window(window_of(number, plan, self._config.static_param), is_ours)
                case notes.Fault(text, cause):
                    self._ledger.fault(text, cause)
                case notes.LogLine(level, text) if message not in self._told:
                    log.log(level, "%s", text)
                case notes.News(kind, step, text, where) if message not in self._told:
                    self._ledger.on_event(Event(kind, self._job.rank, step, text, where))
            self._told.append(message)
        return True


def _describe_job(config: ProfilerConfig, output: Output, step: int) -> notes.JobDescription:
    folder = monitor_folder(output.root, output.run, output.position.rank)
    control = Path(config.dynamic_param.config_path).absolute()
    return notes.JobDescription(
        run=output.run,
        rank=output.position.rank,
        world_size=output.position.world_size,
        host=socket.gethostname(),
        process=os.getpid(),
        thread=threading.get_ident(),
        seconds_without_a_core=JobProcess(os.getpid()).seconds_without_a_core(threading.get_native_id()),
        native_thread=threading.get_native_id(),
        launch=describe_launch(),
        before_start=time_before_start(),
        first_step=step,
        began_ns=time.monotonic_ns(),
        unix_offset_ns=unix_offset_ns(),
        is_dynamic=config.profile_type == "dynamic",
        ranks=config.ranks,
        static_param=dataclasses.replace(config.static_param, save_path=output.save_path),
        dynamic_param=dataclasses.replace(config.dynamic_param, config_path=str(control)),
        monitor=config.monitor,
        monitor_folder=str(folder),
        monitor_destination=output.destination(folder),
    )


def _make_control_folder(job: notes.JobDescription, output: Output) -> None:
    """And the monitor's. Several users' jobs may share both."""
    control = Path(job.dynamic_param.config_path)
    with contextlib.suppress(OSError):  # What is wrong is said below, or by the watcher.
        if control.parent == output.root:
            make_shared_folder(control)
        make_shared_folder(control / JOBS_FOLDER)
        if job.monitor.enable:
            make_shared_folder(output.root / MONITOR_FOLDER)
            if job.monitor_destination:
                note_destination(Path(job.monitor_folder), job.monitor_destination)
    require_writable(JobChannel(control, job.run).inbox, "dynamic_param.config_path")
