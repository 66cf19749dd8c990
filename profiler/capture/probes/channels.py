"""Find which queues, pipes and events a thread's code uses. That is the evidence that it ends another's wait.

A forked child has inherited all of its parent's queues, and the threads of one object can all get at its attributes.
So a channel only counts if the thread was given it, or if its code has the names that lead there.

No code of the job's runs here, and no local variable of the job's is read: before Python 3.13, that would keep each of
them alive until its function returns. This also runs in helper processes, and so must not import torch.
"""

import contextlib
import functools
import itertools
import os
import socket
from collections import deque
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

from profiler.capture.private.threads import current_frames, frames_from
from profiler.common.stacks import OUR_FOLDER, is_user_code, path_in_torch

CALLS_THAT_SEND = frozenset({"put", "put_nowait", "send", "send_bytes", "sendall"})
CALLS_THAT_RECEIVE = frozenset({"get", "get_nowait", "recv", "recv_bytes"})
CALLS_THAT_WAKE = frozenset({"set", "notify", "notify_all", "release", "task_done"})
_CALLS_ON_CHANNELS = CALLS_THAT_SEND | CALLS_THAT_RECEIVE | CALLS_THAT_WAKE
ERRORS_OF_READING = (AttributeError, LookupError, OSError, RuntimeError, TypeError, ValueError)
"""The job goes on while its objects are read, and may change or close them."""

_CLASSES_WITHIN_PROCESS = {"queue.Queue", "threading.Event", "threading.Condition", "threading.Semaphore"}
_QUEUES_OVER_PIPES = {"multiprocessing.queues.Queue", "multiprocessing.queues.SimpleQueue"}
# These are known by the channel in one of their attributes, which stays the same in another process.
_INNER_CHANNEL_OF_CLASS = {
    "multiprocessing.synchronize.Event": "_flag",
    "multiprocessing.synchronize.Condition": "_lock",
}
# These limits keep a search to about a millisecond. A thread's loop is in its outermost frames.
_MAX_FRAMES = 8
_MAX_OBJECTS = 300
_MAX_ITEMS = 64
# The first pass finds the functions that the thread calls, and the second follows the names in those too.
_PASSES = 2


class Channel(NamedTuple):
    """Identifies a queue, an end of a pipe, an event or a semaphore."""

    kind: str
    """It is `object` within one process, `inode` for a pipe or a socket, and `semaphore` for a shared one."""
    key: int | str


class Usage(NamedTuple):
    """What one thread's code does with channels."""

    channels: frozenset[Channel]
    calls: frozenset[str]
    """The methods of channels that it names, such as `put`."""

    def can_end_wait(self, channels: Iterable[Channel], ending_calls: frozenset[str]) -> bool:
        """Return whether it uses one of the channels and makes one of the calls. A lock needs no call."""
        if ending_calls and self.calls.isdisjoint(ending_calls):
            return False
        return not self.channels.isdisjoint(channels)


def usage_of_thread(thread: int, starter: object) -> Usage:
    """Return what the thread with this `ident` uses. `starter` is the Thread or the Process that it runs."""
    names: set[str] = set()
    given = attributes_of(starter)
    roots = [given.get("_args"), given.get("_kwargs"), given.get("_target"), starter]
    for code, global_variables in functions_of_thread(thread):
        roots += _globals_named_by(code, global_variables, names)
    channels: set[Channel] = set()
    for _ in range(_PASSES):
        channels = _search(roots, names)
    return Usage(frozenset(channels), _CALLS_ON_CHANNELS.intersection(names))


def functions_of_thread(thread: int) -> list[tuple[CodeType, dict[str, Any]]]:
    """Return the code and the globals of a thread's outermost frames, other than Python's, torch's and ours."""
    frames = itertools.takewhile(_is_not_from_parent, frames_from(current_frames().get(thread)))
    functions = [(frame.f_code, frame.f_globals) for frame in frames if _is_job_code(frame.f_code)]
    return functions[-_MAX_FRAMES:]


