"""Have the job's helper processes, such as a DataLoader's workers or rollout processes, say where they are.

Each keeps a thread that sleeps on a socket. The socket has no file and no port, and answers only a question that holds
the job's secret. helper_questions.py asks. A helper need not use torch, so this file must not import it.

A question is the helper's password followed by a topic, and the answer is an `Answer` as JSON.
"""

import contextlib
import functools
import hashlib
import multiprocessing
import multiprocessing.spawn
import multiprocessing.util
import os
import re
import socket
import sys
import threading
import time
from typing import Any

import msgspec

from profiler.capture.guard import Guard, Undo, patch
from profiler.capture.private.threads import stack_of_thread, start_thread
from profiler.capture.probes.channels import (
    ERRORS_OF_READING,
    Usage,
    attributes_of,
    is_start_of_process,
    usage_of_thread,
)
from profiler.common.stacks import OUR_FOLDER, Stack, path_in_torch
from profiler.common.units import printable

_SECRET_VARIABLE = "PROFILER_HELPER_SECRET"
_SECRET_BYTES = 16
_MAX_QUESTION_BYTES = 128
# A helper looks at most this often for the channels that its code uses.
_USAGE_SECONDS = 0.5
_ACTIVITY = "Following the job's helper processes"
# These are the names that Python gives, such as `Thread-1 (load)` and `SpawnProcess-2:1`.
_DEFAULT_NAME = re.compile(r"(?P<class_name>\w+)-\d+(:\d+)*( \(.*\))?")
_NUMBER_AT_END = re.compile(r"[-_ :\d]+$")
# A spawned child runs this as it unpickles its orders. Its import path may not lead to us, or to another `profiler`.
_SOURCE_FOR_SPAWNED_CHILD = """
try:
    import importlib.util
    if importlib.util.find_spec("profiler").origin == package_file:
        importlib.import_module(module).join_job(secret)
except Exception:
    pass
"""

_secret = os.environ.get(_SECRET_VARIABLE) or os.urandom(_SECRET_BYTES).hex()
_followers: list[object] = []
"""There is an item for each call of `follow_children` that has not been undone."""
_child_hooks: "_ChildHooks | None" = None
_answerer: "_Answerer | None" = None


class Answer(msgspec.Struct, array_like=True):
    topic: str
    """That of the question, by which the asker knows a late answer."""
    name: str
    """It is empty unless multiprocessing has started the helper."""
    stack: Stack
    usage: Usage


def address_prefix() -> str:
    """Return how the address of each helper's socket begins. Its process id follows."""
    return f"step-profiler-{_digest('address')}-"


def address_of(pid: int) -> bytes:
    """Return the address of a helper's socket. The leading zero byte makes it one that has no file."""
    return f"\0{address_prefix()}{pid}".encode()


def password_of(pid: int) -> bytes:
    """Return what a question must begin with. Anyone can take a free address, so it is of no use at another."""
    return _digest(f"password {pid}").encode()


def name_of_helper(starter: object) -> str:
    """Name a Thread or a Process by the user's name for it, or else by its function. Its number is left out."""
    attributes = attributes_of(starter)
    name = str(attributes.get("_name", ""))
    default = _DEFAULT_NAME.fullmatch(name)
    if default and default["class_name"] in ("Thread", type(starter).__name__):
        target = attributes.get("_target")
        while type(target) is functools.partial:
            target = target.func
        name = type(starter).__name__ if target is None else getattr(target, "__name__", type(target).__name__)
    return printable(_NUMBER_AT_END.sub("", name) or name)


@functools.lru_cache(maxsize=1024)
def _digest(purpose: str) -> str:
    return hashlib.blake2s(f"{_secret} {purpose}".encode(), digest_size=_SECRET_BYTES).hexdigest()


# Getting into the helpers


def follow_children() -> Undo:
    """Make the processes that multiprocessing starts from here on answer questions, however it starts them."""
    global _child_hooks
    follower = object()
    _followers.append(follower)
    if _child_hooks is None:
        _child_hooks = _ChildHooks()

    def undo() -> None:
        global _child_hooks
        if follower in _followers:
            _followers.remove(follower)
        if _child_hooks and not _followers:
            _child_hooks.remove()
            _child_hooks = None

    return undo


