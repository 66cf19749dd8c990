"""The job's side of its watcher, the process that runs beside it.

The job tells the watcher things by writing them in the journal, and the watcher sends messages back on a socket.
`WatcherLink` holds the journal and acts on those messages. `_WatcherProcess` starts the watcher, starts it again if it
dies, and receives what it sends.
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
from typing import Literal

import msgspec

from profiler.capture.clock import StepClock
from profiler.capture.events import Event
from profiler.capture.ledger import Capture, Ledger
from profiler.capture.membership import join_job, with_role
from profiler.capture.monitor import MonitorRecorder
from profiler.capture.output import Output
from profiler.capture.position import describe_launch
from profiler.capture.private.exit_and_fork import write_exit_status_to
from profiler.capture.private.signals import absorb_signal, install_signal_handler
from profiler.capture.private.threads import Deadline, call_with_timeout, on_main_thread, start_thread
from profiler.capture.startup import time_before_start
from profiler.common.helper_process import HelperProcess, arguments_to_call_main
from profiler.common.logs import log
from profiler.common.py_spy import find_py_spy
from profiler.common.ranks import parse_ranks
from profiler.common.units import printable
from profiler.config.schema import ProfilerConfig
from profiler.records import journal_notes as notes
from profiler.records.attempt import exit_status_path
from profiler.records.control import JOBS_FOLDER, JobChannel, Outcome
from profiler.records.journal import WATCHER_IS_UP, Journal, JournalWriter
from profiler.records.memory import HeldMemory
from profiler.records.schedule import Window, window_of_plan
from profiler.storage.file_systems import make_shared_folder, require_writable
from profiler.storage.layout import JOURNAL_SUFFIX, MONITOR_FOLDER, RANK_NAME, monitor_folder, note_destination
from profiler.watcher.arrivals import unix_offset_ns
from profiler.watcher.control import StatusFile, listening_ranks, reads_request_file
from profiler.watcher.job_process import JobProcess
from profiler.watcher.main import finish_journal
from profiler.watcher.planning import RequestFile

CaptureActivity = Literal["idle", "armed", "warming up", "recording", "publishing"]
"""What `profiler status` shows of a rank's captures."""

# The status holds the outcomes of this many of the latest requested captures.
_OUTCOMES_SHOWN = 8
# A restarted watcher repeats some of what the one before it has said. This many messages are kept to notice that.
_MESSAGES_REMEMBERED = 256
# stop() waits for the last figures for what is left of `stop_timeout`, but within these bounds.
_MIN_CLOSING_SECONDS = 2.0
_MAX_CLOSING_SECONDS = 10.0

_MAX_MESSAGE_BYTES = 1 << 18
# A watcher that has failed this often is not started again. Being killed by a signal does not count.
_MAX_WATCHER_FAILURES = 3
_RESTART_DELAY_SECONDS = 0.2

# This is from <linux/prctl.h>.
_PR_SET_PTRACER = 0x59616D61
# The libraries of MPI, UCX and libfabric, as they appear in /proc/self/maps.
_MPI_LIBRARIES = rb"/lib(mpi|uc[st]|fabric)"

_decode_message = msgspec.msgpack.Decoder(notes.Message).decode


