"""Follow a wait into the thread or the process of this job that holds it up.

One is named only on evidence: it is the one that is joined, it runs the awaited future or belongs to the awaited pool,
or its code uses the awaited queue, pipe, event or lock. So a thread that only logs beside the job is never named.
"""

import contextlib
import itertools
import multiprocessing.process
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from profiler.capture.private.threads import current_frames, frames_from, kernel_thread_id, locals_of, stack_of_thread
from profiler.capture.probes.blocking_call import (
    BlockingCall,
    End,
    blocking_call,
    ends_awaited_by,
    ends_in_system_call,
    has_end,
    is_getting,
    lock_on_line,
)
from profiler.capture.probes.channels import (
    CALLS_THAT_RECEIVE,
    CALLS_THAT_SEND,
    CALLS_THAT_WAKE,
    ERRORS_OF_READING,
    Channel,
    attributes_of,
    channel_of,
    class_names,
    functions_of_thread,
    usage_of_thread,
)
from profiler.capture.probes.helper_answers import name_of_helper
from profiler.capture.probes.helper_questions import HelperStacks, listening_helpers
from profiler.common.logs import log
from profiler.common.stacks import Stack, is_user_code
from profiler.common.units import printable
from profiler.common.waits import WaitKind, wait_in_frames

_FOLLOWED_KINDS: tuple[WaitKind, ...] = ("queue", "process", "thread", "lock", "socket")
# A helper that stands in one of these has nothing to do, or waits for yet another.
_IDLE_KINDS: tuple[WaitKind, ...] = ("queue", "process", "thread", "lock")
# A search looks at this many threads, processes or tasks of a pool.
_MAX_SEARCHED = 64
# Of several helpers that could end a wait, this many are looked at for one sample.
_MAX_TRIED = 3
# A wait is followed through this many threads that each wait for the next.
_MAX_CHAIN = 3
# A helper that sleeps or runs operators answers in this time. The answer of one that runs Python is read later.
_ANSWER_SECONDS = 0.001
# A process that answers from a wait has mostly just finished its work, or has yet to get a core. After this many such
# answers in a row, that wait is where the time goes.
_MIN_IDLE_ANSWERS = 4
_TOPIC = "wait"
# What a search has found of a queue or a pipe is used for this long.
_CHANNEL_SECONDS = 1.0
# All helpers are asked which channels they use at first this often, and then ever less often, up to the limit.
_FIRST_SURVEY_SECONDS = 0.05
_MAX_SURVEY_SECONDS = 10.0
# Searches may take this share of the time, and this much at once after a quiet while.
_SEARCH_SHARE = 0.01
_MAX_SEARCH_CREDIT_SECONDS = 0.03
_MAX_REMEMBERED = 512
# Names such as `get` and `set` are too common to be evidence by themselves.
_CALLS_ONLY_OF_QUEUES = {"put", "put_nowait"}
_POOL_CLASSES = {"multiprocessing.pool.Pool", "multiprocessing.pool.ApplyResult", "multiprocessing.pool.IMapIterator"}
_RAY_WORKER_FILE = "/ray/_private/worker.py"
_FRAMES_OF_RAYS_WAIT = 3


class _Process(NamedTuple):
    pid: int
    name: str | None = None
    """The name for people, where the wait says more of it than its own answer would."""


class _Thread(NamedTuple):
    """Stands for a Thread, which is not kept, since it may hold the job's tensors."""

    ident: int
    name: str


_Holder = _Thread | _Process


