"""Traces of jobs that are worked out rather than run, so that their right answers are known exactly.

A program is a list of actions for each step. Collectives, sends and receives block until every member has come.
"""

import json
from collections import Counter, defaultdict, deque
from pathlib import Path

_WORK = {
    "compute": ("aten::mm", "cpu_op"),
    "data_loading": ("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", "user_annotation"),
    "gc_pause": ("Garbage collection (generation 2)", "python_gc"),
}


def work(cause, microseconds):
    """`python` leaves no event."""
    return ("work", cause, microseconds)


def collective(group, ranks, microseconds, name="all_reduce", elements=1000):
    return ("meet", (group, tuple(ranks)), microseconds, name, elements)


def message(sender, receiver, microseconds):
    return ("meet", ("pipeline", (sender, receiver)), microseconds, None, 1000)


def simulate(programs):
    """`programs[rank][step]` is a list of actions. Returns each rank's events."""
    events, clocks = [[] for _ in programs], [1_000_000] * len(programs)
    arrived, calls = defaultdict(list), Counter()

    def add(rank, name, category, start, end, thread=1, **arguments):
        event = {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread, "args": arguments}
        events[rank].append(event | {"ts": start, "dur": end - start})

    def run(rank):
        for number, actions in enumerate(programs[rank]):
            began = clocks[rank]
            for kind, what, length, *more in actions:
                start = clocks[rank]
                if kind == "work":
                    clocks[rank] += length
                    if what in _WORK:
                        add(rank, *_WORK[what], start, clocks[rank])
                    continue
                (group, members), (name, elements) = what, more
                calls[rank, what] += 1
                present = arrived[what, calls[rank, what]]
                present.append(rank)
                if len(present) == len(members):
                    done = max(clocks[member] for member in members) + length
                    for member in members:
                        clocks[member] = done
                    ready.extend(present)
                yield
                said = {"Process Group Name": group, "In msg nelems": elements, "dtype": "Float"}
                if name:
                    said["Process Group Ranks"] = json.dumps(members)
                else:
                    name, said["Dst Rank"] = "send" if rank == members[0] else "recv", sum(members) - rank
                add(
                    rank, f"gloo:{name}", "user_annotation", start, clocks[rank], 2, **said, **{"Collective name": name}
                )
                add(rank, "Work.wait", "user_annotation", start, clocks[rank])
            add(rank, f"ProfilerStep#{number}", "user_annotation", began, clocks[rank])

    runs, ready = [run(rank) for rank in range(len(programs))], deque(range(len(programs)))
    while ready:
        next(runs[ready.popleft()], None)
    return events


def write_traces(folder, events, shifts=None):
    """`shifts` moves each rank's clock."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for rank, own in enumerate(events):
        moved = [event | {"ts": event["ts"] + shifts[rank]} for event in own] if shifts else own
        document = {"distributedInfo": {"rank": rank, "world_size": len(events)}, "traceEvents": moved}
        Path(folder, f"rank{rank:05d}.pt.trace.json").write_text(json.dumps(document))
    return folder


def three_dimensional(tensor, stages, replicas, extra, steps=3, microbatches=4):
    """Programs in tensor, pipeline and data groups. `extra(rank, step)` gives more actions for each microbatch."""
    programs, replica_size = [], tensor * stages
    for rank in range(replica_size * replicas):
        stage, first = rank // tensor % stages, rank - rank % tensor
        within = [collective(f"tensor{first}", range(first, first + tensor), 100)] * (tensor > 1)
        peers = range(rank % replica_size, replica_size * replicas, replica_size)

        def passing(step, source, target, length, rank=rank, stage=stage, within=within):
            return [
                *[message(rank + source * tensor, rank, 50)] * (0 <= stage + source < stages),
                *(work("compute", length), *extra(rank, step) * (source < 0), *within),
                *[message(rank, rank + target * tensor, 50)] * (0 <= stage + target < stages),
            ]

        across = [collective(f"data{peers[0]}", peers, 500, elements=2000)] * (replicas > 1)
        programs.append(
            [
                [*passing(step, -1, 1, 4000) * microbatches, *passing(step, 1, -1, 8000) * microbatches, *across]
                for step in range(steps)
            ]
        )
    return programs
