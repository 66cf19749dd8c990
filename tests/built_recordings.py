"""Small recordings in other tools' formats, with known answers. They follow the layout of real ones."""

import contextlib
import json
import pickle
import sqlite3
from pathlib import Path

_EPOCH_US = 1_736_405_443_000_000


def write_ascend(folder, rank, compute):
    """A step of 100 ms. The device computes, and then spends the rest of it in an all-reduce."""

    def at(microseconds):
        return f"{_EPOCH_US + microseconds}.250"

    def timed(name, pid, tid, ts, dur, cat=None, **args):
        return {"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": at(ts), "dur": dur, "cat": cat, "args": args}

    def arrow(number, host_ts, pid, tid, ts):
        common = {"name": "torch_to_npu", "cat": "async_npu", "id": number}
        return [
            {"ph": "s", "pid": 1, "tid": 1, "ts": at(host_ts), **common},
            {"ph": "f", "pid": pid, "tid": tid, "ts": at(ts), **common},
        ]

    names = {1: "Python", 2: "Ascend Hardware", 3: "HCCL", 4: "Overlap Analysis"}
    events = [
        timed("ProfilerStep#5", 1, 1, 0, 100_000, "cpu_op"),
        timed("aten::mm", 1, 1, 10, 20, "cpu_op", **{"Input Dims": "2,3;\r\n3,4"}),
        timed("c10d::allreduce_", 1, 1, 40, 20, "cpu_op"),
        timed("aten::_local_scalar_dense", 1, 1, 70, 99_900, "cpu_op"),
        timed("aclnnMm", 2, 2, 50, compute, **{"Task Type": "AI_CORE"}),
        timed("Notify Wait", 2, 4, 50, 99_900, **{"Task Type": "Notify Wait"}),
        timed("hcom_allReduce__868_0_1", 3, 0, 50 + compute, 99_900 - compute, count=1000, data_type="FP32"),
        timed("Computing", 4, 0, 50, compute),
        *arrow(1, 10, 2, 2, 50),
        *arrow(2, 40, 3, 0, 50 + compute),
        *({"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": names[pid]}} for pid in names),
    ]
    own = Path(folder, f"host_{77 + rank}_2025_ascend_pt")
    (own / "ASCEND_PROFILER_OUTPUT").mkdir(parents=True)
    (own / f"profiler_info_{rank}.json").write_text("{}")
    (own / "ASCEND_PROFILER_OUTPUT" / "trace_view.json").write_text(json.dumps(events))
    return own / "ASCEND_PROFILER_OUTPUT" / "trace_view.json"


def write_nsight(path, processes=(7, 8)):
    """Two devices make three steps of 100 ms. The second computes for 40 ms longer, and both then all-reduce."""
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executescript("""
            CREATE TABLE StringIds (id, value);
            INSERT INTO StringIds VALUES
                (1, 'gemm'), (2, 'ncclDevKernel_AllReduce_Sum_f32'), (3, 'cudaLaunchKernel_v7000');
            CREATE TABLE NVTX_EVENTS (start, end, globalTid, text, textId);
            CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
            CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL
                (start, end, deviceId, streamId, correlationId, globalPid, demangledName);
        """)

        def add(table, start, end, *more):
            row = (start * 1000, end * 1000, *more)
            database.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)

        for device, process in enumerate(processes):
            thread, compute = (process << 24) + 100 + device, 50_000 + 40_000 * device
            for step in range(3):
                began, link = 1000 + step * 100_000, 1 + device * 100 + step * 2
                add("NVTX_EVENTS", began, began + 100_000, thread, f"iteration {step + 4}", None)
                add("NVTX_EVENTS", began + 1, began + 30, thread, "前向", None)
                add("NVTX_EVENTS", began + 2, began + 12, thread, "aten::mm, op_id = 9, sizes = [[2, 3], [3, 4]]", None)
                for name, (start, end) in enumerate(((20, 20 + compute), (20 + compute, 100_000)), 1):
                    add("CUPTI_ACTIVITY_KIND_RUNTIME", began + 7 * name - 3, began + 7 * name, thread, link + name, 3)
                    add(
                        "CUPTI_ACTIVITY_KIND_KERNEL",
                        began + start,
                        began + end,
                        device,
                        7,
                        link + name,
                        process << 24,
                        name,
                    )
    return Path(path)


def frames(*lines):
    return [{"filename": file, "line": line, "name": name} for file, line, name in lines]


def write_dumps(folder, stuck=3):
    """Ranks 0-1 and 2-3 are tensor groups. One rank stops, so its partner and then the other two wait."""
    Path(folder).mkdir()
    for rank in range(4):
        pair = [rank & 2, (rank & 2) + 1]
        calls = [("0", 7, True), (f"tp{pair[0]}", 20, True)]
        if rank != stuck:
            calls += [(f"tp{pair[0]}", 21, stuck not in pair)] + [("0", 8, False)] * (stuck not in pair)
        entries = [
            {
                "profiling_name": "nccl:all_reduce",
                "process_group": (group, "undefined"),
                "collective_seq_id": number,
                "time_created_ns": at,
                "retired": is_done,
                "frames": frames(
                    ("/env/site-packages/torch/c10d.py", 1, "all_reduce"), ("/job/train.py", number, "main")
                ),
            }
            for at, (group, number, is_done) in enumerate(calls)
        ]
        groups = {"0": {"ranks": "[0, 1, 2, 3]"}, f"tp{pair[0]}": {"ranks": str(pair)}}
        Path(folder, f"trace_{rank}").write_bytes(
            pickle.dumps({"version": "2.9", "pg_config": groups, "entries": entries})
        )
    return Path(folder)


def write_snapshot(path, request=None):
    """Weights of 100 MB stay, and activations of 300 MB come and go, in 1,000 MB that are reserved."""
    layer = ("/env/site-packages/torch/nn/linear.py", 9, "linear")
    weights, activations = (
        frames(("/job/model.py", 5, "build")),
        frames(("", 0, "unwind"), layer, ("/job/model.py", 12, "forward")),
    )
    history = [
        {"action": "alloc", "addr": 2, "size": 300_000_000, "frames": activations},
        *[{"action": "oom", "size": request, "frames": frames(("/job/model.py", 14, "forward"))}] * bool(request),
        *({"action": action, "addr": 2, "size": 300_000_000} for action in ("free_requested", "free_completed")),
    ]
    block = {"address": 1, "size": 100_000_000, "state": "active_allocated", "frames": weights}
    segment = {"device": 0, "total_size": 10**9, "allocated_size": 100_000_000, "blocks": [block]}
    Path(path).write_bytes(pickle.dumps({"segments": [segment], "device_traces": [history]}))
    return Path(path)
