"""A program of its own, which ends a job that has held SIGTERM back for too long: sigterm_timer.py JOB_PID SECONDS

The job may be unable to run Python. Its handler is a one-shot, so the first SIGTERM shows in /proc, and the next kills
it just as the first would have. Standard input is a socket to the job, over which each message is one byte. This
program must start fast, and so imports little.
"""

import os
import select
import sys
import time

SIGTERM_ARRIVED = b"!"
"""The job tells the timer to start counting."""
HANDLER_IS_GONE = b"?"
"""The timer tells the job that SIGTERM has no handler any more: either the one-shot has fired, or it was removed."""
TIME_IS_UP = b"X"
"""The timer tells the job that it is about to send SIGTERM."""

_SOCKET = 0
_STANDARD_ERROR = 2
_SIGTERM = 15
# How often the job's state is read from /proc.
_POLL_SECONDS = 0.1
# Once the time is up, SIGTERM is sent for this long, with at most this pause between two signals.
_RESEND_FOR_SECONDS = 10.0
_RESEND_EVERY_SECONDS = 0.02


def main(job_pid: int, seconds: float) -> None:
    _wait_for_sigterm(job_pid)
    deadline = time.monotonic() + seconds
    while (seconds_left := deadline - time.monotonic()) > 0:
        _receive(job_pid, min(seconds_left, _POLL_SECONDS))
    os.write(_SOCKET, TIME_IS_UP)
    try:
        _tell_user(seconds)
    finally:
        _end_job(job_pid)


def _wait_for_sigterm(job_pid: int) -> None:
    """Return once the job says that SIGTERM has arrived, or once its handler is gone."""
    while _receive(job_pid, _POLL_SECONDS) != SIGTERM_ARRIVED:
        if not _has_sigterm_handler(job_pid):
            os.write(_SOCKET, HANDLER_IS_GONE)  # If the job has only removed the handler, it ends this process.
            return


def _tell_user(seconds: float) -> None:
    message = (
        f"[profiler] SIGTERM came {seconds:g} s ago, and the job is stuck in native code or is still saving."
        " It is ended now, and an open capture is lost.\n"
    )
    # A full pipe would hold this process up too.
    _, writable, _ = select.select([], [_STANDARD_ERROR], [], 0)
    if writable:
        os.write(_STANDARD_ERROR, message.encode())


def _end_job(job_pid: int) -> None:
    """Send SIGTERM until the job has ended.

    The job answers each signal with a message, which ends the pause at once. So this goes by time and not by count.
    """
    deadline = time.monotonic() + _RESEND_FOR_SECONDS
    while time.monotonic() < deadline:
        os.kill(job_pid, _SIGTERM)
        _receive(job_pid, _RESEND_EVERY_SECONDS)


def _receive(job_pid: int, seconds: float) -> bytes | None:
    """Return the job's next message, or None if none comes in time. Exit if the job has ended."""
    message = None
    readable, _, _ = select.select([_SOCKET], [], [], seconds)
    if readable:
        message = os.read(_SOCKET, 1)
    if message == b"" or _read_status(job_pid)[b"State"].startswith(b"Z"):
        sys.exit()
    return message


def _has_sigterm_handler(job_pid: int) -> bool:
    """Return whether the job catches SIGTERM, or True if the kernel does not say."""
    caught_signals = _read_status(job_pid).get(b"SigCgt")
    if caught_signals is None:
        return True
    sigterm_bit = 1 << (_SIGTERM - 1)
    return bool(int(caught_signals, 16) & sigterm_bit)


def _read_status(job_pid: int) -> dict[bytes, bytes]:
    fields = {}
    with open(f"/proc/{job_pid}/status", "rb") as status:
        for line in status:
            name, _, value = line.partition(b":")
            fields[name] = value.strip()
    return fields


if __name__ == "__main__":
    try:  # noqa: SIM105
        main(int(sys.argv[1]), float(sys.argv[2]))
    except OSError:
        pass  # The job has ended meanwhile.