class WaitFollower:
    """Says who holds up a thread that waits. It remembers things between samples, so only one thread may use it."""

    def __init__(self) -> None:
        self._helpers = HelperStacks()
        self._searches = _Searches()
        self._turn = 0
        self._idle_answers: dict[int, int] = {}
        """For each process, how often in a row it has answered from a wait of its own."""
        self._listening: list[int] = []
        self._survey_due_at = 0.0
        self._survey_seconds = _FIRST_SURVEY_SECONDS

    def follow(self, thread: int, stack: Stack, kind: WaitKind) -> tuple[str, Stack] | None:
        """Return a name for whoever holds up the thread with this `ident`, and their stack, or None if none is known.

        The stack is empty if a process does not answer, or if all of several helpers are idle.
        """
        if kind not in _FOLLOWED_KINDS or not stack:
            return None
        self._turn += 1
        try:
            return self._follow(thread, stack, kind, [thread])
        except ERRORS_OF_READING:
            log.debug("A wait could not be followed.", exc_info=True)
            return None

    def close(self) -> None:
        self._helpers.close()

    def _follow(self, thread: int, stack: Stack, kind: WaitKind, chain: list[int]) -> tuple[str, Stack] | None:
        """`chain` has the threads that wait for each other, up to this one."""
        holders = self._holders(thread, stack, kind)
        holders = [holder for holder in holders if isinstance(holder, _Process) or holder.ident not in chain]
        found = None
        # Helpers that share the work take turns at being sampled, and those with nothing to do are passed over.
        for offset in range(min(len(holders), _MAX_TRIED)):
            holder = holders[(self._turn * _MAX_TRIED + offset) % len(holders)]
            found = self._look_at(holder)
            if found and not _is_idle(found[1]):
                return found
        if found is None:
            return None
        name, holder_stack = found
        if len(holders) > 1:
            return name, []
        holder_kind = wait_in_frames(holder_stack)
        if isinstance(holder, _Thread) and holder_kind and len(chain) < _MAX_CHAIN:
            return self._follow(holder.ident, holder_stack, holder_kind, [*chain, holder.ident]) or found
        return found

    def _look_at(self, holder: _Holder) -> tuple[str, Stack] | None:
        """Return a holder's name and stack, or None if it has ended."""
        if isinstance(holder, _Thread):
            stack = stack_of_thread(holder.ident)
            return (holder.name, stack) if stack else None
        late = self._helpers.take_late_answers().get(holder.pid)
        fresh = self._helpers.ask([holder.pid], _TOPIC, _ANSWER_SECONDS).get(holder.pid)
        answer = self._helpers.latest.get(holder.pid)
        stack = next((reply.stack for reply in (fresh, late, answer) if reply and not _is_idle(reply.stack)), [])
        idle_answers = 0 if stack else self._idle_answers.get(holder.pid, 0) + bool(fresh)
        if len(self._idle_answers) >= _MAX_REMEMBERED:
            self._idle_answers.clear()
        self._idle_answers[holder.pid] = idle_answers
        if fresh and idle_answers >= _MIN_IDLE_ANSWERS:
            stack = fresh.stack
        if holder.name:
            return holder.name, stack
        name = answer.name if answer and answer.name else _name_from_outside(holder.pid)
        return (f"the process {name}", stack) if name else None

    def _holders(self, thread: int, stack: Stack, kind: WaitKind) -> list[_Holder]:
        """Return the threads and the processes of which any could end the wait."""
        line = next((frame for frame in reversed(stack) if is_user_code(frame.file)), stack[-1])
        if kind == "process" and any(frame.file.endswith(_RAY_WORKER_FILE) for frame in stack[-_FRAMES_OF_RAYS_WAIT:]):
            return self._busy_ray_workers()
        call = blocking_call(thread)
        if call is None:
            if kind == "lock":
                return self._searches.run(line, lambda: _threads_behind_native_lock(thread))
            kernel_threads = [kernel_thread_id(known) for known in threading.enumerate() if known.ident == thread]
            ends = ends_in_system_call(kernel_threads[0]) if kernel_threads else []
            return self._at_other_end(thread, ends, is_queue=False, is_join=False)
        if known := _joined_or_in_pool(call.owner):
            return known
        if kind == "thread":
            return self._searches.run((line, id(call.owner)), lambda: _running_future(call.owner))
        if ends := ends_awaited_by(call):
            is_manager = any(frame.file.endswith("/multiprocessing/managers.py") for frame in stack)
            # A manager only passes on what another process does.
            if is_manager:
                return []
            return self._at_other_end(thread, ends, is_queue=kind == "queue", is_join=call.method == "join")
        channel = channel_of(call.owner)
        if channel is None:
            return []
        calls = _calls_that_end(call)
        may_guess = channel.kind == "object" and not call.has_timeout
        threads = self._searches.run(
            (line, channel), lambda: _threads_using(thread, [channel], calls, may_guess), _CHANNEL_SECONDS
        )
        if threads or channel.kind == "object":
            return threads
        return self._processes_using([channel], calls)

    def _at_other_end(self, thread: int, ends: list[End], is_queue: bool, is_join: bool) -> list[_Holder]:
        """Return whoever uses the other end of these pipes or sockets."""
        if not ends:
            return []
        channels = [Channel("inode", end.inode) for end in ends]
        calls = CALLS_THAT_SEND if ends[0].must_write else CALLS_THAT_RECEIVE
        if is_join:
            calls = CALLS_THAT_WAKE
        threads = self._searches.run(
            ("threads", *ends), lambda: _threads_using(thread, channels, calls, may_guess=False), _CHANNEL_SECONDS
        )
        if users := threads or self._processes_using(channels, calls):
            return users
        # Every forked child has a queue's ends. One that can be asked would have said so if it used them.
        if is_queue and (self._listening or multiprocessing.parent_process()):
            return []
        return self._searches.run(("children", *ends), lambda: _only_child_with(ends), _CHANNEL_SECONDS)

    def _processes_using(self, channels: list[Channel], calls: frozenset[str]) -> list[_Holder]:
        self._survey(self._survey_seconds)
        answers = self._helpers.latest
        return [_Process(pid) for pid in sorted(answers) if answers[pid].usage.can_end_wait(channels, calls)]

    def _busy_ray_workers(self) -> list[_Holder]:
        """Return Ray's workers that run the user's code, if they all run the same task or method."""
        self._survey(_FIRST_SURVEY_SECONDS)
        pids_by_task: dict[str, list[int]] = {}
        for pid, answer in self._helpers.latest.items():
            task = next((frame.function for frame in answer.stack if is_user_code(frame.file)), None)
            if task and any(frame.file.endswith(_RAY_WORKER_FILE) for frame in answer.stack):
                pids_by_task.setdefault(task, []).append(pid)
        if len(pids_by_task) != 1:
            return []
        task, pids = pids_by_task.popitem()
        return [_Process(pid, f"the Ray worker that runs {task}") for pid in sorted(pids)]

    def _survey(self, next_in_seconds: float) -> None:
        """Ask all of the job's helpers about themselves, if that is due."""
        self._helpers.take_late_answers()
        if time.monotonic() >= self._survey_due_at:
            self._survey_due_at = time.monotonic() + next_in_seconds
            self._survey_seconds = min(2 * self._survey_seconds, _MAX_SURVEY_SECONDS)
            self._searches.run("survey", self._ask_all)

    def _ask_all(self) -> list[_Holder]:
        listening = [pid for pid in listening_helpers() if pid != os.getpid()]
        if listening != self._listening:
            self._survey_seconds = _FIRST_SURVEY_SECONDS
        self._listening = listening
        for pid in self._helpers.latest.keys() - set(listening):
            del self._helpers.latest[pid]
        self._helpers.ask(listening, _TOPIC, _ANSWER_SECONDS)
        return []


