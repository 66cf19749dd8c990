"""Traces are read on any system, and recording says at once that it needs Linux."""

from pathlib import Path

import pytest
from built_traces import write_job
from support import python

# What macOS or Windows lacks. Our dependencies have their own ways there, so they are imported first.
NOT_LINUX = """
import os, signal, sys, time
import jinja2, loky, zoneinfo, numpy, rich.console, typer, yaml
sys.platform = "darwin"
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios", "torch"]))
for module, names in {
    signal: "SIGRTMAX SIGRTMIN SIGKILL SIGHUP SIGQUIT SIGALRM SIGUSR1 SIGUSR2 pthread_sigmask",
    os: "geteuid getuid chown fork register_at_fork sched_getaffinity posix_spawn setpriority getpriority O_TMPFILE",
    time: "clock_gettime_ns CLOCK_MONOTONIC",
}.items():
    for name in names.split():
        delattr(module, name)
"""
COMMAND = f"{NOT_LINUX}\nfrom profiler.cli.main import main; main()"


def test_traces_are_read_without_linux():
    write_job("job")
    assert "step" in python("-c", COMMAND, "analyse", "job", "--export-type=text", "--export-type=db").stdout
    for words in (["report", "job"], ["report", "job"], ["merge", "job"], ["diff", "job", "job"], ["--help"]):
        python("-c", COMMAND, *words)
    assert Path("report.html").exists() and Path("merged.json.gz").exists()


@pytest.mark.parametrize("words", [["run", "train.py"], ["demo"], ["doctor"], ["recover", "."]])
def test_commands_that_record_say_that_they_need_linux(words):
    assert python("-c", COMMAND, *words, status=2).stderr.startswith("error: Recording a job needs Linux")


def test_the_import_says_so_too():
    last_line = python("-c", f"{NOT_LINUX}\nfrom profiler import Profiler", status=1).stderr.splitlines()[-1]
    assert "needs Linux, and this is darwin" in last_line


@pytest.mark.parametrize("name", ["attach", "compare", "doctor", "run", "trigger", "analyse"])
def test_a_command_imports_nothing_slow_before_it_runs(name):
    code = f"import sys, profiler.cli.{name}; print(sorted({{'numpy', 'psutil', 'rich', 'torch'}} & set(sys.modules)))"
    assert python("-c", code).stdout == "[]\n"
