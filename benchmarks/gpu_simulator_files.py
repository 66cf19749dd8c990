"""What a simulated GPU job leaves behind: journals, which real watchers read, flight recorder dumps, and traces."""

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
from profiler.records.journal import STEP, STEP_BEGAN, STEP_BEGINS, JournalWriter
from profiler.records.monitor_record import calls_of
from profiler.watcher.arrivals import unix_offset_ns
from profiler.watcher.job_process import Process
from profiler.watcher.main import Watcher

THREAD, TIMEOUT_SECONDS, SAMPLE_SECONDS = 1, 100, 0.25
_MINUTE_NS = 60 * 10**9
_TORCH, _MAIN = "/env/site-packages/torch", Location("/job/train.py", 30, "main")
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


def groups_of(ops):
    """By name, the global ranks. A pipeline's group has all four of its stages."""
    calls = {op.what[0]: op.what for op in ops if op.kind == "call"}
    return {
        name: list(range(int(name[2:]), int(name[2:]) + 4) if operation in ("send", "recv") else members)
        for name, members, operation in calls.values()
    }


def recorder_at(plan, ops, now, origin_ns=0):
    """The dump of NCCL's flight recorder. Sends and receives come in batches, whose inner entries are never retired."""
    groups, entries, numbers = groups_of(ops), [], Counter()
    ids = {name: at for at, name in enumerate(groups)}
    for op in (one for one in ops if one.kind == "call" and one.begins <= now):
        name, members, operation = op.what
        is_p2p, is_done = operation in ("send", "recv"), op.done <= now
        numbers[name, is_p2p] += 1
        entry = {
            "record_id": len(entries),
            "pg_id": ids[name],
            "process_group": (name, "undefined"),
            "collective_seq_id": numbers[name, False],
            "p2p_seq_id": numbers[name, True],
            "op_id": numbers[name, False] + numbers[name, True],
            "profiling_name": f"nccl:{operation}",
            "time_created_ns": origin_ns + int(op.begins * 1e9),
            "input_sizes": [[1024]],
            "state": "completed" if is_done else "started" if plan.has_timing and op.ready <= now else "scheduled",
            "retired": is_done,
            "timeout_ms": TIMEOUT_SECONDS * 1000,
            "is_p2p": False,
        }
        if is_p2p:
            own, peer = map(groups[name].index, members)
            inner = f"nccl:{operation} {own}{'->' if operation == 'send' else '<-'}{peer}"
            entries.append(entry | {"profiling_name": inner, "is_p2p": True, "state": "scheduled", "retired": False})
            entry |= {"record_id": len(entries), "profiling_name": "nccl:coalesced"}
        entries.append(entry)
    config = {name: {"name": name, "desc": "undefined", "ranks": str(ranks)} for name, ranks in groups.items()}
    return {"version": "2.9", "pg_config": config, "entries": entries[-plan.buffer :]}


def write_dumps(folder, plan, programs, now):
    Path(folder).mkdir(parents=True)
    for rank, ops in enumerate(programs):
        Path(folder, f"trace_{rank}").write_bytes(pickle.dumps(recorder_at(plan, ops, now)))
    return Path(folder)


def last_moment(programs):
    return max(moment for ops in programs for op in ops for moment in (op.begins, op.done) if moment < NEVER)


def write_records(folder, plan, programs):
    """A job that hangs is killed at its timeout, and any other stops."""
    now, offset, end = time.monotonic_ns(), unix_offset_ns(), last_moment(programs)
    # Watchers read the recorder at set times of the clock, so the seed says at which second of a minute the job begins.
    began_ns = now + (random.Random(plan.seed).randrange(_MINUTE_NS) - now - offset) % _MINUTE_NS
    is_hung = any(ops[-1].done == NEVER for ops in programs)
    Path(folder).mkdir(parents=True)
    for rank, ops in enumerate(programs):
        _Rank(Path(folder).absolute(), plan, rank, ops, began_ns, offset).run(end, is_hung)
    return Path(folder)