def follow_whole_job() -> None:
    """Follow children for good, and let each Python process below this one inherit the secret."""
    os.environ[_SECRET_VARIABLE] = _secret
    follow_children()


def join_job(secret: str | None = None) -> None:
    """Answer questions about the main thread, and have this process's children do so too."""
    global _secret, _answerer
    if _answerer:
        return
    if secret:
        _secret = secret
        _digest.cache_clear()
    follow_children()
    with contextlib.suppress(OSError, RuntimeError):
        _answerer = _Answerer()


class _ChildHooks:
    """Has a forked child and a spawned one call `join_job`. Nothing is put on their Process objects."""

    def __init__(self) -> None:
        self._is_on = True
        # Multiprocessing keeps this for as long as the object lives.
        multiprocessing.util.register_after_fork(self, _ChildHooks._after_fork)
        original = multiprocessing.spawn.get_preparation_data

        @functools.wraps(original)
        def get_preparation_data(*args: Any, **kwargs: Any) -> dict[str, Any]:
            orders = original(*args, **kwargs)
            # Otherwise the script has a module of its own named `profiler`.
            if self._is_on and __name__ in sys.modules:
                return {**orders, __name__: _JoinWhenUnpickled()}
            return orders

        self._restore = patch(multiprocessing.spawn, "get_preparation_data", get_preparation_data)

    def remove(self) -> None:
        self._is_on = False
        self._restore()

    def _after_fork(self) -> None:
        if self._is_on:
            Guard(_ACTIVITY).run(join_job)


class _JoinWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        variables = {"package_file": f"{OUR_FOLDER}__init__.py", "module": __name__, "secret": _secret}
        return exec, (_SOURCE_FOR_SPAWNED_CHILD, variables)


# Answering, in a helper


class _Answerer:
    """Answers questions about the main thread, on a thread of its own."""

    def __init__(self) -> None:
        self._thread = threading.main_thread().ident or 0
        # This looks for torch's folder once, which must not happen beside the helper's own imports.
        path_in_torch(__file__)
        self._usage = Usage(frozenset(), frozenset())
        self._usage_due_at = 0.0
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._inode = os.fstat(self._socket.fileno()).st_ino
        try:
            self._socket.setblocking(True)  # The job may have set a default timeout.
            self._socket.bind(address_of(os.getpid()))
            start_thread("helper-stack", self._serve)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._has_socket():
            self._socket.close()
        else:
            self._socket.detach()

    def _has_socket(self) -> bool:
        """Return whether the descriptor is still ours. A helper may close all of its files, and open others."""
        try:
            return os.fstat(self._socket.fileno()).st_ino == self._inode
        except OSError:
            return False

    def _serve(self) -> None:
        password = password_of(os.getpid())
        with contextlib.closing(self), contextlib.suppress(OSError):
            while self._has_socket():
                question, asker = self._socket.recvfrom(_MAX_QUESTION_BYTES)
                if asker and question.startswith(password):
                    self._send(self._answer(question.removeprefix(password).decode()), asker)

    def _send(self, answer: Answer, asker: bytes) -> None:
        message = msgspec.json.encode(answer)
        if self._has_socket():
            with contextlib.suppress(OSError):  # The asker has gone, or has yet to read earlier answers.
                self._socket.sendto(message, socket.MSG_DONTWAIT, asker)

    def _answer(self, topic: str) -> Answer:
        stack = stack_of_thread(self._thread)
        starts = [depth for depth, frame in enumerate(stack) if is_start_of_process(frame.file, frame.function)]
        process = multiprocessing.current_process()
        if time.monotonic() >= self._usage_due_at:
            self._usage_due_at = time.monotonic() + _USAGE_SECONDS
            with contextlib.suppress(*ERRORS_OF_READING):
                self._usage = usage_of_thread(self._thread, process)
        name = name_of_helper(process) if multiprocessing.parent_process() else ""
        return Answer(topic, name, stack[max(starts, default=0) :], self._usage)


def _forget_in_child() -> None:
    """Close the parent's socket in the child of a fork, which has no thread to serve it."""
    global _answerer
    if _answerer:
        _answerer.close()
        _answerer = None


os.register_at_fork(after_in_child=_forget_in_child)
