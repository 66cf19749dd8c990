"""One launch of one command. It makes steps when it is given a turn, and is paused in between.

`Launch` talks to the job's stepping processes, whose end of the socket is `profiler.integrations.turn_taker`.
`_JobProcesses` starts, pauses and ends all of the job's processes, and leaves none behind. `hide_secrets` keeps the
command's tokens and passwords out of all that is shown, since reports go into pull requests.
"""

import contextlib
import os
import re
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import msgspec
import psutil

from profiler.common.errors import ProfilerError
from profiler.common.units import counted
from profiler.common.urls import without_secrets
from profiler.integrations.run_orders import COMPARE_VARIABLE, python_path_with_site
from profiler.records.comparison import SOCKET_NAME, JobClock, LaunchOrders, Report, Turn
from profiler.records.step_on import STEP_ENDS, StepChoice, StepEnd

_LISTEN_BACKLOG = 1024
_MAX_REPORT_BYTES = 1 << 20
# While no report comes, the job is checked on this often.
_REPORT_POLL_SECONDS = 0.1
_EXIT_POLL_SECONDS = 0.01
# Ranks that have not made their first step this long after another are taken to make none.
_JOINING_SECONDS = 20.0
# A script whose loop is over is given this long to fail.
_EXIT_SECONDS = 5.0
# Before a job is paused, its DataLoader workers are given this long to finish the fetches that they have begun.
_FETCH_SECONDS = 5.0
# We go on killing a job's processes for at most this long.
_KILLING_SECONDS = 10
# A paused job must run again once one of this many parts of its process group's timeout has passed.
_PARTS_OF_GROUP_TIMEOUT = 3
# This much of a failed job's output is shown.
_TAIL_BYTES = 8192
_TAIL_LINES = 15
# If this process is killed, a job that it had paused would stay for ever. So this script reads lines of process groups
# from us, and kills those of the last line once its input is closed.
_CLEANER_SCRIPT = 'while read -r line; do groups=$line; done; [ -z "$groups" ] || kill -9 $groups 2>/dev/null'

_HIDDEN = "***"
# A name's last word says what it holds. So HF_TOKEN and --api-key are secret, and --tokenizer and --max-tokens are not.
_SECRET_NAME = (
    r"(?:[\w.-]*(?:token|secret|password|passwd|passphrase|credentials?|apikey|connection.string)"
    r"|(?:[\w.-]*[_.-])?(?:key|key.id|pass|pwd|pw|pat|auth|authorization|dsn|webhook|webhook.url|cookie))"
)
# This is one word of the shell, with or without quotes.
_VALUE = r"""("(?:[^"\\]|\\.)*"|'[^']*'|(?:\\.|[^\s"'\\;&|])+)"""
# In each pattern, the first group is the secret.
_SECRET_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # An assignment, such as HF_TOKEN=... or --api-key=...
        rf"(?<![\w.-]){_SECRET_NAME}={_VALUE}",
        # A flag, or a key such as WANDB.API_KEY in a list of keys and values.
        rf"(?<!\S)(?:--?|(?=[a-z]\w*[._])){_SECRET_NAME}\s+(?!-){_VALUE}",
        # An HTTP header, or a key in JSON or YAML.
        rf"""(?<![\w.-]){_SECRET_NAME}\\?["']?\s*:\s*(?:bearer\s+|basic\s+|token\s+)?{_VALUE}""",
        rf"\b(?:wandb\s+login|bearer)\s+(?!-){_VALUE}",
        # Tokens that are known by their form: those of Hugging Face, GitHub, GitLab, OpenAI, Slack, W&B and AWS.
        r"\b((?:hf|gh[pousr]|github_pat|glpat|sk|xox[abprs]|wandb_v1)[_-](?=[\w-]*[a-z0-9]{16})[\w-]+|AKIA\w{16})",
        # The password in a URL.
        r"://[^/\s:@]*:([^\s@]+)@",
    )
]
_SHELL_VARIABLE = re.compile(r"\"?\$\{?\w+\}?\"?")
# A secret of this length is hidden wherever it occurs. A shorter one is only hidden where a pattern matches.
_MIN_LENGTH_TO_HIDE_ANYWHERE = 6


@dataclass(frozen=True)
class Command:
    """One of the compared jobs."""

    name: str
    """What is shown for it. It is unique, and holds no secret."""
    text: str
    """The shell command."""
    step_on: StepChoice = "auto"
    only: str | None = None
    """The value of --only, which names the one optimizer or model whose calls count."""
    step_timeout: float = 600.0
    """How many seconds the first step, or one turn, may take."""