class WatcherLink:
    """A session's journal, its monitor, and its watcher process."""

    def __init__(
        self,
        config: ProfilerConfig,
        output: Output,
        clock: StepClock,
        ledger: Ledger,
        add_window: Callable[[Window, bool], None],
    ) -> None:
        """Make the control folder, or raise ConfigError if it cannot be written. Nothing runs until `start`.

        `add_window` is given each window that the ranks agree on, and whether this rank captures it.
        """
        self._config = config
        self._output = output
        self._clock = clock
        self._ledger = ledger
        self._add_window = add_window
        self._job = _describe_job(config, output, clock.step)

        self.monitor: MonitorRecorder | None = None
        self.has_peers = len(listening_ranks(self._job)) > 1
        """Whether several ranks listen for requests, and so must agree on a window."""
        self.ended_ns = 0
        """When `end_monitor` was called, on the monotonic clock."""

        self._journal: JournalWriter | None = None
        self._process: _WatcherProcess | None = None
        self._capture_activity: Callable[[], CaptureActivity] = lambda: "idle"
        self._noted_state: notes.CaptureState | None = None
        self._state_lock = threading.RLock()
        self._latest_plan_number = 0
        self._recent_messages = deque[notes.Message](maxlen=_MESSAGES_REMEMBERED)
        self._release_signal: Callable[[], None] = lambda: None
        _make_folders(self._job, output)

    def start(self, capture_activity: Callable[[], CaptureActivity]) -> None:
        """Open the journal, and start the monitor and the watcher. `capture_activity` is asked for each status."""
        job = self._job
        self._capture_activity = capture_activity
        self._take_signal()
        with self._ledger.absorbing("Starting the watcher"):
            # The request file and the status are there when start() returns, so that a request can be made at once.
            if reads_request_file(job):
                request_file = RequestFile(Path(job.dynamic_param.config_path), job.static_param)
                job.request_file_at_start = request_file.create()
            join_job(job)
            StatusFile(job).report(notes.CaptureState(capture_activity(), {}, None), job.first_step, None)

            journal_name = f"{job.run}-{RANK_NAME.format(rank=job.rank)}-{job.process}{JOURNAL_SUFFIX}"
            journal = JournalWriter(self._output.journal_folder() / journal_name, job)
            self._journal = journal
            self._clock.slots = journal.slots
            self.note_state()
            if job.monitor.enable:
                self.monitor = MonitorRecorder(job, journal, self._clock)
            self._process = _WatcherProcess(journal, self._receive, self._repeat_notes)

    def _take_signal(self) -> None:
        """Have the config's signal ask for a capture, if it names one."""
        name = self._config.dynamic_param.signal
        if not name:
            return
        if on_main_thread():
            self._release_signal = install_signal_handler(name, lambda: self.ask_for_capture("signal"))
        else:
            self._ledger.warn(
                f"dynamic_param.signal ({name}) is off: Python only lets start() take it on the main thread."
            )

    # From the job to the watcher

    def ask_for_capture(self, source: str, steps: int | None = None, seconds: float | None = None) -> None:
        """Ask the watcher to plan a capture on all selected ranks. This is safe in a signal handler."""
        self._send_now(notes.CaptureWanted(source, steps, self._clock.step, seconds=seconds))

    def note_window(self, window: Window) -> None:
        """Tell the watcher of a window on any rank, since it will slow this rank's steps too."""
        self._send_now(notes.PlannedWindow(window.warm_up_from, window.start, window.end, window.source))

    def note_shortage(self, held: list[HeldMemory]) -> None:
        """Tell the watcher what held the memory when the job ran out of it."""
        self._send_now(notes.HeldAtError(held))

    def add_note(self, note: notes.StepsFound | notes.EarlierLines) -> None:
        """Tell the watcher what only `profiler run` knows."""
        self._send_now(note)

    def ignore_step(self) -> None:
        """Tell the watcher not to call the current step slow, since it holds work such as validation."""
        if journal := self._journal:
            journal.add_note(notes.IgnoredStep(self._clock.step))

    def note_state(self) -> None:
        """Tell the watcher the state of captures and the last error, if either has changed. Any thread may call it."""
        ledger = self._ledger
        with self._state_lock:
            latest_captures = list(ledger.captures_by_plan.items())[-_OUTCOMES_SHOWN:]
            outcomes = {plan_number: _outcome_of(capture) for plan_number, capture in latest_captures}
            activity = self._capture_activity()
            last_error = ledger.last_error and printable(ledger.last_error)
            state = notes.CaptureState(activity, outcomes, last_error)
            if self._journal and state != self._noted_state:
                self._noted_state = state
                self._send_now(state)

    def _repeat_notes(self) -> None:
        """Write the current state again for a restarted watcher, since the journal may no longer have it."""
        self._noted_state = None
        self.note_state()
        if self.monitor:
            self.monitor.repeat_notes()

    def _send_now(self, note: notes.Note) -> None:
        """Write a note in the journal, and wake the watcher so that it reads it at once."""
        if journal := self._journal:
            journal.add_note(note)
            if self._process:
                self._process.wake()

    # From the watcher to the job

    def _receive(self, message: notes.Message) -> bool:
        """Act on a message. Return True, which tells the watcher's code that it has arrived when that runs in here."""
        with self._ledger.absorbing("Answering the watcher"):
            match message:
                case notes.Question(about) if self.monitor:
                    self.monitor.answer(about)
                case notes.NewPlan(_, plan) if plan.refused:
                    self._ledger.last_error = f"A request was refused: {plan.refused}."
                    self.note_state()
                case notes.NewPlan(number, plan):
                    is_new = number > self._latest_plan_number
                    captures_here = is_new and self._job.rank in parse_ranks(plan.ranks)
                    self._latest_plan_number = max(number, self._latest_plan_number)
                    self._add_window(window_of_plan(number, plan, self._config.static_param), captures_here)
                case notes.Fault(text, cause):
                    self._ledger.fault(text, cause)
                case notes.LogLine(level, text) if message not in self._recent_messages:
                    log.log(level, "%s", text)
                case notes.News(kind, step, text, where) if message not in self._recent_messages:
                    self._ledger.on_event(Event(kind, self._job.rank, step, text, where))
            self._recent_messages.append(message)
        return True

    # Stopping

    def end_monitor(self) -> None:
        """Stop the monitor, so that what follows, such as the wait for traces, is not taken for a hang."""
        self.ended_ns = time.monotonic_ns()
        self._send_now(notes.LastStep())
        if self.monitor:
            self.monitor.close()

    def close(self, deadline: Deadline, ended: notes.Ended) -> Path | None:
        """End the journal, and wait until the last figures are written. Return the monitor's folder, if it has one."""
        self._release_signal()
        self._clock.leave_journal()
        self.note_state()
        journal = self._journal
        self._journal = None
        if journal is None:
            return None

        journal.add_note(ended)
        closing_deadline = Deadline(min(max(deadline.left, _MIN_CLOSING_SECONDS), _MAX_CLOSING_SECONDS))
        try:
            has_watcher_finished = self._process is not None and self._process.close(closing_deadline)
            if not has_watcher_finished:
                call_with_timeout(
                    closing_deadline.left, lambda: finish_journal(journal, JobProcess(os.getpid()), self._receive)
                )
            if ended.ending == "ended":  # It is not known yet whether the process will succeed.
                call_with_timeout(closing_deadline.left, self._have_exit_status_written)
        except TimeoutError:
            self._ledger.warn(
                f"The last figures are not written: {self._job.static_param.save_path} or the control folder does not "
                f"answer. To write them later, run on this host: profiler recover {journal.path.parent}"
            )
        finally:
            if self.monitor:
                self.monitor.keep_final_metrics()
            journal.close()
        return Path(self._job.monitor_folder) if self.monitor else None

    def _have_exit_status_written(self) -> None:
        """Arrange for the process's exit status to be written beside its status and its monitor record."""
        job = self._job
        write_exit_status_to(exit_status_path(StatusFile(job).channel.statuses, job.rank))
        if self.monitor:
            write_exit_status_to(exit_status_path(job.monitor_folder, job.rank))

    def leave_in_child(self) -> None:
        """Let go of the parent's journal and watcher in the child of a fork, which then ignores the config's signal."""
        self._journal = None
        self._clock.leave_journal()
        if self.monitor:
            self.monitor.leave_in_child()
        if self._process:
            self._process.leave_in_child()
        self._release_signal()
        absorb_signal(self._config.dynamic_param.signal)


