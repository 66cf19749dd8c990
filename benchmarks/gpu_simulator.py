"""A job on GPUs and NCCL, worked out in time: hosts that run ahead of streams, launch queues and collectives.

A rank's program is a list of operations. `simulate` gives each the times at which the host and the device reach it.
benchmarks/gpu_simulator_files.py turns those into what a real job leaves behind.
"""

import math
import random
from collections import defaultdict
from dataclasses import dataclass

from profiler.records.journal import BACKWARD, FORWARD, LOADER, OPTIMIZER, PHASE_BEGINS, PHASE_ENDS, STEP_BEGINS

NEVER, LAUNCH_QUEUE, LAUNCH_SECONDS = math.inf, 1024, 6e-6
LAYOUTS = ("ddp", "fsdp", "tensor", "pipeline")


@dataclass
class Plan:
    layout: str
    ranks: int
    seed: int = 0
    steps: int = 30
    layers: int = 6
    layer_seconds: float = 0.016
    launches: int = 60
    """In one layer's forward pass."""
    optimizer_seconds: float = 0.008
    transfer_seconds: float = 0.001
    syncs: str = "never"
    """Who reads the loss with .item(): `never`, `rank 0` or `all`."""
    is_attached: bool = True
    buffer: int = 2000
    has_timing: bool = False
    """TORCH_NCCL_ENABLE_TIMING."""
    fault: str | None = None
    """`slow_gpu`, `slow_loader`, `stall`, or a hang in the `loader`, `forward`, `backward` or a `kernel`."""
    rank: int = 0
    size: float = 0.0
    """A share of the GPU's time, or seconds."""
    fault_step: int = 25


@dataclass(slots=True)
class Op:
    kind: str
    """`edge`, `host`, `kernel`, `call`, `wait` or `sync`."""
    place: str
    step: int
    seconds: float = 0.0
    what: tuple = ()
    """An edge's kind and phase, a kernel's launches, or a call's group, members and operation."""
    awaits: "Op | None" = None
    begins: float = NEVER
    """On the host."""
    ready: float = NEVER
    """On the device. For a call, when its kernel starts, which then waits for the other ranks."""
    done: float = NEVER


class _Program:
    def __init__(self, plan, rank):
        self.plan, self.rank, self.ops, self.step, self.place = plan, rank, [], 0, "main"
        self.draw = random.Random(f"{plan.seed} {rank}")
        self.fault = plan.fault if rank == plan.rank else None
        # Healthy GPUs differ a little, and each kernel varies.
        self.speed = self.draw.uniform(0.985, 1.015) * (1 + plan.size * (self.fault == "slow_gpu"))
        self.everyone = tuple(range(plan.ranks))
        width = {"tensor": 4, "pipeline": 4}.get(plan.layout, 1)
        self.inner, self.across = self.everyone[rank - rank % width :][:width], self.everyone[rank % width :: width]
        for self.step in range(plan.steps):
            self._step()

    def add(self, kind, seconds=0.0, what=(), awaits=None):
        self.ops.append(Op(kind, self.place, self.step, seconds, what, awaits))
        return self.ops[-1]

    def phase(self, phase, place, work):
        is_marked, self.place = phase != FORWARD or self.plan.is_attached, place
        if is_marked:
            self.add("edge", what=(PHASE_BEGINS, phase))
        work()
        if is_marked:
            self.add("edge", what=(PHASE_ENDS, phase))
        self.place = "main"

    def kernels(self, seconds, launches):
        self.add("kernel", seconds * self.speed * self.draw.uniform(0.99, 1.01), (launches,))

    def call(self, name, members, operation, waits=True):
        call = self.add("call", self.plan.transfer_seconds, (name, members, operation))
        return self.add("wait", awaits=call) if waits else call

    def meets(self, fault):
        return self.fault == fault and self.step == self.plan.fault_step

    def _step(self):
        plan = self.plan
        self.phase(LOADER, "loader", self._load)
        self._pipeline() if plan.layout == "pipeline" else self._passes(syncs_gradients=True)
        self.phase(OPTIMIZER, "optimizer", lambda: self.kernels(plan.optimizer_seconds, 30))
        if plan.syncs == "all" or (plan.syncs == "rank 0" and self.rank == 0):
            self.place = "log"
            if plan.syncs == "all":
                self.call("0", self.everyone, "all_reduce")
            self.add("sync"), self.add("host", 0.001)
            self.place = "main"
        self.add("edge", what=(STEP_BEGINS, 0)).step += 1

    def _load(self):
        is_stall = self.fault == "stall" and self.step % 8 == 3 and self.step > 18
        extra = NEVER if self.meets("loader") else self.plan.size * (self.fault == "slow_loader" or is_stall)
        self.add("host", self.draw.uniform(0.0005, 0.002) + extra)

    def _passes(self, syncs_gradients):
        self.phase(FORWARD, "forward", lambda: self._layers("forward", 1, False))
        self.phase(BACKWARD, "backward", lambda: self._layers("backward", 2, syncs_gradients))

    def _layers(self, name, cost, syncs_gradients):
        plan, pending = self.plan, []
        gathered = plan.layout == "fsdp" and self.call("0", self.everyone, "all_gather", waits=False)
        for layer in range(plan.layers):
            if gathered:
                self.add("wait", awaits=gathered)
                gathered = layer + 1 < plan.layers and self.call("0", self.everyone, "all_gather", waits=False)
            if layer == plan.layers // 2 and (self.meets(name) or (self.meets("kernel") and name == "forward")):
                self.add("host", NEVER) if self.fault == name else self.add("kernel", NEVER, (1,))
            self.kernels(cost * plan.layer_seconds, round(cost * plan.launches))
            if plan.layout == "tensor":
                self.call(f"tp{self.inner[0]}", self.inner, "all_reduce")
            if syncs_gradients:
                group = "0" if self.across == self.everyone else f"dp{self.across[0]}"
                operation = "reduce_scatter" if plan.layout == "fsdp" else "all_reduce"
                pending.append(self.call(group, self.across, operation, waits=False))
        for call in pending:
            self.add("wait", awaits=call)

    def _pipeline(self):
        """All of its microbatches go forward and then backward. The stages' work differs by design."""
        stage, group, count = self.inner.index(self.rank), f"pp{self.inner[0]}", 4
        share = (1.1, 1, 1, 1.2)[stage] / count

        def message(operation, other):
            if 0 <= other < len(self.inner):
                self.call(group, (self.rank, self.inner[other]), operation)

        for _ in range(count):
            message("recv", stage - 1)
            self.phase(FORWARD, "forward", lambda: self._layers("forward", share, False))
            message("send", stage + 1)
        for number in range(count):
            message("recv", stage + 1)
            self.phase(BACKWARD, "backward", lambda: self._layers("backward", 2 * share, False))
            message("send", stage - 1)
            if number == count - 1:
                self.call(f"dp{self.across[0]}", self.across, "all_reduce")