class CommandFailedError(ProfilerError):
    """A job has failed, has timed out, or has ended without a step."""

    def __init__(self, message: str, output: list[str]) -> None:
        super().__init__(message)
        self.output = output
        """The last lines that it printed, without secrets."""


class ScriptEndedError(Exception):
    """A job has come to its own end, without a fault."""

    def __init__(self, launch: "Launch") -> None:
        self.launch = launch


class Launch:
    """A running job, which the caller must `close()`.

    The methods that wait for it raise CommandFailedError or ScriptEndedError if it does not report back.
    """

    def __init__(
        self,
        command: Command,
        environment: dict[str, str],
        while_waiting: Callable[["Launch"], None],
        will_capture: bool,
    ) -> None:
        """Start the command with these further variables. `while_waiting` is called a few times a second as it runs."""
        self.command = command
        self.steps = 0
        """How many steps it has made."""
        self.start_up_seconds = 0.0
        self.peak_host_bytes = 0
        self.has_busy_threads = False
        self.step_on: StepEnd | None = None
        self._while_waiting = while_waiting
        self._reports: dict[socket.socket, Report] = {}
        """The latest report of each process that steps, by its connection."""
        self._paused_at_ns: int | None = None
        with contextlib.ExitStack() as cleanup:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="compare-")))
            self._clock = cleanup.enter_context(contextlib.closing(JobClock(str(folder))))
            self._listener = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            self._listener.bind(str(folder / SOCKET_NAME))
            self._listener.listen(_LISTEN_BACKLOG)
            orders = LaunchOrders(str(folder), command.step_on, command.only, will_capture)
            job_environment = {
                **environment,
                COMPARE_VARIABLE: msgspec.json.encode(orders).decode(),
                "PYTHONPATH": python_path_with_site(),
            }
            self._launched_at_ns = time.monotonic_ns()
            self._processes = _JobProcesses(command.text, job_environment, folder / "output")
            cleanup.callback(self._processes.kill)
            self._cleanup = cleanup.pop_all()

    @property
    def losses(self) -> list[float | None]:
        """For each of the first steps, the mean loss over the ranks that have one."""
        losses_by_rank = [report.losses for report in self._reports.values()]
        means = []
        for losses_of_step in zip(*losses_by_rank, strict=False):
            known_losses = [loss for loss in losses_of_step if loss is not None]
            means.append(fmean(known_losses) if known_losses else None)
        return means

    @property
    def peak_device_bytes(self) -> int | None:
        """The highest peak of any rank, or None if none uses a GPU."""
        peaks = [report.peak_device_bytes for report in self._reports.values() if report.peak_device_bytes]
        return max(peaks, default=None)

    @property
    def must_run_soon(self) -> bool:
        """Whether it has been paused for so long that a collective in flight between two turns might time out."""
        timeouts = [report.group_timeout_seconds for report in self._reports.values() if report.group_timeout_seconds]
        if not timeouts or not self._paused_at_ns:
            return False
        paused_seconds = (time.monotonic_ns() - self._paused_at_ns) / 1e9
        return paused_seconds > min(timeouts) / _PARTS_OF_GROUP_TIMEOUT

    def wait_for_first_step(self) -> None:
        """Wait until one process has made its first step, and then for the other ranks on this host."""
        self._read_reports_while(lambda: not self._reports, awaited=set())
        deadline = time.monotonic() + _JOINING_SECONDS
        rank_count = max(report.ranks_on_host for report in self._reports.values())
        self._read_reports_while(lambda: len(self._reports) < rank_count and time.monotonic() < deadline, awaited=set())
        self.steps = 1
        last_end_ns = max(report.step_ends_ns[-1] for report in self._reports.values())
        self.start_up_seconds = (last_end_ns - self._launched_at_ns) / 1e9

    def take_turn(self, steps: int, capture_to: str | None = None) -> list[float]:
        """Let the job make some steps, and return the seconds of each.

        They add up to the time until the last rank's GPU had finished.
        """
        start_ns = time.monotonic_ns()
        connections = list(self._reports)
        message = msgspec.msgpack.encode(Turn(steps, capture_to))
        for connection in connections:
            with contextlib.suppress(OSError):  # Reading from the connection will show what has happened.
                connection.send(message, socket.MSG_NOSIGNAL)
        if self._paused_at_ns:
            self._paused_at_ns = None
            self._clock.resume()
            self._processes.signal_stepping_groups(signal.SIGCONT)
        awaited = set(connections)
        self._read_reports_while(lambda: bool(awaited), awaited, steps)
        self.steps += steps

        ends_by_rank = [self._reports[connection].step_ends_ns for connection in connections]
        step_ends_ns = [max(ends_of_step) for ends_of_step in zip(*ends_by_rank, strict=False)]
        return [max(later - earlier, 1) / 1e9 for earlier, later in pairwise([start_ns, *step_ends_ns])]

    def pause(self) -> None:
        """Stop the job's stepping processes and their workers until its next turn."""
        self._clock.stop(_FETCH_SECONDS)
        self._processes.signal_stepping_groups(signal.SIGSTOP)
        self._paused_at_ns = time.monotonic_ns()

    def note_memory(self) -> None:
        """Bring `peak_host_bytes` up to date."""
        stepping_pids = {report.process for report in self._reports.values()}
        self.peak_host_bytes = max(self.peak_host_bytes, _host_bytes(stepping_pids))

    def close(self) -> None:
        """Kill the job, and remove its temporary folder."""
        self._cleanup.close()
        for connection in self._reports:
            connection.close()

    def _read_reports_while(self, is_waiting: Callable[[], bool], awaited: set[socket.socket], steps: int = 1) -> None:
        """Read reports, and take the connections that have sent one out of `awaited`. Others may join meanwhile."""
        deadline = time.monotonic() + self.command.step_timeout
        while is_waiting():
            readable, _, _ = select.select([self._listener, *awaited], [], [], _REPORT_POLL_SECONDS)
            for ready_socket in readable:
                if ready_socket is self._listener:
                    new_connection, _ = self._listener.accept()
                    self._read_report(new_connection)
                else:
                    self._read_report(ready_socket)
                    awaited.discard(ready_socket)
            if readable:
                continue
            if self._processes.exit_status() is not None:
                raise self._error_for_exit()
            if time.monotonic() > deadline:
                raise self._error_for_timeout(steps)
            self._while_waiting(self)

    def _read_report(self, connection: socket.socket) -> None:
        try:
            report = msgspec.msgpack.decode(connection.recv(_MAX_REPORT_BYTES), type=Report)
        except (OSError, msgspec.DecodeError):
            raise self._error_for_exit() from None
        earlier = self._reports.get(connection)
        if earlier and earlier.step_on and report.step_on and earlier.step_on != report.step_on:
            raise self._failure(
                f"ended its first steps with {STEP_ENDS[earlier.step_on]}, and later ones with "
                f"{STEP_ENDS[report.step_on]}. Choose with --step-on {earlier.step_on} or --step-on {report.step_on}."
            )
        self._reports[connection] = report
        self.step_on = report.step_on
        self._processes.add_stepping_group(report.process_group)
        if report.has_busy_threads:
            self.has_busy_threads = True

    def _error_for_exit(self) -> CommandFailedError | ScriptEndedError:
        """Wait a little for the exit status of a job that is ending, and return the error that says how it ended."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._processes.exit_status() is None and time.monotonic() < deadline:
            time.sleep(_EXIT_POLL_SECONDS)
        if status := self._processes.exit_status():
            when = f"some time after step {self.steps}" if self.steps else "before its first step"
            how = f"was killed by signal {-status}" if status < 0 else f"failed with exit status {status}"
            return self._failure(f"{how} {when}. Run it by itself, and fix that first.")
        if not self._reports:
            return self._failure(f"ended without a step. {self._where_steps_come_from()}")
        return ScriptEndedError(self)

    def _error_for_timeout(self, steps: int) -> CommandFailedError:
        limit = f"{self.command.step_timeout:g} s (--step-timeout)"
        if self.steps:
            return self._failure(f"did not finish {counted(steps, 'step')} in {limit}, after step {self.steps}.")
        return self._failure(f"made no step in {limit}. {self._where_steps_come_from()}")

    def _where_steps_come_from(self) -> str:
        source = STEP_ENDS[self.command.step_on]
        if self.command.only:
            source += f" (--only {self.command.only})"
        return (
            f"A step ends at {source}, or at Profiler.step(), in a Python process on this host that has step-profiler "
            "installed."
        )

    def _failure(self, what_happened: str) -> CommandFailedError:
        command_text = self.command.text
        output = [hide_secrets(line, command_text) for line in self._processes.last_lines_of_output()]
        return CommandFailedError(f"`{hide_secrets(command_text, command_text)}` {what_happened}", output)


def hide_secrets(text: str, command: str) -> str:
    """Return the text with the command's secrets, and anything else that looks like one, replaced by asterisks.

    The text is the command itself, or something that it has printed, which may repeat its arguments.
    """
    secrets = set()
    for pattern in _SECRET_PATTERNS:
        for match in pattern.finditer(command):
            secrets.add(match[1].strip("\"'"))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_LENGTH_TO_HIDE_ANYWHERE and not secret.startswith("$"):
            text = text.replace(secret, _HIDDEN)
    for pattern in _SECRET_PATTERNS:
        text = pattern.sub(_hide_first_group, text)
    return without_secrets(text)


def _hide_first_group(match: re.Match[str]) -> str:
    if _SHELL_VARIABLE.fullmatch(match[1]):
        return match[0]  # The name of a variable is no secret.
    before = match.string[match.start() : match.start(1)]
    after = match.string[match.end(1) : match.end()]
    return before + _HIDDEN + after


class _JobProcesses:
    """The shell that runs a command, and all processes below it."""

    def __init__(self, command: str, environment: dict[str, str], output_path: Path) -> None:
        self._output_path = output_path
        self._environment = environment
        self._stepping_groups: set[int] = set()
        self._cleaner = subprocess.Popen(
            ["sh", "-c", _CLEANER_SCRIPT], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        # Two jobs that are alive together cannot share torch's usual port.
        port = str(_free_port())
        defaults = {"MASTER_PORT": port, "PET_MASTER_PORT": port, "PYTHONUNBUFFERED": "1"}
        with output_path.open("wb") as output:
            self._shell = subprocess.Popen(
                command,
                shell=True,
                env={**defaults, **os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._tell_cleaner()

    def add_stepping_group(self, group: int) -> None:
        """Note the group of a process that steps, which has its DataLoader workers too.

        torchrun gives each rank a process group of its own.
        """
        if group not in self._stepping_groups:
            self._stepping_groups.add(group)
            self._tell_cleaner()

    def signal_stepping_groups(self, signal_number: signal.Signals) -> None:
        for group in self._stepping_groups:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal_number)

    def exit_status(self) -> int | None:
        """Return the shell's exit status, or None while it runs."""
        return self._shell.poll()

    def last_lines_of_output(self) -> list[str]:
        with self._output_path.open("rb") as file:
            file_size = file.seek(0, os.SEEK_END)
            file.seek(max(file_size - _TAIL_BYTES, 0))
            lines = file.read().decode(errors="replace").strip().splitlines()
        return lines[-_TAIL_LINES:]

    def kill(self) -> None:
        """End all processes with SIGKILL, since a job that is asked to end may save a checkpoint over a real one."""
        deadline = time.monotonic() + _KILLING_SECONDS
        processes = self._living_processes()
        while processes and time.monotonic() < deadline:
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(_EXIT_POLL_SECONDS)
            processes = self._living_processes()
        self._shell.wait()
        self._cleaner.communicate(b"\n")  # An empty line leaves it nothing to kill.

    def _all_groups(self) -> set[int]:
        return {self._shell.pid, *self._stepping_groups}

    def _living_processes(self) -> list[psutil.Process]:
        groups = self._all_groups()
        processes = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                is_ours = os.getpgid(process.pid) in groups or self._has_our_orders(process)
                if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                    processes += [process, *process.children(recursive=True)]
        return [process for process in processes if _is_alive(process)]

    def _has_our_orders(self, process: psutil.Process) -> bool:
        """Return whether the process has this launch's orders in its environment.

        It still has them if it has left its group or lost its parent. The job may have changed the other variables.
        """
        return bool(process.environ().get(COMPARE_VARIABLE) == self._environment[COMPARE_VARIABLE])

    def _tell_cleaner(self) -> None:
        if self._cleaner.stdin:
            groups = " ".join(f"-{group}" for group in self._all_groups())
            self._cleaner.stdin.write(f"{groups}\n".encode())


def _host_bytes(stepping_pids: set[int]) -> int:
    """Return the peak memory of the processes that step, plus what their workers have for themselves now."""
    total_bytes = 0
    for pid in stepping_pids:
        with contextlib.suppress(OSError, IndexError, psutil.Error):
            status = Path(f"/proc/{pid}/status").read_text()
            peak_kibibytes = status.partition("VmHWM:")[2].split()[0]
            total_bytes += int(peak_kibibytes) * 1024
            children = psutil.Process(pid).children(recursive=True)
            total_bytes += sum(child.memory_full_info().uss for child in children if child.pid not in stepping_pids)
    return total_bytes


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _host, port = probe.getsockname()
        return int(port)
