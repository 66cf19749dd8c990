"""A program of its own, which ends a job that has held SIGTERM back for too long: sigterm_timer.py JOB SECONDS

The job may be unable to run Python. Its handler is a one-shot, so the first SIGTERM shows in /proc, and the next kills
it just as the first would have. Standard input is a socket to the job. This must start fast, and imports little.
"""

import os
import select
import sys
import time

HAS_COME, IS_IN_DOUBT, TIME_IS_UP = b"!", b"?", b"X"
_SIGTERM, _LOOK_SECONDS, _INSISTING_SECONDS = 15, 0.1, 10.0


def main(job: int, seconds: float) -> None:
    while _wait(job, _LOOK_SECONDS) != HAS_COME:
        if not _has_handler(job):
            os.write(0, IS_IN_DOUBT)  # If the job has only removed the handler, it ends this process.
            break
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        _wait(job, min(left, _LOOK_SECONDS))
    os.write(0, TIME_IS_UP)
    try:
        message = f"[profiler] SIGTERM came {seconds:g} s ago, and the job is stuck in native code or is still saving."
        if select.select([], [2], [], 0)[1]:  # A full pipe would hold this up too.
            os.write(2, f"{message} It is ended now, and an open capture is lost.\n".encode())
    finally:
        # The job answers each signal with a word, which ends the wait at once. So this goes by time and not by count.
        until = time.monotonic() + _INSISTING_SECONDS
        while time.monotonic() < until:
            os.kill(job, _SIGTERM)
            _wait(job, 0.02)


def _wait(job: int, seconds: float) -> bytes | None:
    """For a word from the job. Exits if it has ended."""
    word = os.read(0, 1) if select.select([0], [], [], seconds)[0] else None
    if word == b"" or _status(job)[b"State"].startswith(b"Z"):
        sys.exit()
    return word


def _has_handler(job: int) -> bool:
    caught = _status(job).get(b"SigCgt")
    return caught is None or bool(int(caught, 16) >> _SIGTERM - 1 & 1)


def _status(job: int) -> dict[bytes, bytes]:
    with open(f"/proc/{job}/status", "rb") as status:
        return {name: value.strip() for name, _, value in (line.partition(b":") for line in status)}


if __name__ == "__main__":
    try:  # noqa: SIM105
        main(int(sys.argv[1]), float(sys.argv[2]))
    except OSError:
        pass  # The job has ended meanwhile.