class _Searches:
    """Remembers what searches have found, and keeps them to a small share of the time."""

    def __init__(self) -> None:
        self._found: dict[Hashable, tuple[float, list[_Holder]]] = {}
        self._credit_seconds = _MAX_SEARCH_CREDIT_SECONDS
        self._credited_at = time.monotonic()

    def run(self, key: Hashable, search: Callable[[], list[_Holder]], keep_seconds: float = 0) -> list[_Holder]:
        """Return what the search finds, or what it found before if that is recent or no time is left for it."""
        now = time.monotonic()
        earned_seconds = _SEARCH_SHARE * (now - self._credited_at)
        self._credit_seconds = min(self._credit_seconds + earned_seconds, _MAX_SEARCH_CREDIT_SECONDS)
        self._credited_at = now
        stale_at, holders = self._found.get(key, (now, []))
        if now < stale_at or self._credit_seconds <= 0:
            return holders
        began = time.thread_time()
        try:
            holders = search()
        finally:
            self._credit_seconds -= time.thread_time() - began
        if len(self._found) >= _MAX_REMEMBERED:
            self._found.clear()
        self._found[key] = (now + keep_seconds, holders)
        return holders


def _is_idle(stack: Stack) -> bool:
    return not stack or wait_in_frames(stack) in _IDLE_KINDS


# Threads, processes, pools and futures that are waited for by name


def _joined_or_in_pool(owner: Any) -> list[_Holder]:
    names = class_names(owner)
    if "threading.Thread" in names:
        return [_as_holder(owner)]
    if "multiprocessing.process.BaseProcess" in names or "subprocess.Popen" in names:
        return [_Process(owner.pid)] if owner.pid else []
    if not _POOL_CLASSES.isdisjoint(names):
        pool = owner if "multiprocessing.pool.Pool" in names else owner._pool
        return _workers_of_pool(pool._pool) if pool else []
    return []


def _workers_of_pool(workers: Iterable[Any]) -> list[_Holder]:
    return [
        _as_holder(worker) if isinstance(worker, threading.Thread) else _Process(worker.pid, "a process of the pool")
        for worker in _first(workers)
    ]


def _running_future(owner: object) -> list[_Holder]:
    """Return who runs a future. `owner` is the future, or the event on which `wait` and `as_completed` block."""

    def is_awaited(task: Any) -> bool:
        future = task.future
        return future is owner or any(waiter.event is owner for waiter in list(future._waiters))

    holders: list[_Holder] = []
    for thread in _first(threading.enumerate()):
        attributes = attributes_of(thread)
        if "concurrent.futures.process._ExecutorManagerThread" in class_names(thread):
            if any(map(is_awaited, _first(attributes["pending_work_items"].values()))):
                holders += _workers_of_pool(attributes["processes"].values())
        elif (task := _task_of_thread(thread)) and is_awaited(task):
            holders.append(_as_holder(thread))
    return holders


