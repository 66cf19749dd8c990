"""Importing torch takes longer than most test jobs run. So they are forks of a process that has imported it once.

A fork runs its script as `__main__`, and ends as any Python program does. That process never profiles.
"""

import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import types
from concurrent.futures import ThreadPoolExecutor

LIGHT = ("torch", "numpy", "msgspec", "omegaconf", "psutil", "typer")
# An optimizer imports torch's compiler, which a job without one must not seem to have done.
WITH_COMPILER = (*LIGHT, "torch._dynamo", "torch._inductor.config")
_MAX_BYTES = 1 << 18
_servers = []


def run_forked(arguments, environments, cwd, modules, timeout):
    """One process for each environment, with shared output. The status is the first that is not 0."""
    server, pipes = _server(modules), [os.pipe(), os.pipe()]
    request = json.dumps([arguments, environments, os.path.abspath(cwd or ".")]).encode()
    socket.send_fds(server, [request], [writing for _, writing in pipes])
    for _, writing in pipes:
        os.close(writing)
    pids = json.loads(server.recv(_MAX_BYTES))
    with ThreadPoolExecutor(2) as pool:
        outputs = [pool.submit(_read, reading) for reading, _ in pipes]
        server.settimeout(timeout)
        try:
            status = int(server.recv(_MAX_BYTES))
        except BaseException:
            _server.cache_clear()
            _kill(pids)
            raise
    return subprocess.CompletedProcess(arguments, status, *(output.result() for output in outputs))


@functools.cache
def _server(modules):
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs:
        _servers.append(subprocess.Popen([sys.executable, __file__, *modules], stdin=theirs, cwd="/"))
    return ours


def _read(descriptor):
    with open(descriptor, errors="replace") as pipe:
        return pipe.read()


def _kill(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _serve():
    """Returns only in a fork, with the arguments that it must run."""
    link = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while (received := socket.recv_fds(link, _MAX_BYTES, 2))[0]:
        (arguments, environments, cwd), outputs, pids = json.loads(received[0]), received[1], []
        for environment in environments:
            if not (pid := os.fork()):
                link.close(), os.chdir(cwd), os.dup2(outputs[0], 1), os.dup2(outputs[1], 2)
                list(map(os.close, outputs))
                os.environ.clear(), os.environ.update(environment)
                return arguments
            pids.append(pid)
        list(map(os.close, outputs))
        link.send(json.dumps(pids).encode())
        first_failure = 0
        while pids:
            pid, status = os.wait()
            pids.remove(pid)
            if status and not first_failure:
                first_failure = os.waitstatus_to_exitcode(status)
                _kill(pids)
        link.send(b"%d" % first_failure)
    os._exit(0)


def _run(arguments):
    tempfile.tempdir = None
    # Python's streams remember whether their first file could seek.
    sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = sys.__stderr__ = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], os.getcwd()
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        main.__file__ = path = os.path.abspath(arguments[0])
        sys.argv, sys.path[0] = arguments, os.path.dirname(path)
        with open(path, "rb") as script:
            exec(compile(script.read(), path, "exec"), vars(main))


if __name__ == "__main__":
    this_module = sys.modules[__name__]
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()
    _run(_serve())