def is_start_of_process(file: str, function: str) -> bool:
    """Return whether a child of multiprocessing begins in this frame. A forked one has its parent's frames above."""
    return function == "_bootstrap" and file.endswith("/multiprocessing/process.py")


def channel_of(value: Any) -> Channel | None:
    """Return the channel that an object is, or None if it is none or has been closed."""
    for name in class_names(value):
        if name in _CLASSES_WITHIN_PROCESS:
            return Channel("object", id(value))
        if name in _INNER_CHANNEL_OF_CLASS:
            return channel_of(attributes_of(value).get(_INNER_CHANNEL_OF_CLASS[name]))
        if name == "multiprocessing.synchronize.SemLock":
            # Where children are forked, a semaphore has no name, and has the same address in all of them.
            return Channel("semaphore", value._semlock.name or value._semlock.handle)
    descriptor = descriptor_of(value)
    if descriptor is not None:
        with contextlib.suppress(OSError):
            return Channel("inode", os.fstat(descriptor).st_ino)
    return None


def descriptor_of(value: Any) -> int | None:
    """Return the file descriptor of a connection, a socket or a queue of multiprocessing, or else None."""
    names = class_names(value)
    if not _QUEUES_OVER_PIPES.isdisjoint(names):
        return descriptor_of(attributes_of(value).get("_reader"))
    if "multiprocessing.connection.Connection" in names:
        return attributes_of(value).get("_handle")
    if "socket.socket" in names:
        return socket.socket.fileno(value)
    return None


def class_names(value: object) -> list[str]:
    """Return the full names of an object's class and its bases. Asking by name needs no import of their modules."""
    return [f"{base.__module__}.{base.__name__}" for base in type(value).__mro__]


def attributes_of(value: object) -> Mapping[str, Any]:
    """Return an object's own attributes. A proxy has none here, since asking it would run its code."""
    for base in type(value).__mro__:
        descriptor = vars(base).get("__dict__")
        if descriptor is not None:
            is_plain = (
                type(descriptor) in (GetSetDescriptorType, MemberDescriptorType) and base.__module__ != "builtins"
            )
            return descriptor.__get__(value) if is_plain else {}
    return {}


def _search(roots: list[Any], names: set[str]) -> set[Channel]:
    """Return the channels that lie nearest to the roots. The names in each function on the way are added to `names`."""
    channels = set()
    seen: set[int] = set()
    pending = deque(roots)
    while pending and len(seen) < _MAX_OBJECTS:
        value = pending.popleft()
        if id(value) in seen or type(value) in (int, float, str, bytes):
            continue
        seen.add(id(value))
        if channel := channel_of(value):
            channels.add(channel)
        else:
            pending.extend(_parts_of(value, names))
    return channels


def _parts_of(value: Any, names: set[str]) -> list[Any]:
    """Return the objects at which code with these names can get through this one."""
    kind = type(value)
    if kind in (list, tuple, set):
        return list(itertools.islice(value, _MAX_ITEMS))
    if kind is dict:
        return list(itertools.islice(value.values(), _MAX_ITEMS))
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if kind is FunctionType:
        return _parts_of_function(value, names)
    tables = [attributes_of(value), *map(vars, kind.__mro__[:-1])]
    return [table.get(name) for table in tables for name in names.intersection(table)]


def _parts_of_function(function: FunctionType, names: set[str]) -> list[Any]:
    if not _is_job_code(function.__code__):
        return []
    parts = _globals_named_by(function.__code__, function.__globals__, names)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            parts.append(cell.cell_contents)
    return parts


def _globals_named_by(code: CodeType, global_variables: dict[str, Any], names: set[str]) -> list[Any]:
    """Return the global variables that the code names, and add all of its names to `names`."""
    names.update(code.co_names)
    return [global_variables.get(name) for name in code.co_names if name in global_variables]


def _is_not_from_parent(frame: FrameType) -> bool:
    return not is_start_of_process(frame.f_code.co_filename, frame.f_code.co_name)


def _is_job_code(code: CodeType) -> bool:
    file = code.co_filename
    is_library = "-packages/" in file and not path_in_torch(file) and not file.startswith(OUR_FOLDER)
    return is_library or is_user_code(file)