class _WatcherProcess:
    """Starts the watcher. A thread passes its messages to `receive`, and starts it again if it dies."""

    def __init__(
        self, journal: Journal, receive: Callable[[notes.Message], object], on_restart: Callable[[], None]
    ) -> None:
        self._journal = journal
        self._receive = receive
        self._on_restart = on_restart
        self._closing = threading.Event()
        self._lock = threading.Lock()
        """It keeps a restart and `close` apart."""
        self._process: HelperProcess | None = None
        self._socket: socket.socket | None = None
        self._has_finished = False
        """Whether the watcher has written its last figures and removed the journal."""
        try:
            self._start()
        except OSError as error:
            self._give_up(error)
        self._thread = start_thread("watcher", self._supervise)

    def wake(self) -> None:
        """Have the watcher read the journal now. This is safe in a signal handler."""
        with contextlib.suppress(OSError):
            if self._socket:
                self._socket.send(b"!", socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def close(self, deadline: Deadline) -> bool:
        """Wait for the watcher to end, once the journal has its last note. Raise TimeoutError if it does not.

        Return whether it has finished its work. If not, that work is left to the caller.
        """
        with self._lock:
            self._closing.set()
            if self._journal.slots[WATCHER_IS_UP]:
                self.wake()
            else:
                self._kill()  # A watcher that is still starting would take longer than the work does.
        self._thread.join(deadline.left)
        if self._thread.is_alive():
            self._kill()
            raise TimeoutError
        return self._has_finished

    def leave_in_child(self) -> None:
        """Close a forked child's copy of the socket."""
        if self._socket:
            self._socket.close()

    def _start(self) -> None:
        """Start a watcher, and send it the journal's descriptor and, where possible, a pidfd of this process."""
        self._journal.slots[WATCHER_IS_UP] = 0
        self._has_finished = False
        self._socket, watcher_socket = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(True)  # The job may have set a default timeout.
        with watcher_socket, contextlib.ExitStack() as cleanup:
            watcher_socket.setblocking(True)
            descriptors = [self._journal.fileno()]
            with contextlib.suppress(OSError, AttributeError):  # Before Linux 5.3, or where a container refuses it.
                pidfd = os.pidfd_open(os.getpid())
                descriptors.append(pidfd)
                cleanup.callback(os.close, pidfd)
            socket.send_fds(self._socket, [b"!"], descriptors)
            arguments = arguments_to_call_main("profiler.watcher.main", str(self._journal.path))
            self._process = HelperProcess(arguments, watcher_socket.fileno())
        _allow_py_spy(self._process.pid or 0)

    def _supervise(self) -> None:
        """Pass on the messages of one watcher after another, until `close` or until none can be started."""
        failures = 0
        while self._process and self._socket:
            with self._socket, contextlib.suppress(OSError):
                while message := self._socket.recv(_MAX_MESSAGE_BYTES):
                    self._receive(_decode_message(message))

            status = self._process.wait()
            self._has_finished = status == 0 and self._closing.is_set() and not self._journal.path.exists()
            if status > 0:
                failures += 1
            if self._closing.wait(_RESTART_DELAY_SECONDS):
                return

            try:
                if failures >= _MAX_WATCHER_FAILURES:
                    raise ChildProcessError(f"it ended with status {status}")
                with self._lock:
                    if self._closing.is_set():
                        return
                    self._on_restart()
                    self._start()
            except OSError as error:
                self._give_up(error)

    def _kill(self) -> None:
        if self._process:
            self._process.kill()

    def _give_up(self, error: OSError) -> None:
        self._process = None
        text = f"The watcher cannot be started ({error}). The job goes on, and its figures are written at stop()."
        self._receive(notes.LogLine(logging.WARNING, text))


def _allow_py_spy(watcher_pid: int) -> None:
    """Let the watcher read this process's stacks with py-spy, where Linux's Yama module would forbid that.

    Under Yama, a process must name the one that may read it. It can only name one, and cannot ask which it has named.
    MPI and its transports need that for themselves, so a process that has loaded them is left alone.
    """
    with contextlib.suppress(OSError):
        is_restricted = Path("/proc/sys/kernel/yama/ptrace_scope").read_text().strip() == "1"
        if not (is_restricted and find_py_spy()):
            return
        uses_mpi = re.search(_MPI_LIBRARIES, Path("/proc/self/maps").read_bytes())
        if not uses_mpi:
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(watcher_pid), 0, 0, 0)