class _Rank(Process):
    def __init__(self, folder, plan, rank, ops, began_ns, offset):
        self._plan, self._ops, self._begins = plan, ops, [op.begins for op in ops]
        self._job = notes.JobDescription(
            run="simulated",
            rank=rank,
            world_size=plan.ranks,
            host=f"host{rank // 8}",
            process=1,
            thread=THREAD,
            first_step=0,
            began_ns=began_ns,
            unix_offset_ns=offset,
            is_dynamic=True,
            ranks=(-1,),
            static_param=StaticParam(save_path=str(folder)),
            dynamic_param=DynamicParam(str(folder / "control")),
            monitor=MonitorParam(enable=True, flush_seconds=60),
            monitor_folder=str(folder / f"monitor/simulated/rank{rank:05d}"),
        )
        self._journal, self._now = JournalWriter(folder / f"{rank}.journal", self._job), 0.0
        self._edges, self._written, self._died_at = [op for op in ops if op.kind == "edge"], 0, NEVER
        self._watcher = Watcher(self._journal, self, self._answer)
        self._journal.add_note(notes.GroupTimeout(TIMEOUT_SECONDS))
        self._journal.add_note(notes.OptimizerSize(10**8))

    def run(self, end, is_hung):
        self._died_at, look_at = end + TIMEOUT_SECONDS if is_hung else NEVER, 0.0
        while self._now < (self._died_at if is_hung else end):
            seconds = SAMPLE_SECONDS if self._now < end else 1.0
            self._now += seconds
            self._journal.add_note(self._sample(seconds))
            if self._now >= look_at:
                self._write_edges()
                look_at = self._now + self._watcher.look(self._ns(self._now))
        if not is_hung:
            self._write_edges(has_stopped=True)
            self._answer(notes.Question("standing"))
            self._journal.add_note(notes.Ended(notes.STOP_WAS_CALLED, self._ns(self._now)))
        self._watcher.look(self._ns(self._now))
        self._watcher.finish()
        self._journal.close()

    def death(self, now):
        is_dead = self._now >= self._died_at
        return notes.Ended("the job was killed by SIGABRT", now, was_killed=True, ending="failed") if is_dead else None

    def _ns(self, seconds):
        return self._job.began_ns + int(seconds * 1e9)

    def _write_edges(self, has_stopped=False):
        """The job reads its device's events at each step, as far as they have happened by then."""
        marks = [op for op in self._edges if op.what[0] == STEP_BEGINS and op.begins <= self._now]
        if marks:
            self._journal.words[STEP], self._journal.words[STEP_BEGAN] = marks[-1].step, self._ns(marks[-1].begins)
        read_at = self._now if has_stopped else marks[-1].begins if marks else -1
        for op in self._edges[self._written :]:
            if op.done > read_at:
                break
            self._journal.write(*op.what, op.step, THREAD, self._ns(op.done), self._ns(op.begins))
            self._written += 1

    def _sample(self, seconds):
        op, weight = self._ops[max(bisect_right(self._begins, self._now) - 1, 0)], int(seconds * 1e9)
        return notes.StackSample(op.step, self._ns(self._now), weight, weight, pack(STACKS[op.place]), False)

    def _answer(self, message):
        if message == notes.Question("stacks"):
            sample = self._sample(0)
            sample.step = self._journal.words[STEP]
            self._journal.add_note(notes.AllStacks(sample, ""))
        elif isinstance(message, notes.Question):
            origin, groups = self._ns(0) + self._job.unix_offset_ns, groups_of(self._ops)
            entries = recorder_at(self._plan, self._ops, self._now, origin)["entries"]
            calls = list(
                filter(None, calls_of(entries, groups, {name: format_ranks(own) for name, own in groups.items()}))
            )
            has_lost = bool(entries and entries[0]["record_id"])
            answer = notes.Collectives(
                self._journal.words[STEP], self._ns(self._now), 0, 0, [calls], [has_lost], [], False, []
            )
            answer.is_standing = message.about == "standing"
            self._journal.add_note(answer)
        return True


def write_traces(folder, plan, programs, steps=range(12, 15)):
    Path(folder).mkdir(parents=True)
    for rank, ops in enumerate(programs):
        events, groups = [], groups_of(ops)

        def add(name, category, start, end, thread=1, events=events, **arguments):
            times = {"ts": start * 1e6, "dur": (end - start) * 1e6, "pid": int(category != "kernel"), "tid": thread}
            events.append({"ph": "X", "cat": category, "name": name, **times, "args": arguments})

        marks = {op.step: op.begins for op in ops if op.kind == "edge" and op.what[0] == STEP_BEGINS}
        for step in steps:
            add(f"ProfilerStep#{step}", "user_annotation", marks[step], marks[step + 1])
        for number, (op, after) in enumerate(pairwise(ops)):
            if op.step in steps and op.kind in ("kernel", "call"):
                add("aten::mm" if op.kind == "kernel" else "record_param_comms", "cpu_op", op.begins, after.begins)
                add("cudaLaunchKernel", "cuda_runtime", op.begins, after.begins, correlation=number)
                name, thread, said = "gemm", 7, {}
                if op.kind == "call":
                    group, _, operation = op.what
                    name, thread = "ncclDevKernel_Generic", 20 + list(groups).index(group)
                    said = {
                        "Collective name": operation,
                        "Process Group Name": group,
                        "Process Group Ranks": str(groups[group]),
                    }
                add(name, "kernel", op.ready, op.done, thread, correlation=number, **said)
            elif op.step in steps and op.kind == "sync":
                add("cudaStreamSynchronize", "cuda_runtime", op.begins, after.begins)
            elif op.step in steps and op.kind == "host" and op.place == "loader":
                add(
                    "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__",
                    "user_annotation",
                    op.begins,
                    after.begins,
                )
        about = {"rank": rank, "world_size": plan.ranks, "backend": "nccl"}
        Path(folder, f"rank{rank}.pt.trace.json").write_text(
            json.dumps({"distributedInfo": about, "traceEvents": events})
        )
    return Path(folder)
