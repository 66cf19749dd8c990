"""Write what a simulated GPU job leaves behind: journals, which real watchers read, flight recorder dumps, and traces.

`programs` is what `gpu_simulator.simulate` returns: for each rank, its operations with their times in seconds.
"""

import json
import pickle
import random
import time
from bisect import bisect_right
from collections import Counter
from itertools import pairwise
from pathlib import Path

from benchmarks.gpu_simulator import NEVER
from profiler.common.ranks import format_ranks
from profiler.common.stacks import Location, pack
from profiler.config.schema import DynamicParam, MonitorParam, StaticParam
from profiler.records import journal_notes as notes
from profiler.records.collective_calls import calls_of
from profiler.records.journal import STEP, STEP_BEGAN, STEP_BEGINS, JournalWriter
from profiler.watcher.arrivals import unix_offset_ns
from profiler.watcher.job_process import Process
from profiler.watcher.main import Watcher

THREAD = 1
# NCCL ends a hung job after this long.
TIMEOUT_SECONDS = 100
# The stack is sampled this often, and less often once the job hangs.
SAMPLE_SECONDS = 0.25
_HUNG_SAMPLE_SECONDS = 1.0
_RANKS_PER_HOST = 8
_PIPELINE_STAGES = 4
_OPTIMIZER_WEIGHTS = 10**8
_MINUTE_NS = 60 * 10**9
_POINT_TO_POINT = ("send", "recv")
# In a trace, the host and the GPU are two processes. Each group's collectives have a stream of their own.
_GPU_PID = 0
_HOST_PID = 1
_COMPUTE_STREAM = 7
_FIRST_NCCL_STREAM = 20

_TORCH = "/env/site-packages/torch"
_MAIN = Location("/job/train.py", 30, "main")
STACKS = {
    "main": [_MAIN],
    "loader": [
        _MAIN,
        Location(f"{_TORCH}/utils/data/dataloader.py", 7, "__next__"),
        Location("/job/data.py", 11, "read"),
    ],
    "forward": [_MAIN, Location("/job/model.py", 12, "forward")],
    "backward": [_MAIN, Location(f"{_TORCH}/autograd/graph.py", 8, "_engine_run_backward")],
    "optimizer": [_MAIN, Location(f"{_TORCH}/optim/adam.py", 9, "step")],
    "log": [_MAIN, Location("/job/train.py", 20, "log")],
}


def write_records(folder, plan, programs):
    """Write the monitor's records. A job that hangs is killed at its timeout, and any other stops."""
    now = time.monotonic_ns()
    offset_ns = unix_offset_ns()
    # Watchers read the recorder at set times of the clock, so the seed says at which second of a minute the job begins.
    began_ns = now + (random.Random(plan.seed).randrange(_MINUTE_NS) - now - offset_ns) % _MINUTE_NS
    end = last_moment(programs)
    is_hung = any(ops[-1].done == NEVER for ops in programs)
    Path(folder).mkdir(parents=True)
    for rank, ops in enumerate(programs):
        _Rank(Path(folder).absolute(), plan, rank, ops, began_ns, offset_ns).run(end, is_hung)
    return Path(folder)


def write_dumps(folder, plan, programs, now):
    """Write each rank's flight recorder as it is at that time."""
    Path(folder).mkdir(parents=True)
    for rank, ops in enumerate(programs):
        Path(folder, f"trace_{rank}").write_bytes(pickle.dumps(recorder_at(plan, ops, now)))
    return Path(folder)


def write_traces(folder, plan, programs, steps=range(12, 15)):
    """Write each rank's trace of those steps, as torch's profiler would."""
    Path(folder).mkdir(parents=True)
    for rank, ops in enumerate(programs):
        trace = {
            "distributedInfo": {"rank": rank, "world_size": plan.ranks, "backend": "nccl"},
            "traceEvents": _trace_events(ops, steps),
        }
        Path(folder, f"rank{rank}.pt.trace.json").write_text(json.dumps(trace))
    return Path(folder)


def last_moment(programs):
    """Return the time of the last thing that happens on any rank."""
    moments = []
    for ops in programs:
        for op in ops:
            moments += (op.begins, op.done)
    return max(moment for moment in moments if moment < NEVER)


def groups_of(ops):
    """Return the global ranks of each process group, by its name."""
    groups = {}
    for op in ops:
        if op.kind != "call":
            continue
        name, members, operation = op.what
        if operation in _POINT_TO_POINT:
            # A pipeline's group has all of its stages, and its name has its first rank after two letters.
            first_rank = int(name[2:])
            members = range(first_rank, first_rank + _PIPELINE_STAGES)
        groups[name] = list(members)
    return groups


