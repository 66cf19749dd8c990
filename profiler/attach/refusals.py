"""Say why a process cannot be read, and what to do about it."""

import contextlib
import os
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from profiler.attach.sampling import SampledProcess

_CAP_SYS_PTRACE = 19
_YAMA_ADMINS_ONLY = 2
_YAMA_NOBODY = 3
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv", "/var/run/secrets/kubernetes.io", "/.singularity.d")
_ADD_CAPABILITY = (
    "start the container with `--cap-add SYS_PTRACE` (in Kubernetes, add SYS_PTRACE to securityContext.capabilities), "
    "or attach from the host, as root"
)
_WITHOUT_ATTACHING = "`profiler run` profiles a job from its start, and does not need this."


class Rights(NamedTuple):
    """What decides whether we may read a process."""

    other_owner: str | None
    """The user whose process it is, unless that is us."""
    may_trace_all: bool
    ptrace_scope: int
    is_in_container: bool


def read_rights(pid: int) -> Rights:
    other_owner = None
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.uids().real != os.geteuid():
            other_owner = process.username()
    capabilities = re.search(r"^CapEff:\s*(\w+)", _read("/proc/self/status"), re.MULTILINE)
    return Rights(
        other_owner=other_owner,
        may_trace_all=bool(capabilities and int(capabilities[1], 16) >> _CAP_SYS_PTRACE & 1),
        ptrace_scope=int(_read("/proc/sys/kernel/yama/ptrace_scope") or 0),
        is_in_container=any(map(os.path.exists, _CONTAINER_MARKS)),
    )


def no_such_process(pid: int) -> str:
    return (
        f"There is no process {pid}. Run this on the job's host, and in its container if it has one. "
        "`pgrep -af python` lists the processes there."
    )


def why_unread(process: SampledProcess) -> str:
    """Return why there are no samples of a process."""
    pid = process.pid
    error = process.error
    if error and error.failure == "missing":
        return "This needs py-spy, which is not installed. Install it with: pip install py-spy"
    if error and error.failure == "refused":
        return why_refused(pid, read_rights(pid))
    if process.has_ended:
        return f"Process {pid} ended before it could be sampled. {_WITHOUT_ATTACHING}"
    if not process.is_python:
        return (
            f"Process {pid} is {os.path.basename(process.command[0])}, and neither it nor its children run Python. "
            "Give the id of the job or of its launcher. `pgrep -af python` lists them."
        )
    if error and error.failure == "version":
        return (
            f"py-spy does not know the Python of process {pid} ({error}). "
            f"Try a newer one: pip install --upgrade py-spy. {_WITHOUT_ATTACHING}"
        )
    if error is None:
        return f"Process {pid} ran no Python code while it was sampled. Try again, with more --seconds."
    return (
        f"py-spy could not read process {pid} ({error}). If the process has only just started, try again. If its "
        f"Python is newer than py-spy, run: pip install --upgrade py-spy. {_WITHOUT_ATTACHING}"
    )


def why_refused(pid: int, rights: Rights) -> str:
    """Return why the kernel does not let us read a process."""
    refusal = f"The system does not permit reading process {pid}"
    # Under sudo, PATH no longer has this environment.
    as_root = f"run `sudo {shlex.quote(sys.executable)} -m profiler attach {pid}`"
    remedy = _ADD_CAPABILITY if rights.is_in_container else as_root
    if rights.ptrace_scope >= _YAMA_NOBODY:
        return (
            f"{refusal}: kernel.yama.ptrace_scope is {rights.ptrace_scope}, which forbids it even to root until the "
            f"host restarts. {_WITHOUT_ATTACHING}"
        )
    if rights.may_trace_all:
        return (
            f"{refusal}, although this has the SYS_PTRACE capability. A sandbox, or a policy of seccomp, AppArmor or "
            f"SELinux, forbids it. Attach from outside that. {_WITHOUT_ATTACHING}"
        )
    if rights.other_owner:
        return f"{refusal}: it belongs to the user {rights.other_owner}. Attach as that user, or {remedy}."
    if rights.ptrace_scope:
        allowed = "root" if rights.ptrace_scope == _YAMA_ADMINS_ONLY else "root and the process's ancestors"
        return (
            f"{refusal}: kernel.yama.ptrace_scope is {rights.ptrace_scope}, which allows that only to {allowed}. "
            f"Either {remedy}, or have `sysctl kernel.yama.ptrace_scope=0` run on the host. {_WITHOUT_ATTACHING}"
        )
    if rights.is_in_container:
        return f"{refusal}: this container lacks the SYS_PTRACE capability. To attach, {remedy}. {_WITHOUT_ATTACHING}"
    return (
        f"{refusal} without the SYS_PTRACE capability. It has more privileges than this command, or has made itself "
        f"undumpable. To attach, {as_root}, or in a container, {_ADD_CAPABILITY}."
    )


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""
