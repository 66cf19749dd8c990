"""The processes of one launch: start them, stop and resume them, and leave none behind."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil

from profiler.integrations.run_orders import COMPARE_VARIABLE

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
