"""Running real processes, and reading what they wrote."""

import contextlib
import gzip
import io
import json
import os
import random
import re
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest
from launches import LIGHT, WITH_COMPILER, run_forked

from profiler.cli.main import main

_WORK_ON_FILES = ("analyse", "check", "diff", "merge", "recover", "report", "status", "trigger")
ROOT = Path(__file__).parents[1]
JOBS = ROOT / "tests" / "jobs"
SHARED_TRACES = ROOT.parent / "shared" / "traces"
needs_gpu_traces = pytest.mark.skipif(
    not SHARED_TRACES.is_dir(), reason=f"the real GPU traces are not in {SHARED_TRACES}"
)
job_seconds = 360
"""How long one job may take. `make test-gpu` lowers it."""


def prepare_environment():
    """For this process, and so for every job that it starts."""
    os.environ.update(OMP_NUM_THREADS="1", KINETO_LOG_LEVEL="6", PYTHONPATH=python_path(JOBS))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    for variable in ("PROFILER_CONFIG", "RANK", "WORLD_SIZE", "SLURM_PROCID"):
        os.environ.pop(variable, None)


def python(*arguments, status=0, env=None, cwd=None, ranks=1, fresh=False):
    """`fresh` asks for an interpreter of its own, where what happens before `import torch` matters.

    With `status=None`, any exit status will do.
    """
    arguments, environment = list(map(str, arguments)), {**os.environ, **(env or {})}
    is_ours = arguments[:2] == ["-m", "profiler"] or arguments[0].endswith(".py")
    if fresh or not is_ours or environment.get("PYTHONPATH") != os.environ.get("PYTHONPATH"):
        command = [sys.executable, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=job_seconds, env=environment, cwd=cwd)
    else:
        script = Path(cwd or ".", arguments[0])
        needs_compiler = not script.is_file() or re.search(
            r"optim|compile|transformers|_functional", script.read_text()
        )
        modules = WITH_COMPILER if needs_compiler else LIGHT
        result = run_forked(arguments, [environment | one for one in rank_variables(ranks)], cwd, modules, job_seconds)
    assert status in (None, result.returncode), f"{result.stdout}\n{result.stderr}"
    return result


def rank_variables(ranks):
    if ranks == 1:
        return [{}]
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    common |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    return [{**common, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def cli(*arguments, status=0, **options):
    """In this process where that makes no difference, since starting Python takes longer than most commands."""
    # A storage client would be kept from one test to the next, with the address of the first one's server.
    is_light = arguments[0] in _WORK_ON_FILES or "--command" in arguments
    if options or not is_light or any("s3://" in str(one) for one in arguments):
        result = python("-m", "profiler", *arguments, status=status, **options)
        assert status != 2 or "Traceback" not in result.stderr
        return result
    streams = [io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2)]
    with (
        contextlib.redirect_stdout(streams[0]),
        contextlib.redirect_stderr(streams[1]),
        pytest.raises(SystemExit) as end,
    ):
        main(list(map(str, arguments)))
    result = subprocess.CompletedProcess(
        arguments, end.value.code, *(one.buffer.getvalue().decode() for one in streams)
    )
    assert result.returncode == status, f"{result.stdout}\n{result.stderr}"
    return result


def job_file(name):
    return JOBS / f"{name}.py"


def job(name, *arguments, **options):
    return python(job_file(name), *arguments, **options)


def python_path(folder):
    """PYTHONPATH as it is now, with this folder in front."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def shown(result):
    """What the job's last `show(prof)` printed."""
    return json.loads([line for line in result.stdout.splitlines() if line.startswith("[")][-1])


def states(result):
    return [capture["state"] for capture in shown(result)]


def torchrun(ranks):
    return [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]


def free_port():
    """Below the ports that the kernel hands out, which any connection could take before the server has started."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def serving():
    """Yields a function that starts a Python process. All that it started is ended afterwards."""
    processes = []

    def start(arguments, port=None, **options):
        processes.append(subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **options))
        if port:
            wait_for(lambda: is_listening(port) or processes[-1].poll() is not None)
            assert processes[-1].poll() is None
        return processes[-1]

    try:
        yield start
    finally:
        for process in processes:
            if process.poll() is None:
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()
            process.communicate()


def get(url):
    with urllib.request.urlopen(url, timeout=120) as response:
        return response.read()


def traces(folder="out"):
    return sorted(Path(folder).rglob("*.pt.trace.json.gz"))


def manifests(folder="out"):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).rglob("*.manifest.json"))]


def strict_json(data):
    return json.loads(data.decode("utf-8"), parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def load(trace):
    return strict_json(gzip.decompress(Path(trace).read_bytes()))


def names(trace):
    return [event["name"] for event in load(trace)["traceEvents"]]


def steps_in(trace):
    return sorted(int(name.partition("#")[2]) for name in names(trace) if name.startswith("ProfilerStep#"))
