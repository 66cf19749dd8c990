"""Find the object or the file descriptor on which a thread is blocked, and who has the other end of a descriptor."""

import contextlib
import dis
import functools
import inspect
import itertools
import os
import re
import socket
import stat
import struct
from types import CodeType
from typing import Any, NamedTuple

from profiler.capture.private.threads import current_frames, frames_from, locals_of
from profiler.capture.probes.channels import descriptor_of

_FILE_WITH_WAITS = re.compile(
    r".*/python3\.\d+t?/((threading|queue|subprocess|selectors|socket)\.py|multiprocessing/|concurrent/futures/_base)"
)
# Python's own waits are no deeper than this.
_MAX_FRAMES = 10
_MAX_DESCRIPTORS = 256
_INSTRUCTIONS_OF_WITH = ("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL")
_INSTRUCTIONS_WITH_NAME = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_CACHED_LINES = 256

# For each machine, the numbers of the system calls that read from a descriptor, and of those that write to one.
_READS_AND_WRITES = {"x86_64": ({"0", "45", "47"}, {"1", "44"}), "aarch64": ({"63", "207", "212"}, {"64", "206"})}

# These are from linux/netlink.h, linux/sock_diag.h and linux/unix_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_UDIAG_SHOW_PEER = 4
_UNIX_DIAG_PEER = 2
_ANY = 0xFFFFFFFF
_PEER_QUESTION = struct.Struct("=IHHII BBHIIIII")
# The header with its type, the socket's description, and the first attribute's type and value.
_PEER_ANSWER = struct.Struct("=4xH10x 16x 2xHI")
_MAX_NETLINK_BYTES = 1024


class BlockingCall(NamedTuple):
    """The outermost of Python's own methods in which a thread is blocked, such as `Queue.get`."""

    owner: Any
    """The method's object. For `multiprocessing.connection.wait`, it is the list of what is waited for."""
    method: str
    has_timeout: bool


class End(NamedTuple):
    """The other end of a pipe or of a socket, which a thread is waiting for."""

    inode: int
    must_write: bool
    """Whether whoever has it must write, and not read, to end the wait."""


def blocking_call(thread: int) -> BlockingCall | None:
    """Return the call in which the thread with this `ident` is blocked, or None if it is not one of Python's own."""
    frames = frames_from(current_frames().get(thread), _MAX_FRAMES)
    pythons_own = list(itertools.takewhile(lambda frame: _FILE_WITH_WAITS.match(frame.f_code.co_filename), frames))
    for frame in reversed(pythons_own):
        code = frame.f_code
        first_argument = code.co_varnames[0] if code.co_argcount else ""
        # Reading a generator's variables would keep them alive while it goes on.
        if first_argument not in ("self", "object_list") or code.co_flags & inspect.CO_GENERATOR:
            continue
        if code.co_name in ("_bootstrap", "_bootstrap_inner", "run"):
            continue  # The thread or the process began here.
        variables = locals_of(frame)
        return BlockingCall(variables.get(first_argument), code.co_name, variables.get("timeout") is not None)
    return None


def lock_on_line(thread: int) -> str | None:
    """Return the name of the lock that the thread's line takes, as `lock` in `with self.lock:`, or None."""
    names, has_with = _line_of_thread(thread)
    if "acquire" in names[1:]:
        return names[names.index("acquire", 1) - 1]
    return names[-1] if has_with and names else None


def is_getting(thread: int) -> bool:
    """Return whether the thread's line calls `get`. That of `queue.SimpleQueue` is native code, and has no frame."""
    names, _ = _line_of_thread(thread)
    return "get" in names


def ends_awaited_by(call: BlockingCall) -> list[End]:
    """Return the other ends of the pipes and sockets that a call waits for."""
    values = call.owner if type(call.owner) in (list, tuple, set) else [call.owner]
    must_write = not call.method.startswith(("put", "send"))
    ends = []
    for value in list(itertools.islice(values, _MAX_DESCRIPTORS)):
        descriptor = descriptor_of(value)
        if descriptor is not None:
            ends += _other_end(descriptor, must_write)
    return ends


def ends_in_system_call(kernel_thread: int) -> list[End]:
    """Return the other end of what a thread is reading or writing, as in `process.stdout.readline()`."""
    reads, writes = _READS_AND_WRITES.get(os.uname().machine, (set(), set()))
    with contextlib.suppress(OSError, ValueError), open(f"/proc/self/task/{kernel_thread}/syscall") as file:
        number, descriptor, *_ = file.read().split()
        if number in reads | writes:
            return _other_end(int(descriptor, 16), must_write=number in reads)
    return []


def has_end(pid: int, ends: list[End]) -> bool:
    """Return whether a process has one of these ends open."""
    must_write_by_inode = dict(ends)
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in itertools.islice(entries, _MAX_DESCRIPTORS):
            with contextlib.suppress(OSError):
                match = re.fullmatch(r"(pipe|socket):\[(\d+)\]", os.readlink(entry.path))
                if match and int(match[2]) in must_write_by_inode:
                    # Both ends of a pipe have one inode. The link's mode says which this is.
                    permission = stat.S_IWUSR if must_write_by_inode[int(match[2])] else stat.S_IRUSR
                    if os.lstat(entry.path).st_mode & permission:
                        return True
    return False


def _other_end(descriptor: int, must_write: bool) -> list[End]:
    """Return a list with the other end of a pipe or a local socket, or an empty list."""
    with contextlib.suppress(OSError):
        status = os.fstat(descriptor)
        if stat.S_ISFIFO(status.st_mode):
            return [End(status.st_ino, must_write)]
        if stat.S_ISSOCK(status.st_mode) and (peer := _peer_of_socket(status.st_ino)):
            return [End(peer, must_write)]
    return []


@functools.lru_cache(maxsize=_MAX_DESCRIPTORS)
def _peer_of_socket(inode: int) -> int | None:
    """Ask the kernel for the inode of a Unix socket's other end. A duplex `Pipe()` is a pair of such sockets."""
    header = (_PEER_QUESTION.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    question = (socket.AF_UNIX, 0, 0, _ANY, inode, _UDIAG_SHOW_PEER, _ANY, _ANY)
    kind = socket.SOCK_RAW | socket.SOCK_NONBLOCK
    with contextlib.suppress(OSError, struct.error), socket.socket(socket.AF_NETLINK, kind, _NETLINK_SOCK_DIAG) as link:
        link.send(_PEER_QUESTION.pack(*header, *question))
        message_type, attribute, peer = _PEER_ANSWER.unpack_from(link.recv(_MAX_NETLINK_BYTES))
        if (message_type, attribute) == (_SOCK_DIAG_BY_FAMILY, _UNIX_DIAG_PEER):
            return int(peer)
    return None


def _line_of_thread(thread: int) -> tuple[tuple[str, ...], bool]:
    frame = current_frames().get(thread)
    return _read_line(frame.f_code, frame.f_lineno) if frame else ((), False)


@functools.lru_cache(maxsize=_CACHED_LINES)
def _read_line(code: CodeType, line: int) -> tuple[tuple[str, ...], bool]:
    """Return the names that a line loads before any `with` takes effect, and whether it has a `with`."""
    offsets = {offset for start, end, number in code.co_lines() if number == line for offset in range(start, end)}
    names: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.offset not in offsets:
            continue
        if instruction.opname in _INSTRUCTIONS_OF_WITH:
            return tuple(names), True
        if instruction.opname.startswith(_INSTRUCTIONS_WITH_NAME) and isinstance(instruction.argval, str):
            names.append(instruction.argval)
    return tuple(names), False