def _task_of_thread(thread: threading.Thread) -> Any:
    """Return the work item that a thread of a ThreadPoolExecutor is running, or None."""
    module = sys.modules.get("concurrent.futures.thread")
    if module and attributes_of(thread).get("_target") is module._worker:
        for frame in reversed(frames_from(current_frames().get(thread.ident or 0))):
            if frame.f_code is module._WorkItem.run.__code__:
                return locals_of(frame).get("self")
    return None


# Queues, pipes, events and locks


def _calls_that_end(call: BlockingCall) -> frozenset[str]:
    """Return the calls of which another thread must make one to end this. A `with` ends without any."""
    if call.method == "get":
        return CALLS_THAT_SEND
    if call.method == "put":
        return CALLS_THAT_RECEIVE
    return frozenset() if call.method == "__enter__" else CALLS_THAT_WAKE


def _threads_using(waiting: int, channels: list[Channel], calls: frozenset[str], may_guess: bool) -> list[_Holder]:
    """Return the threads whose code uses one of the channels, and makes one of the calls.

    A thread may have its channel in a local variable, which is not read. With `may_guess`, only a thread of this
    process can end the wait, so if just one makes such a call at all, it is that one.
    """
    usages = {thread: usage_of_thread(thread.ident or 0, thread) for thread in _other_threads(waiting)}
    users = [thread for thread, usage in usages.items() if usage.can_end_wait(channels, calls)]
    if may_guess and not users:
        callers = [thread for thread, usage in usages.items() if usage.calls & calls & _CALLS_ONLY_OF_QUEUES]
        users = callers if len(callers) == 1 else []
    return [_as_holder(thread) for thread in users]


def _threads_behind_native_lock(waiting: int) -> list[_Holder]:
    """Return the thread that holds a lock, which is the one other whose code names it and is not waiting for it too."""
    lock = lock_on_line(waiting)
    if lock is None:
        return _threads_using(waiting, [], CALLS_THAT_SEND, may_guess=True) if is_getting(waiting) else []
    holders: list[_Holder] = []
    for thread in _other_threads(waiting):
        codes = [code for code, _ in functions_of_thread(thread.ident or 0)]
        names_lock = any(lock in (*code.co_names, *code.co_varnames, *code.co_freevars) for code in codes)
        if names_lock and lock_on_line(thread.ident or 0) != lock:
            holders.append(_as_holder(thread))
    return holders if len(holders) == 1 else []


def _only_child_with(ends: list[End]) -> list[_Holder]:
    """Return the child that has one of these ends open, unless several have."""
    pids = {child.pid for child in _children_of_multiprocessing()}
    with contextlib.suppress(OSError):
        pids.update(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()))
    if len(pids) > _MAX_SEARCHED:
        return []
    holders: list[_Holder] = [_Process(pid) for pid in pids if has_end(pid, ends)]
    return holders if len(holders) == 1 else []


def _other_threads(waiting: int) -> list[threading.Thread]:
    return _first(thread for thread in threading.enumerate() if thread.ident != waiting)


def _children_of_multiprocessing() -> list[Any]:
    """Return the children. `active_children()` would also reap those that have ended, which is the job's to do."""
    return list(vars(multiprocessing.process)["_children"])


def _first(values: Iterable[Any]) -> list[Any]:
    return list(itertools.islice(values, _MAX_SEARCHED))


# Names


def _as_holder(thread: threading.Thread) -> _Thread:
    return _Thread(thread.ident or 0, _name_of_thread(thread))


def _name_of_thread(thread: threading.Thread) -> str:
    name = name_of_helper(thread)
    if name == "ThreadPoolExecutor" or "multiprocessing.dummy.DummyProcess" in class_names(thread):
        return "a thread of the pool"
    return "the main thread" if thread is threading.main_thread() else f"the thread {name}"


def _name_from_outside(pid: int) -> str:
    """Name a process that has not named itself, by its Process object, its script or its program."""
    for child in _children_of_multiprocessing():
        if child.pid == pid:
            return printable(child.name)
    with contextlib.suppress(OSError):
        program, *arguments = map(os.fsdecode, Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"))
        script = next((argument for argument in arguments if argument.endswith(".py")), program)
        return printable(os.path.basename(script).partition(" ")[0])
    return ""