def recorder_at(plan, ops, now, origin_ns=0):
    """Return the dump of NCCL's flight recorder at that time. `origin_ns` is the Unix time at which the job began."""
    groups = groups_of(ops)
    group_ids = {name: index for index, name in enumerate(groups)}
    collective_counts = Counter()
    p2p_counts = Counter()
    entries = []
    for op in ops:
        if op.kind != "call" or op.begins > now:
            continue
        name, members, operation = op.what
        is_p2p = operation in _POINT_TO_POINT
        if is_p2p:
            p2p_counts[name] += 1
        else:
            collective_counts[name] += 1
        entry = {
            "record_id": len(entries),
            "pg_id": group_ids[name],
            "process_group": (name, "undefined"),
            "collective_seq_id": collective_counts[name],
            "p2p_seq_id": p2p_counts[name],
            "op_id": collective_counts[name] + p2p_counts[name],
            "profiling_name": f"nccl:{operation}",
            "time_created_ns": origin_ns + int(op.begins * 1e9),
            "input_sizes": [[1024]],
            "state": _call_state(plan, op, now),
            "retired": op.done <= now,
            "timeout_ms": TIMEOUT_SECONDS * 1000,
            "is_p2p": False,
        }
        if is_p2p:
            # Sends and receives come in batches, whose inner entries are never retired.
            group_rank, peer_group_rank = map(groups[name].index, members)
            arrow = "->" if operation == "send" else "<-"
            inner_name = f"nccl:{operation} {group_rank}{arrow}{peer_group_rank}"
            inner_changes = {"profiling_name": inner_name, "is_p2p": True, "state": "scheduled", "retired": False}
            entries.append(entry | inner_changes)
            entry |= {"record_id": len(entries), "profiling_name": "nccl:coalesced"}
        entries.append(entry)
    config = {name: {"name": name, "desc": "undefined", "ranks": str(ranks)} for name, ranks in groups.items()}
    return {"version": "2.9", "pg_config": config, "entries": entries[-plan.buffer :]}


