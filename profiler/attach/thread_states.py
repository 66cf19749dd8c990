"""Look at a process once, and say what each of its threads is doing, from a dump of py-spy's and from /proc."""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from profiler.common.py_spy import DumpedThread, dump_threads
from profiler.common.stacks import Stack, path_in_torch
from profiler.common.waits import RUNNING_STATES, ThreadState, is_in_blocking_function, read_wait, wait_in_frames

MAIN_THREAD = "MainThread"
# A process group of torch's gives its threads such names.
_COMMUNICATION_THREAD = re.compile(r"gloo|nccl|hccl", re.IGNORECASE)
# These are fields of a thread's stat file, counted from the one after its name.
_STAT_STATE = 0
_STAT_USER_TICKS = 11
_STAT_KERNEL_TICKS = 12
# The kernel counts CPU time in ticks of this length.
_TICK_SECONDS = 0.01


class Task(NamedTuple):
    """A thread as the kernel has it."""

    name: str
    is_running: bool
    user_ticks: int
    kernel_ticks: int


class Ticks(NamedTuple):
    """Some CPU time of a thread, and the kernel's part of it."""

    total: int = 0
    kernel: int = 0


class ThreadLook(NamedTuple):
    thread: int
    """The id that py-spy has for it."""
    name: str
    stack: Stack
    state: ThreadState
    ticks_before: Ticks
    """Its CPU time while py-spy was starting, which is the last 10 ms or so before the stack was read."""
    ticks_after: Ticks


class Look(NamedTuple):
    threads: list[ThreadLook]
    has_process_group: bool


def sum_ticks(ticks: list[Ticks]) -> Ticks:
    return Ticks(sum(part.total for part in ticks), sum(part.kernel for part in ticks))


def look_at(pid: int) -> Look:
    """Return what the threads of a process are doing now. Raises PySpyError."""
    tasks_before = _read_tasks(pid)
    dumped = dump_threads(pid)
    tasks = _read_tasks(pid)
    task_ids = _match_tasks(pid, dumped, tasks)
    has_process_group = any(_COMMUNICATION_THREAD.search(task.name) for task in tasks.values())
    in_python = {task_ids.get(thread.id) for thread in dumped if thread.frames}
    surroundings = Surroundings(
        is_gil_held=any(thread.owns_gil for thread in dumped),
        is_native_thread_running=any(
            task.is_running and not _COMMUNICATION_THREAD.search(task.name)
            for task_id, task in tasks.items()
            if task_id not in in_python
        ),
        has_process_group=has_process_group,
    )

    with_frames = [thread for thread in dumped if thread.frames]
    states = [_state_of(pid, thread, task_ids.get(thread.id), tasks, surroundings) for thread in with_frames]
    tasks_after = tasks
    if any(state in RUNNING_STATES for state in states):
        time.sleep(_TICK_SECONDS)
        tasks_after = _read_tasks(pid)

    threads = []
    for thread, state in zip(with_frames, states, strict=True):
        task_id = task_ids.get(thread.id, 0)
        name = MAIN_THREAD if task_id == pid else thread.thread_name or ""
        before = _ticks_between(tasks_before.get(task_id), tasks.get(task_id))
        after = _ticks_between(tasks.get(task_id), tasks_after.get(task_id))
        threads.append(ThreadLook(thread.id, name, thread.stack(), state, before, after))
    return Look(threads, has_process_group)


class Surroundings(NamedTuple):
    """What the other threads of a process say about one that sleeps."""

    is_gil_held: bool
    is_native_thread_running: bool
    """Such as those that share an operator, and the one that runs the backward pass for a GPU."""
    has_process_group: bool


def _state_of(
    pid: int, thread: DumpedThread, task_id: int | None, tasks: dict[int, Task], surroundings: Surroundings
) -> ThreadState:
    stack = thread.stack()
    # A thread that has been woken, and has yet to get a core, is listed as running.
    if is_in_blocking_function(stack):
        return wait_in_frames(stack) or "other"
    if thread.owns_gil:
        return "python"
    if task_id is None:
        return wait_in_frames(stack) or ("operators" if surroundings.is_native_thread_running else "other")
    # py-spy has read whether it runs just before its stack, which is closer in time than we can.
    is_running = thread.active if task_id == thread.os_thread_id else tasks[task_id].is_running
    if is_running:
        return "operators"
    task_folder = f"/proc/{pid}/task/{task_id}"
    wait = read_wait(task_folder, stack)
    return state_of_sleeping_thread(stack, wait, surroundings)


def state_of_sleeping_thread(stack: Stack, wait: ThreadState | None, surroundings: Surroundings) -> ThreadState:
    """`wait` is what `read_wait` has said a moment later, by when the thread may have woken."""
    if kind := wait_in_frames(stack):
        return kind
    if wait not in (None, "lock"):
        return wait
    if surroundings.is_gil_held:
        return "thread"
    if surroundings.is_native_thread_running:
        return "operators"
    # DistributedDataParallel waits for its gradients at the end of the backward pass, in native code.
    if surroundings.has_process_group and path_in_torch(stack[-1].file):
        return "peers"
    return wait or "other"


def _match_tasks(pid: int, dumped: list[DumpedThread], tasks: dict[int, Task]) -> dict[int, int]:
    """Return the kernel's id for each of py-spy's ids, as far as it is known."""
    task_ids = {thread.id: thread.id for thread in dumped if thread.os_thread_id in tasks}
    if len(task_ids) == len(dumped):
        return task_ids
    # A process in a container knows its threads by other ids than we do.
    by_inner_id = {_inner_id(pid, task_id): task_id for task_id in tasks}
    task_ids = {thread.id: by_inner_id[thread.id] for thread in dumped if thread.id in by_inner_id}
    if pid in tasks and pid not in task_ids.values():
        task_ids[dumped[-1].id] = pid
    # Python 3.10 has no such ids. Both it and the kernel list threads by age, which settles it if all are Python's.
    if len(task_ids) == 1 and len(dumped) == len(tasks):
        return {thread.id: task_id for thread, task_id in zip(reversed(dumped), tasks, strict=True)}
    return task_ids


def _inner_id(pid: int, task_id: int) -> int:
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid}/task/{task_id}/status").read_bytes()
        if match := re.search(rb"^NSpid:.*\b(\d+)$", status, re.MULTILINE):
            return int(match[1])
    return task_id


def _read_tasks(pid: int) -> dict[int, Task]:
    """Return the threads of a process, the oldest first."""
    tasks = {}
    with contextlib.suppress(OSError):
        for task_id in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError, IndexError, ValueError):
                with open(f"/proc/{pid}/task/{task_id}/stat", "rb", buffering=0) as file:
                    name, _, rest = file.read().decode(errors="replace").partition("(")[2].rpartition(") ")
                fields = rest.split()
                tasks[int(task_id)] = Task(
                    name=name,
                    is_running=fields[_STAT_STATE] == "R",
                    user_ticks=int(fields[_STAT_USER_TICKS]),
                    kernel_ticks=int(fields[_STAT_KERNEL_TICKS]),
                )
    return tasks


def _ticks_between(before: Task | None, after: Task | None) -> Ticks:
    if before is None or after is None:
        return Ticks()
    kernel_ticks = after.kernel_ticks - before.kernel_ticks
    return Ticks(after.user_ticks - before.user_ticks + kernel_ticks, kernel_ticks)
