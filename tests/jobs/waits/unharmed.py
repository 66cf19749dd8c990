"""Children that a thread of ours could harm. This prints their exit codes."""

import multiprocessing
import os
import signal
import socket
import sys
import threading


def finds_nothing(_):
    sys.exit(threading.active_count() != 1 or "torch" in sys.modules)


def waits_for_a_signal(_):
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    os.kill(os.getpid(), signal.SIGUSR1)
    signal.sigwait({signal.SIGUSR1})


def closes_all_files(_):
    """Its own sockets then get the number that ours had, and a fork must not close them."""
    os.closerange(3, 256)
    pairs = [socket.socketpair() for _ in range(20)]
    if os.fork() == 0:
        for first, second in pairs:
            first.send(b"x")
            second.recv(1)
        os._exit(0)
    os._exit(os.waitstatus_to_exitcode(os.wait()[1]))


def answers_only_the_job(password_and_address):
    password, address = (function(os.getpid()) for function in password_and_address)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as asker:
        asker.bind("")
        asker.sendto(b"x" * len(password) + b"first", address)
        asker.sendto(password + b"second", address)
        sys.exit(not asker.recv(1 << 17).startswith(b'["second"'))


if __name__ == "__main__":
    from profiler.capture.probes.helper_answers import address_of, follow_children, password_of

    follow_children()
    for method in ("fork", "spawn"):
        for target in (finds_nothing, waits_for_a_signal, closes_all_files, answers_only_the_job):
            child = multiprocessing.get_context(method).Process(target=target, args=((password_of, address_of),))
            child.start()
            child.join()
            print(method, target.__name__, child.exitcode)
