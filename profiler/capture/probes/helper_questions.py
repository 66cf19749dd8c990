"""Ask the job's helper processes where they are. helper_answers.py answers."""

import contextlib
import math
import re
import select
import socket
import time
from collections.abc import Iterable

import msgspec

from profiler.capture.probes.helper_answers import Answer, address_of, address_prefix, password_of

_MAX_ANSWER_BYTES = 1 << 17
# A helper inside native code may answer much later. It is not asked the same again before this time has passed.
_REPEAT_SECONDS = 1.0
# The latest answers of this many helpers are kept.
MAX_HELPERS = 256
# Of the host's list of sockets, this much is read. That is about 10,000 sockets.
_MAX_SOCKET_LIST_BYTES = 1 << 20


def listening_helpers() -> list[int]:
    """Return the ids of the job's processes that answer questions, whoever has started them."""
    try:
        with open("/proc/net/unix", "rb") as file:
            sockets = file.read(_MAX_SOCKET_LIST_BYTES)
    except OSError:
        return []
    pids = re.findall(rb"@%s(\d{1,9})\n" % address_prefix().encode(), sockets)
    return sorted(map(int, pids))[:MAX_HELPERS]


class HelperStacks:
    """Asks helpers for their stacks. Only one thread may use it."""

    def __init__(self) -> None:
        self.latest: dict[int, Answer] = {}
        """The latest answer of each helper, by its process id."""
        self._socket: socket.socket | None = None
        self._unanswered: dict[bytes, tuple[int, str, float]] = {}
        """The process id, the topic and the time of each open question, by the address to which it went."""

    def ask(self, pids: Iterable[int], topic: str, seconds: float) -> dict[int, Answer]:
        """Return the answers that arrive in this time. A late answer to an earlier question on this topic counts."""
        answers = self.take_late_answers()
        with contextlib.suppress(OSError, ValueError):
            awaited = {pid for pid in pids if self._send(pid, topic)}
            answers |= self._receive(awaited, seconds)
        return {pid: answer for pid, answer in answers.items() if answer.topic == topic}

    def take_late_answers(self) -> dict[int, Answer]:
        """Return the answers that have arrived since the last call, without waiting."""
        with contextlib.suppress(OSError, ValueError):
            return self._receive(set(), seconds=0)
        return {}

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def _send(self, pid: int, topic: str) -> bool:
        """Ask one helper, unless it has this question already. Return whether it may answer."""
        if self._socket is None:
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            self._socket.bind("")
        address = address_of(pid)
        _, open_topic, asked_at = self._unanswered.get(address, (pid, topic, -math.inf))
        if open_topic == topic and time.monotonic() - asked_at < _REPEAT_SECONDS:
            return True
        try:
            self._socket.sendto(password_of(pid) + topic.encode(), address)
        except ConnectionRefusedError:
            self._unanswered.pop(address, None)
            self.latest.pop(pid, None)
            return False  # It has ended, or began before we followed any.
        except BlockingIOError:
            pass  # It has yet to answer earlier questions.
        self._unanswered[address] = (pid, topic, time.monotonic())
        if len(self._unanswered) > MAX_HELPERS:
            del self._unanswered[next(iter(self._unanswered))]
        return True

    def _receive(self, awaited: set[int], seconds: float) -> dict[int, Answer]:
        """Return the answers that are there, and those that come until these helpers have answered or time is up."""
        answers: dict[int, Answer] = {}
        if self._socket is None or not self._unanswered:
            return answers
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        deadline = time.monotonic() + seconds
        for _ in range(MAX_HELPERS):
            seconds_left = max(deadline - time.monotonic(), 0) if awaited - answers.keys() else 0
            if not poller.poll(seconds_left * 1e3):
                break
            message, sender = self._socket.recvfrom(_MAX_ANSWER_BYTES)
            if sender not in self._unanswered:
                continue
            pid, topic, _ = self._unanswered[sender]
            with contextlib.suppress(msgspec.DecodeError):
                answer = msgspec.json.decode(message, type=Answer)
                self._keep(pid, answer)
                if answer.topic == topic:
                    answers[pid] = answer
                    del self._unanswered[sender]
        return answers

    def _keep(self, pid: int, answer: Answer) -> None:
        self.latest.pop(pid, None)
        self.latest[pid] = answer
        if len(self.latest) > MAX_HELPERS:
            del self.latest[next(iter(self.latest))]