def simulate(plan):
    """Each rank's operations, with their times in seconds. What is never reached has NEVER."""
    programs, meetings = [_Program(plan, rank).ops for rank in range(plan.ranks)], defaultdict(list)
    running = [_run(ops, meetings) for ops in programs]
    awaited = [next(one, None) for one in running]
    while True:
        going = [at for at, call in enumerate(awaited) if call and call.done < NEVER]
        # Once nothing moves, the calls that are waited for never end. A host may still go on.
        going = going or [at for at, call in enumerate(awaited) if call]
        if not going:
            return programs
        for at in going:
            awaited[at] = next(running[at], None)


def _run(ops, meetings):
    """Yields each call whose end it must know to go on."""
    host, stream, latest_call, turns, queue, queued = 0.0, 0.0, {}, defaultdict(int), [], 0
    for op in ops:
        op.begins = host
        if op.kind == "host":
            host += op.seconds
        elif op.kind == "sync":
            host = max(host, stream)
        elif op.kind == "edge":
            op.ready = op.done = max(stream, host)
            host += LAUNCH_SECONDS
        elif op.kind == "wait":
            if op.awaits.done == NEVER and stream < NEVER:
                yield op.awaits
            stream = max(stream, op.awaits.done)
        elif op.kind == "kernel":
            queued += op.what[0]
            while queued > LAUNCH_QUEUE and queue:
                done, launches = queue.pop(0)
                host, queued = max(host, done), queued - launches
            op.ready, host = max(stream, host + LAUNCH_SECONDS), host + op.what[0] * LAUNCH_SECONDS
            op.done = stream = max(op.ready + op.seconds, host)
            queue.append((stream, op.what[0]))
        else:
            name, members, operation = op.what
            before = latest_call.get(name)
            if before and before.done == NEVER and before.ready < NEVER and stream < NEVER:
                yield before
            host += 5 * LAUNCH_SECONDS
            op.ready, latest_call[name] = max(stream, host, before.done if before else 0), op
            key = (name, tuple(sorted(members))) if operation in ("send", "recv") else name
            turns[key] += 1
            (met := meetings[key, turns[key]]).append(op)
            if len(met) == len(members):
                done = max(one.ready for one in met) + op.seconds
                for one in met:
                    one.done = done
        if host == NEVER:
            return
