"""A program of its own, which starts a job's helper processes so that they are not the job's children.

A script may wait for all of its children, or end them, or handle SIGCHLD. This process leaves the job as it starts, and
is then the parent of the watcher, the worker and the SIGTERM timer. It ends when they and the job's link to it have.

Standard input is a socket to the job. For each helper, the job sends a new socket over it, and the helper's standard
input. On the new socket it writes the command. It is answered with the helper's id, and later with its exit status.
"""

import os

# Schedulers send these to every process of a job. A helper has work left then, and ends by itself after the job.
SIGNALS_FOR_THE_JOB = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGTTOU")


def main() -> None:
    # Native libraries leave their sockets open to children. Holding them would hide the job's death from its peers.
    os.closerange(3, 1 << 16)
    if os.fork():
        os._exit(0)

    # The job has waited until here, so the imports come afterwards.
    import socket
    import threading

    link = socket.socket(fileno=0)
    while files := socket.recv_fds(link, 1, 2)[1]:
        for file in files:
            os.set_inheritable(file, False)
        threading.Thread(target=_run_helper, args=files).start()


def _run_helper(answers: int, stdin: int) -> None:
    import contextlib
    import json
    import signal

    with contextlib.suppress(OSError, ValueError), open(answers, "rb") as reader:
        arguments, environment = json.loads(reader.readline())
        try:
            helper = os.posix_spawn(
                arguments[0],
                arguments,
                environment,
                file_actions=[(os.POSIX_SPAWN_DUP2, stdin, 0)],
                setpgroup=0,
                setsigmask=[signal.Signals[name] for name in SIGNALS_FOR_THE_JOB],
            )
        except OSError as error:
            os.write(answers, b"%d\n" % -(error.errno or 1))
            return
        finally:
            os.close(stdin)
        with contextlib.suppress(OSError):  # The helper must be waited for even if the job has died.
            os.write(answers, b"%d\n" % helper)
        status = os.waitstatus_to_exitcode(os.waitpid(helper, 0)[1])
        os.write(answers, b"%d\n" % status)


if __name__ == "__main__":
    main()
