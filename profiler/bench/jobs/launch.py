"""
One launch of one command. It makes steps when it is given a turn, and stands still in between.

The processes of one launch: start them, stop and resume them, and leave none behind.

Keep the tokens and passwords of a shell command out of all that is shown, since reports go into pull requests.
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

_HIDDEN = "***"
# A name's last word says what it holds. So HF_TOKEN and --api-key are secret, and --tokenizer and --max-tokens are not.
_SECRET_NAME = (
    r"(?:[\w.-]*(?:token|secret|password|passwd|passphrase|credentials?|apikey|connection.string)"
    r"|(?:[\w.-]*[_.-])?(?:key|key.id|pass|pwd|pw|pat|auth|authorization|dsn|webhook|webhook.url|cookie))"
)
_VALUE = r"""("(?:[^"\\]|\\.)*"|'[^']*'|(?:\\.|[^\s"'\\;&|])+)"""
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?<![\w.-]){_SECRET_NAME}={_VALUE}",
        # A flag, or a key such as WANDB.API_KEY in a list of keys and values.
        rf"(?<!\S)(?:--?|(?=[a-z]\w*[._])){_SECRET_NAME}\s+(?!-){_VALUE}",
        rf"""(?<![\w.-]){_SECRET_NAME}\\?["']?\s*:\s*(?:bearer\s+|basic\s+|token\s+)?{_VALUE}""",
        rf"\b(?:wandb\s+login|bearer)\s+(?!-){_VALUE}",
        # These are known by their form: those of Hugging Face, GitHub, GitLab, OpenAI, Slack, W&B and AWS.
        r"\b((?:hf|gh[pousr]|github_pat|glpat|sk|xox[abprs]|wandb_v1)[_-](?=[\w-]*[a-z0-9]{16})[\w-]+|AKIA\w{16})",
        r"://[^/\s:@]*:([^\s@]+)@",
    )
]
_MIN_LENGTH_ANYWHERE = 6


def hide_secrets(text: str, command: str) -> str:
    """`text` is the command itself, or something that it has printed, which may repeat its arguments."""
    values = {found[1].strip("\"'") for pattern in _SECRETS for found in pattern.finditer(command)}
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= _MIN_LENGTH_ANYWHERE and not value.startswith("$"):
            text = text.replace(value, _HIDDEN)
    for pattern in _SECRETS:
        text = pattern.sub(_hide_value, text)
    return without_secrets(text)


def _hide_value(found: re.Match[str]) -> str:
    if re.fullmatch(r"\"?\$\{?\w+\}?\"?", found[1]):
        return found[0]  # It only names a variable.
    return found[0][: found.start(1) - found.start()] + _HIDDEN + found[0][found.end(1) - found.start() :]


# If this process is killed, a job that it had stopped would stay for ever. This ends the groups that it last heard of.
_CLEANER = 'while read -r line; do groups=$line; done; [ -z "$groups" ] || kill -9 $groups 2>/dev/null'
_TAIL_BYTES, _TAIL_LINES, _ENDING_SECONDS = 8192, 15, 10


class Processes:
    def __init__(self, command: str, environment: dict[str, str], output: Path) -> None:
        self._output, self._stepping_groups = output, set[int]()
        self._environment = environment
        self._cleaner = subprocess.Popen(
            ["sh", "-c", _CLEANER], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        # Two jobs that are alive together cannot share torch's usual port.
        ports = dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), str(_free_port()))
        with output.open("wb") as file:
            self._shell = subprocess.Popen(
                command,
                shell=True,
                env={**ports, "PYTHONUNBUFFERED": "1", **os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self._tell_cleaner()

    def add_group(self, group: int) -> None:
        """Of a process that steps, with its DataLoader workers. torchrun gives each rank its own."""
        if group not in self._stepping_groups:
            self._stepping_groups.add(group)
            self._tell_cleaner()

    def signal_stepping(self, number: signal.Signals) -> None:
        for group in self._stepping_groups:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, number)

    def exit_status(self) -> int | None:
        return self._shell.poll()

    def host_bytes(self, stepping: set[int]) -> int:
        """The peaks of the processes that step, and what their workers have for themselves now."""
        total = 0
        for pid in stepping:
            with contextlib.suppress(OSError, IndexError, psutil.Error):
                total += int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
                children = [child for child in psutil.Process(pid).children(True) if child.pid not in stepping]
                total += sum(child.memory_full_info().uss for child in children)
        return total

    def end_of_output(self) -> list[str]:
        with self._output.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            lines = file.read().decode(errors="replace").strip().splitlines()
        return lines[-_TAIL_LINES:]

    def end(self) -> None:
        """With SIGKILL, since a job that is asked to end may save a checkpoint over a real one."""
        until = time.monotonic() + _ENDING_SECONDS
        while (members := self._members()) and time.monotonic() < until:
            for member in members:
                with contextlib.suppress(psutil.Error):
                    member.kill()
            time.sleep(0.01)
        self._shell.wait()
        self._cleaner.communicate(b"\n")

    def _members(self) -> list[psutil.Process]:
        """A process that has left its group, or lost its parent, still has the launch's environment."""
        members, groups = [], {self._shell.pid, *self._stepping_groups}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                is_ours = os.getpgid(process.pid) in groups or self._is_marked(process)
                if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                    members += [process, *process.children(recursive=True)]
        return [member for member in members if _is_alive(member)]

    def _is_marked(self, process: psutil.Process) -> bool:
        """The job may have changed the other variables."""
        return bool(process.environ().get(COMPARE_VARIABLE) == self._environment[COMPARE_VARIABLE])

    def _tell_cleaner(self) -> None:
        if self._cleaner.stdin:
            groups = " ".join(f"-{group}" for group in {self._shell.pid, *self._stepping_groups})
            self._cleaner.stdin.write(f"{groups}\n".encode())


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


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
