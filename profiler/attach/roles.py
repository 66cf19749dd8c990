"""Name each process after its function or its script, and find the ranks among them."""

import os
import re
from collections import Counter
from typing import NamedTuple

from profiler.attach.sampling import RANK_VARIABLES, SampledProcess
from profiler.attach.thread_times import Threads
from profiler.common.stacks import Stack, claim_program, is_user_code

LAUNCHER = "launcher"
LOADER_WORKER = "DataLoader worker"
_HELPER = "helper"
_POOL_WORKER = "pool worker"

# These are matched against `FILE:FUNCTION` of the main thread's frames.
_ROLE_OF_FRAME = {
    r".*/torch/utils/data/_utils/worker\.py:_worker_loop$": LOADER_WORKER,
    r".*/torch/distributed/(run|launch|launcher/api)\.py:|.*/torch/multiprocessing/spawn\.py:join$": LAUNCHER,
    r".*/resource_tracker\.py:main$": "resource tracker",
    r".*/multiprocessing/forkserver\.py:main$": "fork server",
    r".*/torch/_inductor/compile_worker/": "compile worker",
}
_POOL_FRAME = re.compile(r".*/(multiprocessing/pool\.py:worker|(process|process_executor)\.py:_process_worker)$")
_SPAWNED_FRAME = re.compile(r".*/torch/multiprocessing/spawn\.py:_wrap$")
_CHILD_FRAME = re.compile(r".*/multiprocessing/process\.py:_bootstrap$")
_OUR_LAUNCHER = "/profiler/integrations/launcher.py"
_RUNPY = re.compile(r"<frozen runpy>|.*/runpy\.py$")


class Ranks(NamedTuple):
    numbers: dict[int, int]
    """The rank of each process that is one, by its pid."""
    is_by_age: bool
    """Their environment does not have their numbers, so they are counted in the order in which they started."""


def claim_programs(processes: list[SampledProcess]) -> None:
    """Count what the job runs as the user's, also where it is an installed package or the text after `-c`."""
    python_pids = {process.pid for process in processes if process.is_python}
    for process in processes:
        for seen in process.seen:
            outermost = next((frame for frame in seen.stack if not _RUNPY.match(frame.file)), None)
            # Libraries start their helpers with `-c` and `-m` too. Only a launcher's children are programs.
            is_program = process.parent not in python_pids or process.has_own_rank
            if is_program and outermost and outermost.function == "<module>":
                claim_program(outermost.file)


def role_of(process: SampledProcess, threads: list[Threads]) -> str:
    times = [time for group in threads if group.is_main for time in group.times]
    if not times:
        return os.path.basename(process.command[0])
    usual_stack = max(times, key=lambda time: time.seconds).stack
    for pattern, role in _ROLE_OF_FRAME.items():
        if _has_frame(usual_stack, pattern):
            return role
    if not _has_frame(usual_stack, _CHILD_FRAME):
        return _program_name(process.command, usual_stack)

    samples_by_function = Counter[str]()
    for time in times:
        outermost = next((frame for frame in time.stack if is_user_code(frame.file)), None)
        if outermost:
            samples_by_function[outermost.function] += round(time.samples)
    if samples_by_function:
        function, _ = samples_by_function.most_common(1)[0]
        # That is the method of any subclass of Process, whose name cannot be seen from outside.
        return "Process.run" if function == "run" else function
    if _has_frame(usual_stack, _POOL_FRAME):
        return _POOL_WORKER
    # The first two frames are those of multiprocessing, which call the child's function.
    return usual_stack[2].function if len(usual_stack) > 2 else _HELPER


def find_ranks(threads_by_pid: dict[int, list[Threads]], roles: dict[int, str]) -> Ranks:
    members = []
    for pid, threads in threads_by_pid.items():
        if not threads or roles[pid] in _ROLE_OF_FRAME.values():
            continue
        process = threads[0].process
        is_spawned = any(_has_frame(time.stack, _SPAWNED_FRAME) for time in threads[0].times)
        if process.has_process_group or process.has_own_rank or is_spawned:
            members.append(process)
    # A launcher can have a rank in its environment too, such as that of its node.
    parents = {process.parent for process in members}
    members = [process for process in members if process.has_process_group or process.pid not in parents]

    for variable in RANK_VARIABLES:
        values = {process.rank_variables.get(variable) for process in members}
        if None not in values and len(values) == len(members):
            return Ranks({process.pid: int(process.rank_variables[variable]) for process in members}, False)
    # The ranks of a job that restarts them come in several generations, of which the last counts.
    members = [process for process in members if not process.has_ended] or members
    if len(members) < 2:
        return Ranks({}, False)
    members.sort(key=lambda process: (process.started, process.pid))
    return Ranks({process.pid: number for number, process in enumerate(members)}, True)


def _program_name(command: list[str], stack: Stack) -> str:
    """Return the name of a script or a module. The rest of a command line may hold secrets, and is never shown."""
    # Under `profiler run`, the script's frames come after ours.
    script = next((frame for frame in stack if is_user_code(frame.file)), None)
    if script and any(frame.file.endswith(_OUR_LAUNCHER) for frame in stack):
        return os.path.basename(script.file)
    is_module = _RUNPY.match(stack[0].file) is not None
    if is_module and "-m" in command[:-1]:
        return command[command.index("-m") + 1]
    if stack[0].file.startswith("<"):
        return os.path.basename(command[0])
    return os.path.basename(stack[0].file)


def _has_frame(stack: Stack, pattern: str | re.Pattern[str]) -> bool:
    return any(re.match(pattern, f"{frame.file}:{frame.function}") for frame in stack)