def _outcome_of(capture: Capture) -> Outcome:
    """Return what the status file says of a requested capture."""
    state = capture.state
    paths = [printable(path) for path in capture.paths]
    error = capture.error and printable(capture.error)
    return Outcome(state, paths, error)


def _describe_job(config: ProfilerConfig, output: Output, first_step: int) -> notes.JobDescription:
    """Return what the watcher must know of this rank. Call it on the thread that will step."""
    rank_folder = monitor_folder(output.root, output.run, output.position.rank)
    control_folder = Path(config.dynamic_param.config_path).absolute()
    return notes.JobDescription(
        run=output.run,
        rank=output.position.rank,
        world_size=output.position.world_size,
        host=socket.gethostname(),
        process=os.getpid(),
        thread=threading.get_ident(),
        seconds_without_a_core=JobProcess(os.getpid()).seconds_without_a_core(threading.get_native_id()),
        native_thread=threading.get_native_id(),
        launch=with_role(describe_launch()),
        before_start=time_before_start(),
        first_step=first_step,
        began_ns=time.monotonic_ns(),
        unix_offset_ns=unix_offset_ns(),
        is_dynamic=config.profile_type == "dynamic",
        ranks=config.ranks,
        static_param=dataclasses.replace(config.static_param, save_path=output.save_path),
        dynamic_param=dataclasses.replace(config.dynamic_param, config_path=str(control_folder)),
        monitor=config.monitor,
        monitor_folder=str(rank_folder),
        monitor_destination=output.destination(rank_folder),
    )


def _make_folders(job: notes.JobDescription, output: Output) -> None:
    """Create the control and monitor folders, so that other users' jobs can write to them too."""
    control_folder = Path(job.dynamic_param.config_path)
    with contextlib.suppress(OSError):  # What is wrong is reported below, or by the watcher.
        if control_folder.parent == output.root:
            make_shared_folder(control_folder)
        make_shared_folder(control_folder / JOBS_FOLDER)
        if job.monitor.enable:
            make_shared_folder(output.root / MONITOR_FOLDER)
            if job.monitor_destination:
                note_destination(Path(job.monitor_folder), job.monitor_destination)
    require_writable(JobChannel(control_folder, job.run).inbox, "dynamic_param.config_path")
