"""A program of its own, which starts a job's helper processes so that they are not the job's children.

A script may wait for all of its children, or end them, or handle SIGCHLD. This process leaves the job as it starts, and
is then the parent of the watcher, the worker and the SIGTERM timer. It ends when they and the job's link to it have.

Standard input is a socket to the job. For each helper, the job sends a new socket over it, and the helper's standard
input. On the new socket it writes the command. It is answered with the helper's id, and later with its exit status.
If the helper cannot be started, the only answer is the error number, negated.

The job waits while this starts, so it runs with `python -I -S` and uses only the standard library.
"""

import os

# Schedulers send these to every process of a job. A helper has work left then, and ends by itself after the job.
SIGNALS_FOR_THE_JOB = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGTTOU")
# The file descriptors from the first of these up to the second are closed, which leaves the standard streams.
_FIRST_CLOSED_DESCRIPTOR = 3
_DESCRIPTOR_LIMIT = 1 << 16
# A request is one byte, which carries the new socket and the helper's standard input.
_REQUEST_BYTES = 1
_DESCRIPTORS_PER_REQUEST = 2


def main() -> None:
    # Native libraries leave their sockets open to children. Holding them would hide the job's death from its peers.
    os.closerange(_FIRST_CLOSED_DESCRIPTOR, _DESCRIPTOR_LIMIT)
    # The job's own child ends here. Its orphan goes on.
    if os.fork():
        os._exit(0)

    # The job has waited until here, so the imports come afterwards.
    import socket
    import threading

    link = socket.socket(fileno=0)
    while True:
        _, descriptors, _, _ = socket.recv_fds(link, _REQUEST_BYTES, _DESCRIPTORS_PER_REQUEST)
        if not descriptors:
            return
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        threading.Thread(target=_run_helper, args=descriptors).start()


def _run_helper(job_socket: int, stdin: int) -> None:
    """Read a command from the socket and start it. Answer with its process id, and then with its exit status."""
    import contextlib
    import json
    import signal

    with contextlib.suppress(OSError, ValueError), open(job_socket, "rb") as reader:
        arguments, environment = json.loads(reader.readline())
        try:
            pid = os.posix_spawn(
                arguments[0],
                arguments,
                environment,
                file_actions=[(os.POSIX_SPAWN_DUP2, stdin, 0)],
                setpgroup=0,
                setsigmask=[signal.Signals[name] for name in SIGNALS_FOR_THE_JOB],
            )
        except OSError as error:
            _answer(job_socket, -(error.errno or 1))
            return
        finally:
            os.close(stdin)
        with contextlib.suppress(OSError):  # The helper must be waited for even if the job has died.
            _answer(job_socket, pid)
        _, wait_status = os.waitpid(pid, 0)
        _answer(job_socket, os.waitstatus_to_exitcode(wait_status))


def _answer(job_socket: int, number: int) -> None:
    os.write(job_socket, b"%d\n" % number)


if __name__ == "__main__":
    main()