class _Rank(Process):
    """Plays one rank's operations into a journal, beside a real watcher. Its clock counts seconds from 0."""

    def __init__(self, folder, plan, rank, ops, began_ns, offset_ns):
        self._plan = plan
        self._ops = ops
        self._op_starts = [op.begins for op in ops]
        self._edges = [op for op in ops if op.kind == "edge"]
        self._written_edges = 0
        self._now = 0.0
        self._killed_at = NEVER
        self._job = notes.JobDescription(
            run="simulated",
            rank=rank,
            world_size=plan.ranks,
            host=f"host{rank // _RANKS_PER_HOST}",
            process=1,
            thread=THREAD,
            first_step=0,
            began_ns=began_ns,
            unix_offset_ns=offset_ns,
            is_dynamic=True,
            ranks=(-1,),
            static_param=StaticParam(save_path=str(folder)),
            dynamic_param=DynamicParam(str(folder / "control")),
            monitor=MonitorParam(enable=True, flush_seconds=60),
            monitor_folder=str(folder / f"monitor/simulated/rank{rank:05d}"),
        )
        self._journal = JournalWriter(folder / f"{rank}.journal", self._job)
        self._watcher = Watcher(self._journal, self, self._answer)
        self._journal.add_note(notes.GroupTimeout(TIMEOUT_SECONDS))
        self._journal.add_note(notes.OptimizerSize(_OPTIMIZER_WEIGHTS))

    def run(self, end, is_hung):
        """Run until `end`. A job that hangs there goes on until it is killed."""
        last_second = end
        if is_hung:
            self._killed_at = end + TIMEOUT_SECONDS
            last_second = self._killed_at
        next_look_at = 0.0
        while self._now < last_second:
            seconds = SAMPLE_SECONDS if self._now < end else _HUNG_SAMPLE_SECONDS
            self._now += seconds
            self._journal.add_note(self._sample(seconds))
            if self._now >= next_look_at:
                self._write_edges()
                next_look_at = self._now + self._watcher.look(self._ns(self._now))
        if not is_hung:
            self._write_edges(has_stopped=True)
            self._answer(notes.Question("standing"))
            self._journal.add_note(notes.Ended(notes.STOP_WAS_CALLED, self._ns(self._now)))
        self._watcher.look(self._ns(self._now))
        self._watcher.finish()
        self._journal.close()

    def death(self, now):
        if self._now < self._killed_at:
            return None
        return notes.Ended("the job was killed by SIGABRT", now, was_killed=True, ending="failed")

    def _ns(self, seconds):
        return self._job.began_ns + int(seconds * 1e9)

    def _write_edges(self, has_stopped=False):
        """Write the edges that the job knows. It reads its GPU's events at each step, as far as they have happened."""
        marks = [op for op in self._edges if op.what[0] == STEP_BEGINS and op.begins <= self._now]
        read_at = -1
        if marks:
            self._journal.slots[STEP] = marks[-1].step
            self._journal.slots[STEP_BEGAN] = self._ns(marks[-1].begins)
            read_at = marks[-1].begins
        if has_stopped:
            read_at = self._now
        for op in self._edges[self._written_edges :]:
            if op.done > read_at:
                break
            self._journal.write(*op.what, op.step, THREAD, self._ns(op.done), self._ns(op.begins))
            self._written_edges += 1

    def _sample(self, seconds):
        op = self._ops[max(bisect_right(self._op_starts, self._now) - 1, 0)]
        weight_ns = int(seconds * 1e9)
        return notes.StackSample(op.step, self._ns(self._now), weight_ns, weight_ns, pack(STACKS[op.place]), False)

    def _answer(self, message):
        if message == notes.Question("stacks"):
            sample = self._sample(0)
            sample.step = self._journal.slots[STEP]
            self._journal.add_note(notes.AllStacks(sample, ""))
        elif isinstance(message, notes.Question):
            self._journal.add_note(self._collectives(is_standing=message.about == "standing"))
        return True

    def _collectives(self, is_standing):
        origin_ns = self._job.began_ns + self._job.unix_offset_ns
        entries = recorder_at(self._plan, self._ops, self._now, origin_ns)["entries"]
        groups = groups_of(self._ops)
        members_texts = {name: format_ranks(members) for name, members in groups.items()}
        calls = [call for call in calls_of(entries, groups, members_texts) if call is not None]
        return notes.Collectives(
            step=self._journal.slots[STEP],
            at=self._ns(self._now),
            reading_ns=0,
            native_thread=0,
            recorded=[calls],
            has_lost_calls=[bool(entries and entries[0]["record_id"])],
            messages=[],
            has_lost_messages=False,
            waits=[],
            is_standing=is_standing,
        )


def _call_state(plan, op, now):
    if op.done <= now:
        return "completed"
    if plan.has_timing and op.ready <= now:
        return "started"
    return "scheduled"


def _trace_events(ops, steps):
    groups = groups_of(ops)
    step_starts = {op.step: op.begins for op in ops if op.kind == "edge" and op.what[0] == STEP_BEGINS}
    events = []
    for step in steps:
        events.append(_event(f"ProfilerStep#{step}", "user_annotation", step_starts[step], step_starts[step + 1]))
    for correlation, (op, next_op) in enumerate(pairwise(ops)):
        if op.step not in steps:
            continue
        if op.kind in ("kernel", "call"):
            operator = "aten::mm" if op.kind == "kernel" else "record_param_comms"
            events.append(_event(operator, "cpu_op", op.begins, next_op.begins))
            events.append(
                _event("cudaLaunchKernel", "cuda_runtime", op.begins, next_op.begins, correlation=correlation)
            )
            events.append(_kernel_event(op, groups, correlation))
        elif op.kind == "sync":
            events.append(_event("cudaStreamSynchronize", "cuda_runtime", op.begins, next_op.begins))
        elif op.kind == "host" and op.place == "loader":
            name = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
            events.append(_event(name, "user_annotation", op.begins, next_op.begins))
    return events


def _kernel_event(op, groups, correlation):
    if op.kind == "kernel":
        return _event("gemm", "kernel", op.ready, op.done, _COMPUTE_STREAM, correlation=correlation)
    group, _, operation = op.what
    stream = _FIRST_NCCL_STREAM + list(groups).index(group)
    arguments = {"Collective name": operation, "Process Group Name": group, "Process Group Ranks": str(groups[group])}
    return _event("ncclDevKernel_Generic", "kernel", op.ready, op.done, stream, correlation=correlation, **arguments)


def _event(name, category, start, end, thread=THREAD, **arguments):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "ts": start * 1e6,
        "dur": (end - start) * 1e6,
        "pid": _GPU_PID if category == "kernel" else _HOST_PID,
        "tid": thread,
        "args": arguments,
    }
